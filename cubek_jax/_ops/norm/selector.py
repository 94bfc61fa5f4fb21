"""This selector picks a norm's blueprint, and prefers one that keeps a row in registers."""

import math
from dataclasses import replace

from cubek_jax._arch import Device, cost
from cubek_jax._arch.thread_tile import require_launchable
from cubek_jax._core import MAX_EXTENT, Choice, ceil_div, ranked, require
from cubek_jax._kernels.rows.blueprint import ROUTINES, ReduceBlueprint, ReduceHints
from cubek_jax._kernels.rows.estimates import fold_registers, registers_to_hold, seconds
from cubek_jax._kernels.rows.geometry import LIGHT_ELEMENTS
from cubek_jax._ops.norm.geometry import Geometry
from cubek_jax._ops.norm.problem import NormProblem

_LOADS = 4, 2, 1
_BYTES_IN_FLIGHT = 48 * 1024  # This is a guess at what keeps an SM's share of the memory busy.


def infer(problem: NormProblem, device: Device, hints: ReduceHints) -> ReduceBlueprint:
    flag = bool(hints.parallel_output_vectorization)
    drafts = (
        ReduceBlueprint(routine=routine, loads=loads, parallel_output_vectorization=flag)
        for routine in ([hints.routine] if hints.routine else ROUTINES)
        for loads in _LOADS
    )
    geometries = (_with_splits(Geometry(problem, x), device) for x in drafts)
    choices = (
        Choice(
            x.blueprint,
            estimate(problem, device, x.blueprint),
            complexity=(not x.holds_rows, -len(x.summed), abs(x.thread_elements - LIGHT_ELEMENTS)),
        )
        for x in geometries
    )
    return ranked(choices)[0].blueprint


def validate(problem: NormProblem, device: Device, blueprint: ReduceBlueprint) -> None:
    geometry, splits = Geometry(problem, blueprint), blueprint.splits
    most = max(geometry.tile.whole_tiles[0], 1) if geometry.summed else 1
    require(splits <= most, "splits", splits, f"a block takes whole rows, so the limit is {most}")
    rows = problem.rows.extents[0]
    require(rows <= MAX_EXTENT, "routine", blueprint.routine, f"there are {rows} rows")
    require_launchable(blueprint.loads, math.prod(geometry.grid))


def estimate(problem: NormProblem, device: Device, blueprint: ReduceBlueprint) -> float:
    geometry = Geometry(problem, blueprint)
    each, outer, taken = geometry.each, geometry.grid[0], registers(geometry)
    reads = 1 if geometry.holds_rows else 2 + problem.centres
    by_xla = len(set(problem.moving) - {"x", *geometry.summed})
    sweeps = (reads + by_xla) * geometry.inputs + 1
    waits = 1 if geometry.holds_rows else reads * each.tiles
    total = seconds(each, device, sweeps=sweeps * outer, waits=waits, registers=taken)
    if not geometry.summed:
        return total
    turns = ceil_div(geometry.tile.covering_tiles[0], blueprint.splits)
    partial_bytes = 4 * math.prod(geometry.partial_shape) * len(geometry.summed)
    summing = cost.copy_seconds(device, partial_bytes)
    return max(total, turns * device.memory_latency_seconds) + summing


def registers(geometry: Geometry) -> int:
    if geometry.holds_rows:
        return registers_to_hold(geometry.held_registers)
    return fold_registers(geometry.each, geometry.inputs)


def _with_splits(geometry: Geometry, device: Device) -> Geometry:
    """Uses at most one wave of blocks, and only enough to keep memory busy: each writes sums."""
    if not geometry.summed:
        return geometry
    rows = geometry.problem.rows
    nbytes = geometry.tile.shape[0] * rows.length * rows.itemsize * geometry.inputs
    busy = device.sm_count * ceil_div(_BYTES_IN_FLIGHT, nbytes)
    blocks = min(busy, cost.resident_blocks(device, registers(geometry))) // geometry.grid[0]
    splits = max(1, min(blocks, geometry.tile.whole_tiles[0]))
    return Geometry(geometry.problem, replace(geometry.blueprint, splits=splits))
