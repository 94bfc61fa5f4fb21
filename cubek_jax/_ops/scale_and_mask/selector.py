"""Picks a masked scale's blueprint."""

import math

from cubek_jax._arch import cost
from cubek_jax._arch.device import Device
from cubek_jax._arch.thread_tile import default_loads
from cubek_jax._kernels.rows.register_counts import registers_to_map
from cubek_jax._ops.scale_and_mask.blueprint import (
    ScaleAndMaskBlueprint,
    ScaleAndMaskHints,
    thread_tile,
)
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem


def infer(
    problem: ScaleAndMaskProblem, device: Device, hints: ScaleAndMaskHints
) -> ScaleAndMaskBlueprint:
    loads = default_loads(problem.vector, max(problem.itemsizes))
    return ScaleAndMaskBlueprint(loads=hints.loads or loads)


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
