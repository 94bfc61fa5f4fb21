"""Picks a reduction's routine and splits, for each of its passes."""

import math
from collections.abc import Iterator

from cubek_jax._ops.reduce.blueprint import (
    MAX_SPLITS,
    REDUCED,
    ROUTINES,
    Pass,
    ReduceBlueprint,
    ReduceHints,
    Routine,
)
from cubek_jax._ops.reduce.problem import ReduceProblem, Remainder
from cubek_jax._plan import cost
from cubek_jax._plan.arithmetic import ceil_div
from cubek_jax._plan.cost import Choice
from cubek_jax._plan.device import WARPGROUP_THREADS, Device
from cubek_jax._plan.dtypes import ITEMSIZE
from cubek_jax._plan.thread_tile import default_loads


def infer(problem: ReduceProblem, device: Device, hints: ReduceHints) -> ReduceBlueprint:
    return _best(problem.start, device, (hints.routine,) if hints.routine else ROUTINES)


def estimate(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> float:
    return sum(_seconds(each, device) for each in passes(problem, device, blueprint))


def passes(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> list[Pass]:
    """The first pass follows `blueprint`. The others read only its much smaller result."""
    found = [Pass(problem.start, blueprint)]
    while left := found[-1].source.after_pass(found[-1].blueprint.splits):
        found.append(Pass(left, _best(left, device, ROUTINES)))
    return found


def _best(source: Remainder, device: Device, routines: tuple[Routine, ...]) -> ReduceBlueprint:
    choices = (
        Choice(
            each.blueprint,
            _seconds(each, device) + _combining_seconds(each, device),
            complexity=(each.blueprint.splits > 1,),
        )
        for routine in routines
        for each in _candidates(source, device, routine)
    )
    return cost.ranked(choices)[0].blueprint


def _candidates(source: Remainder, device: Device, routine: Routine) -> Iterator[Pass]:
    vector = Pass(source, ReduceBlueprint(routine=routine)).tile.vector
    loads = default_loads(vector, source.itemsize)
    whole = Pass(source, ReduceBlueprint(routine=routine, loads=loads))
    yield whole
    # One wave of blocks, or enough that a last, partial wave matters little.
    for waves in 1, 4:
        filling = waves * cost.resident_blocks(device) // math.prod(whole.grid)
        splits = min(filling, whole.tile.covering_tiles[REDUCED] // 2, MAX_SPLITS)
        if splits > 1:
            yield Pass(source, ReduceBlueprint(routine=routine, loads=loads, splits=splits))


def _seconds(each: Pass, device: Device) -> float:
    tile, source = each.tile, each.source
    steps = ceil_div(tile.covering_tiles[REDUCED], each.blueprint.splits)
    # The last block of a ragged kept axis does two tiles, one after the other.
    turns = 2 ** sum(tile.covering_tiles[axis] > tile.whole_tiles[axis] for axis in each.kept_axes)
    # Each exchange between threads holds a block up about a tenth as long as a load (guessed).
    exchanges = math.log2(tile.lanes[REDUCED]) + 4 * (tile.warps[REDUCED] > 1)
    # Threads that hold copies load what another thread has loaded already.
    copies = WARPGROUP_THREADS / (math.prod(tile.lanes) * math.prod(tile.warps))
    streaming = cost.streaming_seconds(
        device,
        nbytes=math.prod(source.shape) * source.itemsize * math.sqrt(copies),
        blocks=math.prod(each.grid),
        steps=steps + exchanges / 10,
        tile=tile,
        itemsize=source.itemsize,
    )
    return streaming + (turns - 1) * steps * device.memory_latency_seconds


def _combining_seconds(each: Pass, device: Device) -> float:
    """A second pass, with the gap before it and a few steps of its own (guessed)."""
    if each.blueprint.splits == 1:
        return 0.0
    partials = each.blueprint.splits * math.prod(each.source.shape) // each.source.extents[REDUCED]
    waiting = device.launch_seconds + 4 * device.memory_latency_seconds
    return cost.copy_seconds(device, partials * ITEMSIZE["float32"]) + waiting
