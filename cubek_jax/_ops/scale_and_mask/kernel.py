"""In the kernel of `scale_and_mask`, each block reads one tile and writes it."""

import functools
import math

import jax
from jax import lax

from cubek_jax._kernels.common import indexing, launch, tile_ops
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import Registers, Starts
from cubek_jax._kernels.common.views import from_view, to_view
from cubek_jax._kernels.rows.masks import hidden_in_tile
from cubek_jax._ops.scale_and_mask.blueprint import ScaleAndMaskBlueprint
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem
from cubek_jax._ops.scale_and_mask.selector import thread_tile
from cubek_jax._runtime.target import KernelPlan


def run(
    plan: KernelPlan[ScaleAndMaskProblem, ScaleAndMaskBlueprint], *operands: jax.Array
) -> jax.Array:
    problem = plan.problem
    tile = thread_tile(problem, plan.blueprint)
    *_, out = launch.launch(
        functools.partial(_body, problem, Registers(tile)),
        *map(to_view, operands, problem.signature.inputs, problem.views),
        jax.ShapeDtypeStruct(tile.extents, problem.out_dtype),
        name=plan.name,
        blocks=math.prod(tile.whole_tiles),
    )
    return from_view(out, problem.views[-1], problem.signature.output, problem.sizes)


def _body(problem: ScaleAndMaskProblem, registers: Registers, *gmems: Ref) -> None:
    numbers = indexing.unravel(lax.axis_index(launch.BLOCK), registers.tile.whole_tiles)
    visit = functools.partial(_scale_tile, problem, registers, gmems)
    registers.visit_own(dict(enumerate(numbers)), visit)


def _scale_tile(
    problem: ScaleAndMaskProblem, registers: Registers, gmems: tuple[Ref, ...], starts: Starts
) -> None:
    *axes, out_axes = ([problem.views[-1].index(axis) for axis in view] for view in problem.views)
    x, scale, *keep = (
        registers.load(gmem, starts, own) for gmem, own in zip(gmems[:-1], axes, strict=True)
    )
    hidden = hidden_in_tile(
        problem, keep, problem.views[-1], lambda axis: registers.offsets(axis) + starts[axis]
    )
    result = tile_ops.scale_and_mask(x, scale, hidden, float.fromhex(problem.fill))
    registers.store(gmems[-1], starts, out_axes, result)
