"""Multiplies by a quantised weight, which the kernel unpacks on chip or XLA dequantises first."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._arch import mosaic
from cubek_jax._core import FLOATS
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.unpacking import Unpacking
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._ops.matmul.quantised.reference import scaled
from cubek_jax._ops.matmul.quantised.selector import geometry_of, group_size
from cubek_jax._ops.matmul.tiled import kernel as matmul
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._runtime.target import KernelPlan


@dataclass(frozen=True)
class _EveryProduct(Epilogue):
    def apply(self, total: jax.Array, *others: jax.Array) -> list[jax.Array]:
        return [total, *others]


def run(plan: KernelPlan[QuantisedProblem, MatmulBlueprint], *operands: jax.Array) -> jax.Array:
    problem, scale = plan.problem, operands[2]
    if not plan.blueprint.in_place:
        dense: Any = replace(plan, problem=problem.scaled)  # type: ignore[arg-type]
        return matmul.run(dense, *scaled(problem, *operands))
    geometry, tokens = geometry_of(problem, plan.device, plan.blueprint), problem.token_count
    writer = replace(parts.epilogue(geometry), epilogue=_EveryProduct())
    outs = parts.gemm(geometry, plan.name, _mainloop(problem, geometry, *operands), writer)
    planes = [parts.as_product(geometry, each).T[:tokens] for each in outs]
    out = jnp.stack(planes, -1).reshape(tokens, -1)
    if not group_size(problem):
        out *= scale.astype(jnp.float32).reshape(1, -1)
    out = from_view(out, (problem.tokens, "n"), problem.signature.output, problem.sizes)
    return out.astype(problem.out_dtype)


def _mainloop(problem: QuantisedProblem, geometry: Geometry, *operands: jax.Array) -> Unpacking:
    (x, weight, scale), (depth, count) = operands, problem.packed.operands[0].shape
    words = lax.bitcast_convert_type(weight.reshape(depth, count, -1), jnp.uint16)
    x = to_view(x, problem.signature.inputs[0], (problem.tokens, problem.summed))
    height, width = geometry.backend.padded_shape(geometry.rhs)
    x = pad_to(x, (len(x) if len(x) < mosaic.SWIZZLE_ROWS else height, width))
    scales = None
    if group_size(problem):
        scale = scale if scale.dtype.name in FLOATS else scale.astype(jnp.float32)
        padded = len(scale), geometry.covered[0], problem.planes
        scales = pad_to(scale.reshape(len(scale), count, -1), padded)
    return parts.mainloop(
        geometry,
        pad_to(words, geometry.backend.padded_shape(geometry.lhs)),
        x,
        weight_dtype=weight.dtype.name,
        planes=problem.planes,
        scales=scales,
        steps_a_group=group_size(problem) // geometry.backend.step_k,
    )
