"""Runs either routine for a quantised weight."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._arch import mosaic
from cubek_jax._core import FLOATS, extent
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.sm90.gemm import gemm
from cubek_jax._kernels.sm90.unpacking import UnpackingMainloop
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._ops.matmul.quantised.reference import widened
from cubek_jax._ops.matmul.quantised.sm90.selector import PackedGeometry
from cubek_jax._ops.matmul.sm90 import kernel as matmul
from cubek_jax._ops.matmul.sm90 import parts
from cubek_jax._runtime.target import KernelPlan


@dataclass(frozen=True)
class _EveryProduct(Epilogue):
    def apply(self, total: jax.Array, *others: jax.Array) -> list[jax.Array]:
        return [total, *others]


def run(plan: KernelPlan[QuantisedProblem, MatmulBlueprint], *operands: jax.Array) -> jax.Array:
    problem, (x, weight, scale) = plan.problem, operands
    if not plan.blueprint.in_place:
        own = KernelPlan(
            name=plan.name, problem=problem.widened, blueprint=plan.blueprint, device=plan.device
        )
        return matmul.run(own, *widened(problem, *operands))
    geometry, planes = PackedGeometry(problem, plan.device, plan.blueprint), problem.planes
    depth, count = problem.packed.operands[0].shape
    words = lax.bitcast_convert_type(weight.reshape(depth, count, planes), jnp.uint16)
    view, tokens = (problem.tokens, problem.summed), extent(problem.tokens, problem.sizes)
    height, width = geometry.padded_shape(geometry.rhs)
    x = pad_to(
        to_view(x, problem.signature.inputs[0], view),
        (tokens if tokens < mosaic.SWIZZLE_ROWS else height, width),
    )
    fields = parts.mainloop_fields(geometry, pad_to(words, geometry.padded_shape(geometry.lhs)), x)
    scale, groups = scale if scale.dtype.name in FLOATS else scale.astype(jnp.float32), None
    if geometry.group_size:
        groups = pad_to(scale.reshape(-1, count, planes), (len(scale), geometry.covered[0], planes))
    mainloop = UnpackingMainloop(
        **fields,
        weight_dtype=weight.dtype.name,
        planes=planes,
        is_interpreted=plan.device.is_interpreted,
        scales=groups,
        steps_a_group=(geometry.group_size or 0) // geometry.step_k,
    )
    writer = replace(parts.epilogue(geometry, []), epilogue=_EveryProduct())
    outs = gemm(plan.name, parts.scheduler(geometry), mainloop, writer)
    out = jnp.stack([parts.as_product(geometry, each).T[:tokens] for each in outs], -1)
    out = out.reshape(tokens, -1) * (
        1 if geometry.group_size else scale.astype(jnp.float32).reshape(1, -1)
    )
    out = from_view(out, (problem.tokens, "n"), problem.signature.output, problem.sizes)
    return out.astype(problem.out_dtype)
