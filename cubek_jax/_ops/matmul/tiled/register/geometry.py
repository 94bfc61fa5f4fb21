"""The threads, buffers and limits of the two kernels whose tiles are FMAs in one thread."""

import math
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, WARP_THREADS, WARPGROUP_THREADS, WGMMA, ThreadTile, mosaic
from cubek_jax._arch.thread_tile import MAX_TILE_SPAN, tile_span
from cubek_jax._core import TileSize, TilingScheme, require
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.tiled.geometry import Geometry, PipelinedGeometry

DIRECT_DEPTH = 1
MAX_TILE_SIDE = 16
MAX_ACCUMULATORS = 128
_MAX_STAGED_FMAS = 4096  # A step is unrolled, and more would not fit the instruction cache.
MAX_DIRECT_FMAS = 256  # A step's operands are all in registers at once.
_SUBTILE_BYTES = 16384
_LANES_ALONG_N = 8  # 4 x 8 lanes read the least from shared memory.


def thread_tile_size(tiling: TilingScheme) -> TileSize:
    """The elements of one step that one thread multiplies."""
    return TileSize(*(a * b for a, b in zip(tiling.tile, tiling.partition, strict=True)))


class StagedGeometry(PipelinedGeometry):
    """Threads read each step from a stage of shared memory."""

    @property
    def uses_tma(self) -> bool:
        return self.arch.has_wgmma

    @property
    def registers(self) -> int:
        own = thread_tile_size(self.tiling)
        return own.m * own.n + (own.m + own.n) * VECTOR_BYTES // self.itemsize

    @property
    def warpgroups(self) -> tuple[int, int]:
        return math.prod(self.tiling.stage) // WARPGROUP_THREADS, 1

    @cached_property
    def step_k(self) -> int:
        """A block's depth, or as many of them as make stages that TMA can fill."""
        block = self.tiling.block
        granule = mosaic.COPY_BYTES // math.gcd(mosaic.COPY_BYTES, block.m, block.n)
        return math.lcm(block.k * self.itemsize, granule, VECTOR_BYTES) // self.itemsize

    @cached_property
    def threads(self) -> ThreadTile:
        """One warpgroup's step, along `(m, n, k)`."""
        tile, stage, own = self.tiling.tile, self.tiling.stage, thread_tile_size(self.tiling)
        along_m = stage.m // self.warpgroups[0]
        lanes_n = min(stage.n, max(_LANES_ALONG_N, WARP_THREADS // along_m))
        lanes_m = WARP_THREADS // lanes_n
        # Neighbours along a contiguous side make one wide load. Along a strided side they go to
        # neighbouring threads, which the swizzle then keeps in different banks.
        widest = VECTOR_BYTES // self.itemsize
        run_m = math.gcd(tile.m, widest) if self.lhs.transposed else 1
        run_n = 1 if self.rhs.transposed else math.gcd(tile.n, widest)
        return ThreadTile(
            extents=(*self.warpgroup_tile, self.step_k),
            repeats=(own.m // run_m, own.n // run_n, self.step_k),
            warps=(along_m // lanes_m, stage.n // lanes_n, 1),
            lanes=(lanes_m, lanes_n, 1),
            runs=(run_m, run_n, 1),
        )

    @cached_property
    def subtile(self) -> tuple[int, int]:
        (rows, columns), repeats = self.warpgroup_tile, self.threads.repeats[0]
        heights = [rows // parts for parts in range(1, repeats + 1) if repeats % parts == 0]
        fitting = (n for n in heights if n * columns * self.out_itemsize <= _SUBTILE_BYTES)
        return next(fitting, heights[-1]), columns

    @property
    def reduces(self) -> bool:
        return True

    def swizzle(self, operand: Matrices) -> int | None:
        """Only rows along k need one. Its pattern repeats every 8 rows."""
        rows, width = self.warpgroup_tile[operand is self.rhs], self.step_k * self.itemsize
        is_along_k = operand.view[-1] == self.lhs.columns
        fits = width in mosaic.SWIZZLE_BYTES and rows % mosaic.SWIZZLE_ROWS == 0
        return width if is_along_k and fits else None

    def validate(self) -> None:
        stage, block = self.tiling.stage, self.tiling.block
        require(
            stage.k == 1
            and stage.m * stage.n in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS)
            and stage.n <= WARPGROUP_THREADS,
            "stage",
            tuple(stage),
            f"m x n must be {WARPGROUP_THREADS} or {2 * WARPGROUP_THREADS} threads, with n up to "
            f"{WARPGROUP_THREADS} and k 1; pipeline_depth={DIRECT_DEPTH} allows others",
        )
        own = thread_tile_size(self.tiling)
        _validate_thread(self, own.m * own.n, own.m * own.n * self.step_k, _MAX_STAGED_FMAS)
        require(
            max(block.m, block.n, self.step_k) <= WGMMA.max_copy_side,
            "stage",
            tuple(stage),
            f"tile x partition x stage is {block}, and no side may pass {WGMMA.max_copy_side}",
        )
        row_bytes = [block.n * self.out_itemsize]
        row_bytes += [self.warpgroup_tile[0] * self.itemsize] if self.lhs.transposed else []
        row_bytes += [] if self.rhs.transposed else [block.n * self.itemsize]
        require(
            all(nbytes % VECTOR_BYTES == 0 for nbytes in row_bytes),
            "stage",
            tuple(stage),
            f"tile x partition x stage is {block}, and what a warpgroup takes of an array's "
            f"contiguous side must be a multiple of {VECTOR_BYTES} bytes",
        )
        self._validate_pipeline()


class DirectGeometry(Geometry):
    """Threads read from device memory, so nothing is padded and no block may overhang.

    The threads that the stage leaves over take neighbouring matrices of the batch.
    """

    @cached_property
    def extents(self) -> dict[str, int]:
        """Every axis. The largest array's come last, so that lanes follow its memory."""
        extents: dict[str, int] = {}
        for array in sorted(self.layout.arrays, key=lambda array: math.prod(array.shape)):
            extents = {axis: n for axis, n in extents.items() if axis not in array.view}
            extents |= zip(array.view, array.shape, strict=True)
        return extents

    @property
    def sides(self) -> tuple[str, str, str]:
        return self.lhs.rows, self.rhs.columns, self.lhs.columns

    @cached_property
    def threads(self) -> ThreadTile:
        """One block's step, along `extents`."""
        tiling = self.tiling
        runs, repeats, threads = (
            dict.fromkeys(self.extents, 1) | dict(zip(self.sides, level, strict=True))
            for level in (tiling.tile, tiling.partition, tiling.stage)
        )
        for axis, extent in reversed(self.layout.batch):
            spare = WARPGROUP_THREADS // math.prod(threads.values())
            threads[axis] = min(spare, 2 ** (extent.bit_length() - 1))
        lanes = dict.fromkeys(self.extents, 1)
        for axis in reversed(self.extents):
            lanes[axis] = min(threads[axis], WARP_THREADS // math.prod(lanes.values()))
        last, extent = list(self.extents.items())[-1]
        vector = math.gcd(runs[last], extent, VECTOR_BYTES // self.itemsize)
        if any(last in array.view[:-1] for array in self.layout.arrays):
            vector = 1
        elif last != self.lhs.columns and threads[self.lhs.columns] > lanes[self.lhs.columns]:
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
    def accumulators(self) -> int:
        """A thread's. Threads that share k keep a tile's depth of sums until the end."""
        tiling, own = self.tiling, thread_tile_size(self.tiling)
        return own.m * own.n * (tiling.tile.k if tiling.stage.k > 1 else 1)

    @property
    def reduces(self) -> bool:
        return True

    def axes(self, view: tuple[str, ...]) -> list[int]:
        """Where the axes of `view` are among those of `threads`."""
        order = list(self.extents)
        return [order.index(axis) for axis in view]

    @property
    def grid(self) -> list[int]:
        whole = self.threads.whole_tiles
        return [self.blueprint.splits, *(whole[axis] for axis in self.axes(self.layout.out.view))]

    def validate(self) -> None:
        tiling, own = self.tiling, thread_tile_size(self.tiling)
        stage, direct = tiling.stage, f"with pipeline_depth={DIRECT_DEPTH}"
        require(
            WARPGROUP_THREADS % math.prod(stage) == 0,
            "stage",
            tuple(stage),
            f"{direct}, m x n x k must divide {WARPGROUP_THREADS} threads",
        )
        require(
            all(side <= size for side, size in zip(tiling.block, self.layout.size, strict=True)),
            "stage",
            tuple(stage),
            f"{direct}, tile x partition x stage, {tiling.block}, must fit within the problem, "
            f"{self.layout.size}",
        )
        _validate_thread(self, self.accumulators, math.prod(own), MAX_DIRECT_FMAS)
        shape = self.threads.shape
        spans = (
            tile_span([shape[axis] for axis in self.axes(array.view)], array.shape)
            for array in self.layout.arrays
        )
        require(
            max(spans) <= MAX_TILE_SPAN,
            "stage",
            tuple(stage),
            f"{direct}, a block may span at most {MAX_TILE_SPAN} elements of an array",
        )
        self._validate_grid(math.prod(self.grid), self.steps)


def _validate_thread(geometry: Geometry, accumulators: int, fmas: int, max_fmas: int) -> None:
    tile, partition = tuple(geometry.tiling.tile), tuple(geometry.tiling.partition)
    cluster = geometry.blueprint.cluster
    require(cluster == (1, 1), "cluster", cluster, "register tiles take only (1, 1)")
    require(
        max(tile) <= MAX_TILE_SIDE,
        "tile",
        tile,
        f"a register tile's sides go up to {MAX_TILE_SIDE}",
    )
    require(
        accumulators <= MAX_ACCUMULATORS,
        "partition",
        partition,
        f"with tile={tile} it needs {accumulators} accumulator registers a thread, "
        f"and the limit is {MAX_ACCUMULATORS}",
    )
    require(
        fmas <= max_fmas,
        "partition",
        partition,
        f"with tile={tile} a thread does {fmas} FMAs a step, and the limit is {max_fmas}",
    )
