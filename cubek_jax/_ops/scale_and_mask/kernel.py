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
    view = problem.views[-1]
    *axes, out_axes = ([view.index(axis) for axis in own] for own in problem.views)

    def visit(starts: Starts) -> None:
        pairs = zip(gmems[:-1], axes, strict=True)
        x, scale, *keep = (registers.load(gmem, starts, own) for gmem, own in pairs)
        hidden = hidden_in_tile(problem, keep, view, lambda at: registers.offsets(at) + starts[at])
        result = tile_ops.scale_and_mask(x, scale, hidden, float.fromhex(problem.fill))
        registers.store(gmems[-1], starts, out_axes, result)

    numbers = indexing.unravel(lax.axis_index(launch.BLOCK), registers.tile.whole_tiles)
    registers.visit_own(dict(enumerate(numbers)), visit)
