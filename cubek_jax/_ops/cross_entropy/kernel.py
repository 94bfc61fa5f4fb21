"""Cross-entropy's forward kernel is a matmul that keeps three numbers for each row of a tile."""

import functools
from dataclasses import replace
from typing import Any

import jax

from cubek_jax._arch import Device
from cubek_jax._core import Forced, TileMatmulKind, inherited
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.views import from_view, to_view
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.cross_entropy import selector, statistics
from cubek_jax._ops.cross_entropy.problem import CrossEntropyProblem
from cubek_jax._ops.cross_entropy.reference import merged, reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.numerics import Numerics
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import kernel as matmul
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled import selector as matmul_selector
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.target import KernelPlan

type Plan = KernelPlan[CrossEntropyProblem, MatmulBlueprint]

_TF32 = Numerics(("float32", "float32"), allows_tensor_cores=True)


def run(plan: Plan, *operands: jax.Array) -> list[jax.Array]:
    problem = plan.problem
    if not selector.is_fused(problem, plan.blueprint.tile_matmul):
        return reference(problem, *operands, multiply=functools.partial(_multiply, plan))
    geometry = selector.geometry_of(problem, plan.device, plan.blueprint)
    a, b = (parts.laid_out(geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    view, tokens = statistics.view_of(geometry), problem.tokens
    labels = broadcast(operands[2], problem.signature.inputs[2], tokens, problem.result.shape)
    epilogue = statistics.epilogue(geometry, to_view(labels, tokens, view), problem.soft_cap)
    partials = parts.gemm(geometry, plan.name, parts.mainloop(geometry, a, b), epilogue)
    totals, rows = merged(*partials), geometry.layout.size.m
    return [from_view(x[..., :rows], view, tokens, problem.sizes) for x in totals]


def _multiply(plan: Plan, product: MatmulProblem, *operands: jax.Array) -> Any:
    problem, device = plan.problem, plan.device
    hints = inherited(Forced(plan.blueprint), MatmulHints).hints or MatmulHints()
    makes_logits = product.signature.inputs[:2] == problem.signature.inputs[:2]
    if replace(product, epilogue=Epilogue()) == selector.first_matmul(problem):
        blueprint = plan.blueprint
    else:
        blueprint = _inferred(product, device, hints, makes_logits)
    is_tf32 = product.numerics == _TF32
    if makes_logits and is_tf32 and blueprint.tile_matmul is TileMatmulKind.REGISTER:
        # The other passes may run on tensor cores, and must get the same logits.
        operands = *map(tile_ops.as_tf32, operands[:2]), *operands[2:]
    own = KernelPlan(name=plan.name, problem=product, blueprint=blueprint, device=device)
    return matmul.run(own, *operands)


@functools.lru_cache(maxsize=256)
def _inferred(
    product: MatmulProblem, device: Device, hints: MatmulHints, makes_logits: bool
) -> MatmulBlueprint:
    infer = selector.infer_for_logits if makes_logits else matmul_selector.infer
    return infer(product, device, hints)
