"""Plans the threads, limits and costs of the FMA kernel that reads device memory directly.

It serves thin or tiny matrices. Nothing is padded, and no block may overhang. The threads that the
blueprint's stage leaves over take neighbouring matrices of the batch. Every cost is guessed.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from cubek_jax._arch import (
    VECTOR_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    Buffer,
    ThreadTile,
    cost,
    mosaic,
)
from cubek_jax._arch.thread_tile import MAX_TILE_SPAN, tile_span
from cubek_jax._backends.fma import limits
from cubek_jax._core import require
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.tiled.backend import MatmulBackend

_BLOCK_CYCLES = 100  # A block takes this long to start, and to find its tile.
_LIGHT_REGISTERS = 48  # With more values than this in a thread, fewer blocks share an SM.


class DirectMatmul(MatmulBackend):
    kernel_module, uses_tensor_cores = "direct_kernel", False

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        return array.shape

    def buffers(self, depth: int) -> dict[str, Buffer]:
        return {}

    def scheduled(self) -> MatmulBlueprint:
        return self.blueprint

    @property
    def occupancy(self) -> tuple[int, int]:
        return math.prod(self.grid), cost.resident_blocks(self.device)

    @property
    def complexity(self) -> tuple[float, float]:
        return self.tiling.partition.m * self.tiling.partition.n, self._cycles

    @cached_property
    def extents(self) -> dict[str, int]:
        """Maps each axis to its size. The largest array's come last, so that its loads coalesce."""
        extents: dict[str, int] = {}
        for array in sorted(self.geometry.layout.arrays, key=lambda array: math.prod(array.shape)):
            extents = {axis: n for axis, n in extents.items() if axis not in array.view}
            extents |= zip(array.view, array.shape, strict=True)
        return extents

    @cached_property
    def threads(self) -> ThreadTile:
        """Returns how a block's threads divide one step, along the axes of `extents`."""
        tiling, layout = self.tiling, self.geometry.layout
        sides = layout.lhs.rows, layout.rhs.columns, (k := layout.lhs.columns)
        runs, repeats, threads = (
            dict.fromkeys(self.extents, 1) | dict(zip(sides, level, strict=True))
            for level in (tiling.tile, tiling.partition, tiling.stage)
        )
        for axis, extent in reversed(layout.batch):
            spare = WARPGROUP_THREADS // math.prod(threads.values())
            threads[axis] = min(spare, 2 ** (extent.bit_length() - 1))
        lanes = dict.fromkeys(self.extents, 1)
        for axis in reversed(self.extents):
            lanes[axis] = min(threads[axis], WARP_THREADS // math.prod(lanes.values()))
        last, extent = list(self.extents.items())[-1]
        vector = math.gcd(runs[last], extent, VECTOR_BYTES // self.geometry.itemsize)
        if any(last in array.view[:-1] for array in layout.arrays):
            vector = 1
        elif last != k and threads[k] > lanes[k]:
            vector = min(vector, mosaic.MAX_EXCHANGED_VECTOR)
        return ThreadTile(
            extents=tuple(self.extents.values()),
            repeats=tuple(repeats.values()),
            warps=tuple(threads[axis] // lanes[axis] for axis in self.extents),
            lanes=tuple(lanes.values()),
            vector=vector,
            runs=tuple(runs.values()),
        )

    @property
    def _accumulators(self) -> int:
        """Counts a thread's sums. Threads that share k each keep `tile.k` per output to the end."""
        own = limits.thread_tile_size(self.tiling)
        return own.m * own.n * (self.tiling.tile.k if self.tiling.stage.k > 1 else 1)

    def axes(self, view: tuple[str, ...]) -> list[int]:
        """Returns the index of each axis of `view` among the axes of `threads`."""
        order = list(self.extents)
        return [order.index(axis) for axis in view]

    def _along(self, array: Matrices, sizes: Sequence[int]) -> list[int]:
        """Given a size for each axis of `threads`, picks those along the axes of `array`."""
        return [sizes[axis] for axis in self.axes(array.view)]

    @property
    def grid(self) -> list[int]:
        whole = self._along(self.geometry.layout.out, self.threads.whole_tiles)
        return [self.blueprint.splits, *whole]

    def validate(self) -> None:
        geometry, block, stage = self.geometry, self.tiling.block, tuple(self.tiling.stage)
        size, direct = geometry.layout.size, f"with pipeline_depth={limits.DIRECT_DEPTH}"
        limit = f"{direct}, m x n x k must divide {WARPGROUP_THREADS} threads"
        require(WARPGROUP_THREADS % math.prod(stage) == 0, "stage", stage, limit)
        limit = f"{direct}, tile x partition x stage, {block}, must fit within the problem, {size}"
        require(all(x <= y for x, y in zip(block, size, strict=True)), "stage", stage, limit)
        fmas = math.prod(limits.thread_tile_size(self.tiling))
        limits.validate_thread(geometry, self._accumulators, fmas, limits.MAX_DIRECT_FMAS)
        shape = self.threads.shape
        span = max(tile_span(self._along(x, shape), x.shape) for x in geometry.layout.arrays)
        limit = f"{direct}, a block may span at most {MAX_TILE_SPAN} elements of an array"
        require(span <= MAX_TILE_SPAN, "stage", stage, limit)
        geometry.validate_grid(math.prod(self.grid), geometry.steps)

    def seconds(self) -> float:
        geometry, device, threads = self.geometry, self.device, self.threads
        tiles, shape, kept = self._tiles, threads.shape, self.axes(geometry.layout.out.view)
        fetched = sum(math.prod(self._along(x, shape)) * visits for x, visits in self._visits)
        # A ragged axis makes the last block do two tiles, one after the other.
        turns = 2 ** sum(threads.covering_tiles[axis] > threads.whole_tiles[axis] for axis in kept)
        own = limits.thread_tile_size(self.tiling)
        registers = self._accumulators + (own.m + own.n) * own.k * geometry.itemsize / 4
        resident = cost.resident_blocks(device) * min(1.0, _LIGHT_REGISTERS / registers)
        waits = (max(tiles / resident, 1) + turns - 1) * geometry.split_steps
        busy = min(tiles, device.sm_count)
        on_chip = device.launch_seconds + max(
            self._cycles / busy / device.cycles_per_second,
            tiles
            / busy
            * fetched
            * geometry.itemsize
            * device.sm_count
            / device.l2_bytes_per_second,
            waits * device.memory_latency_seconds,
        )
        nbytes = sum(map(geometry.nbytes, geometry.arrays)) / self._memory_efficiency
        return max(on_chip, cost.memory_seconds(device, nbytes, busy))

    @cached_property
    def _cycles(self) -> float:
        """Estimates the total cycles of all blocks, each bound by instruction issue or by cache."""
        geometry, own = self.geometry, limits.thread_tile_size(self.tiling)
        touches = sum(self._line_touches(array) * visits for array, visits in self._visits)
        exchanges = own.m * own.n * 2 * math.log2(self.tiling.stage.k)
        issuing = geometry.split_steps * limits.arithmetic_cycles(geometry, *own)
        issuing += exchanges + _BLOCK_CYCLES
        return self._tiles * max(issuing / cost.ISSUE_RATE[2], WARPGROUP_WARPS * touches)

    @property
    def _tiles(self) -> int:
        covering = self._along(self.geometry.layout.out, self.threads.covering_tiles)
        return self.blueprint.splits * math.prod(covering)

    @property
    def _visits(self) -> list[tuple[Matrices, int]]:
        """Pairs each array with the number of tiles of it that one block loads or stores."""
        layout, steps = self.geometry.layout, self.geometry.split_steps
        return [(layout.lhs, steps), (layout.rhs, steps), (layout.out, 1)]

    def _itemsize(self, array: Matrices) -> int:
        geometry = self.geometry
        return geometry.out_itemsize if array is geometry.layout.out else geometry.itemsize

    def _line_touches(self, array: Matrices) -> float:
        """Counts the cache lines that one warp's loads touch in a step. Each costs a cycle."""
        runs, lanes = (self._along(array, x) for x in (self.threads.runs, self.threads.lanes))
        elements = math.prod(runs) * math.prod(self._along(array, self.threads.repeats))
        lines, stride = 1.0, self._itemsize(array)
        for run, count, extent in reversed(list(zip(runs, lanes, array.shape, strict=True))):
            if count > 1:
                lines = min(lines * count, max(lines, count * run * stride / cost.LINE_BYTES))
            stride *= extent
        return elements / self._load_elements(array) * lines

    def _load_elements(self, array: Matrices) -> int:
        """Counts the elements of one load or store, which may span several whole rows."""
        run, stride = _contiguous(self._along(array, self.threads.runs), array.shape)
        return math.gcd(run, stride, VECTOR_BYTES // self._itemsize(array))

    @property
    def _memory_efficiency(self) -> float:
        largest = max(self.geometry.layout.arrays, key=lambda array: math.prod(array.shape))
        run, _ = _contiguous(self._along(largest, self.threads.shape), largest.shape)
        itemsize = self.geometry.itemsize
        return cost.load_efficiency(self._load_elements(largest) * itemsize, run * itemsize)


def _contiguous(shape: Sequence[int], extents: Sequence[int]) -> tuple[int, int]:
    """Returns the length of a tile's contiguous runs in its array, and the stride between them."""
    run = stride = 1
    for size, extent in reversed(list(zip(shape, extents, strict=True))):
        run, stride = run * size, stride * extent
        if size < extent:
            break
    return run, stride
