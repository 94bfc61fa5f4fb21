"""This selector picks the blueprint of `scale_and_mask`, and derives its tile."""

import math

from cubek_jax._arch import Device, ThreadTile, cost
from cubek_jax._arch.thread_tile import ThreadTileBuilder, default_loads, require_launchable
from cubek_jax._kernels.rows.estimates import registers_to_map
from cubek_jax._ops.scale_and_mask.blueprint import ScaleAndMaskBlueprint, ScaleAndMaskHints
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem


def infer(
    problem: ScaleAndMaskProblem, device: Device, hints: ScaleAndMaskHints
) -> ScaleAndMaskBlueprint:
    loads = default_loads(problem.vector, max(problem.itemsizes))
    return ScaleAndMaskBlueprint(loads=hints.loads or loads)


def thread_tile(problem: ScaleAndMaskProblem, blueprint: ScaleAndMaskBlueprint) -> ThreadTile:
    extents = problem.shape_of(problem.views[-1])
    inner_first = range(len(extents) - 1, -1, -1)
    builder = ThreadTileBuilder(extents, problem.vector, blueprint.loads)
    return builder.lanes(*inner_first).warps(*inner_first).repeats(*inner_first).build()


def validate(
    problem: ScaleAndMaskProblem, device: Device, blueprint: ScaleAndMaskBlueprint
) -> None:
    require_launchable(blueprint.loads, math.prod(thread_tile(problem, blueprint).whole_tiles))


def estimate(
    problem: ScaleAndMaskProblem, device: Device, blueprint: ScaleAndMaskBlueprint
) -> float:
    tile = thread_tile(problem, blueprint)
    return cost.streaming_seconds(
        device,
        nbytes=problem.nbytes,
        blocks=math.prod(tile.covering_tiles),
        steps=1,
        tile=tile,
        itemsize=max(problem.itemsizes),
        registers=registers_to_map(tile.thread_elements),
    )
