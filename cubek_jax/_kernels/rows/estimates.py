"""This module lists the candidates for a pass over rows, and estimates their registers and time.

The register counts are fitted to ptxas's. They are too low for a short sum, which the compiler may
unroll fully, but that kernel has more loads in flight to make up for its fewer resident blocks.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cubek_jax._arch import WARPGROUP_THREADS, Device, cost
from cubek_jax._arch.thread_tile import default_loads
from cubek_jax._core import ITEMSIZE, ceil_div
from cubek_jax._kernels.rows.blueprint import ROUTINES, ReduceBlueprint, ReduceHints
from cubek_jax._kernels.rows.geometry import MAX_SPLITS, Pass, Rows

_MAX_PARTIAL_SHARE = 0.015  # Partial results may take this share of a large input's bytes.
_SMALL_BYTES = 2**16
_MOST_REGISTERS = 255


def candidates(
    rows: Rows, device: Device, hints: ReduceHints, *, partials: int, inputs: int = 1
) -> Iterator[Pass]:
    """Yields passes that read `inputs` arrays, and write `partials` values per row and split."""
    wanted = hints.parallel_output_vectorization
    flags = [wanted] if wanted is not None else [False, True][: 1 + rows.is_contiguous]
    nbytes = math.prod(rows.extents) * rows.itemsize
    split_bytes = math.prod(rows.extents) // rows.length * partials * ITEMSIZE["float32"]
    affordable = int(max(nbytes * _MAX_PARTIAL_SHARE, _SMALL_BYTES) // split_bytes)
    for routine, flag in itertools.product([hints.routine] if hints.routine else ROUTINES, flags):
        draft = ReduceBlueprint(routine=routine, parallel_output_vectorization=flag)
        loads = ceil_div(default_loads(Pass(rows, draft).tile.vector, rows.itemsize), inputs)
        whole = Pass(rows, replace(draft, loads=loads))
        yield whole
        resident = cost.resident_blocks(device, fold_registers(whole, inputs))
        # Try one wave of blocks, and enough waves that a last, partial one matters little.
        for waves in 1, 4:
            filling = waves * resident // math.prod(whole.grid)
            if (splits := min(filling, whole.tiles // 2, affordable, MAX_SPLITS)) > 1:
                yield Pass(rows, replace(whole.blueprint, splits=splits))


def fold_registers(each: Pass, inputs: int = 1) -> int:
    """Estimates the registers of a loop over tiles. A misaligned row's two ends take more."""
    elements, ends = each.tile.thread_elements * inputs, 1.5 if each.reads_flat_rows else 1
    return min(_MOST_REGISTERS, round((28 + elements) * ends))


def seconds(
    each: Pass,
    device: Device,
    *,
    sweeps: float = 1,
    waits: int | None = None,
    registers: int | None = None,
) -> float:
    """Estimates a pass that moves the array `sweeps` times, with `waits` loads in sequence."""
    tile, rows = each.tile, each.rows
    waits = waits or ceil_div(each.tiles, each.blueprint.splits)
    # The last block of a ragged kept axis does two tiles, one after the other.
    turns = 2 ** sum(tile.covering_tiles[axis] > tile.whole_tiles[axis] for axis in rows.kept)
    # We guess that each exchange between threads takes a tenth as long as a load.
    exchanges = math.log2(tile.lanes[rows.axis]) + 4 * (tile.warps[rows.axis] > 1)
    # If the tile is too small for all threads, several load the same elements.
    copies = WARPGROUP_THREADS / (math.prod(tile.lanes) * math.prod(tile.warps))
    streaming = cost.streaming_seconds(
        device,
        nbytes=math.prod(rows.extents) * rows.itemsize * sweeps * math.sqrt(copies),
        blocks=math.prod(each.grid),
        steps=waits + exchanges / 10,
        tile=tile,
        itemsize=rows.itemsize,
        registers=registers or fold_registers(each),
    )
    return streaming + (turns - 1) * waits * device.memory_latency_seconds


def combining_seconds(each: Pass, device: Device) -> float:
    """Estimates the second pass that combines splits. Its four latencies are a guess."""
    if each.blueprint.splits == 1:
        return 0.0
    waiting = device.launch_seconds + 4 * device.memory_latency_seconds
    return cost.copy_seconds(device, math.prod(each.partial_shape) * ITEMSIZE["float32"]) + waiting


def registers_to_map(elements: int) -> int:
    """Estimates the registers of a kernel that reads, changes and writes one tile."""
    return min(_MOST_REGISTERS, 14 + elements)


def registers_to_hold(elements: float) -> int:
    """Estimates the registers that keep whole rows on chip, beside their exponentials."""
    return min(_MOST_REGISTERS, round(20 + 1.75 * elements))
