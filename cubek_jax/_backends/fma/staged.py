"""Plans the threads, buffers, limits and costs of the FMA kernel that uses shared memory."""

import math
from functools import cached_property

from cubek_jax._arch import (
    VECTOR_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WGMMA,
    Buffer,
    ThreadTile,
    cost,
    mosaic,
)
from cubek_jax._backends.fma import limits
from cubek_jax._core import require
from cubek_jax._ops.matmul.tiled import pipeline
from cubek_jax._ops.matmul.tiled.backend import MatmulBackend
from cubek_jax._ops.matmul.tiled.geometry import Geometry

_MAX_FMAS = 4096  # A step is unrolled, and more would not fit the instruction cache.
_SUBTILE_BYTES = 16384
_LANES_ALONG_N = 8  # 4 x 8 lanes read the least from shared memory.


class StagedMatmul(MatmulBackend):
    kernel_module, uses_tensor_cores = "staged_kernel", False

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self.uses_tma = self.device.arch.has_tma
        self.warpgroups = math.prod(self.tiling.stage) // WARPGROUP_THREADS, 1
        self._own = own = limits.thread_tile_size(self.tiling)
        self.registers = own.m * own.n + (own.m + own.n) * VECTOR_BYTES // geometry.itemsize

    @cached_property
    def step_k(self) -> int:
        """Returns a step's depth: the least multiple of the block's k whose stages TMA can fill."""
        block, itemsize = self.tiling.block, self.geometry.itemsize
        granule = mosaic.COPY_BYTES // math.gcd(mosaic.COPY_BYTES, block.m, block.n)
        return math.lcm(block.k * itemsize, granule, VECTOR_BYTES) // itemsize

    @cached_property
    def threads(self) -> ThreadTile:
        """Returns how a warpgroup's threads divide one step, along `(m, n, k)`."""
        geometry, tile, stage = self.geometry, self.tiling.tile, self.tiling.stage
        along_m = stage.m // self.warpgroups[0]
        lanes_n = min(stage.n, max(_LANES_ALONG_N, WARP_THREADS // along_m))
        lanes_m = WARP_THREADS // lanes_n
        # Neighbours along a contiguous side make one wide load. Along a strided side they go to
        # neighbouring threads, which the swizzle then keeps in different banks.
        widest = VECTOR_BYTES // geometry.itemsize
        run_m = math.gcd(tile.m, widest) if geometry.lhs.transposed else 1
        run_n = 1 if geometry.rhs.transposed else math.gcd(tile.n, widest)
        return ThreadTile(
            extents=(*geometry.warpgroup_tile, self.step_k),
            repeats=(self._own.m // run_m, self._own.n // run_n, self.step_k),
            warps=(along_m // lanes_m, stage.n // lanes_n, 1),
            lanes=(lanes_m, lanes_n, 1),
            runs=(run_m, run_n, 1),
        )

    @cached_property
    def subtile(self) -> tuple[int, int]:  # type: ignore[override]
        (rows, columns), repeats = self.geometry.warpgroup_tile, self.threads.repeats[0]
        heights = [rows // parts for parts in range(1, repeats + 1) if repeats % parts == 0]
        fitting = (n for n in heights if n * columns * self.geometry.out_itemsize <= _SUBTILE_BYTES)
        return next(fitting, heights[-1]), columns

    def stage(self, side: int, plain: Buffer) -> Buffer:
        """Swizzles a stage only if its rows run along k and make whole 8-row swizzle patterns."""
        geometry, width = self.geometry, self.step_k * self.geometry.itemsize
        is_along_k = geometry.arrays[side].view[-1] == geometry.lhs.columns
        has_whole_patterns = geometry.warpgroup_tile[side] % mosaic.SWIZZLE_ROWS == 0
        fits = is_along_k and has_whole_patterns and width in mosaic.SWIZZLE_BYTES
        return plain._replace(swizzle=width if fits else None, is_tiled=False)

    def validate(self) -> None:
        geometry, stage, block, own = self.geometry, self.tiling.stage, self.tiling.block, self._own
        require(
            stage.k == 1
            and stage.m * stage.n in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS)
            and stage.n <= WARPGROUP_THREADS,
            "stage",
            tuple(stage),
            f"m x n must be {WARPGROUP_THREADS} or {2 * WARPGROUP_THREADS} threads, with n up to "
            f"{WARPGROUP_THREADS} and k 1; pipeline_depth={limits.DIRECT_DEPTH} allows others",
        )
        limits.validate_thread(geometry, own.m * own.n, own.m * own.n * self.step_k, _MAX_FMAS)
        limit = f"tile x partition x stage is {block}, and no side may pass {WGMMA.max_copy_side}"
        is_copied = max(block.m, block.n, self.step_k) <= WGMMA.max_copy_side
        require(is_copied, "stage", tuple(stage), limit)
        row_bytes = [block.n * geometry.out_itemsize]
        if geometry.lhs.transposed:
            row_bytes.append(geometry.warpgroup_tile[0] * geometry.itemsize)
        if not geometry.rhs.transposed:
            row_bytes.append(block.n * geometry.itemsize)
        require(
            all(nbytes % VECTOR_BYTES == 0 for nbytes in row_bytes),
            "stage",
            tuple(stage),
            f"tile x partition x stage is {block}, and what a warpgroup takes of an array's "
            f"contiguous side must be a multiple of {VECTOR_BYTES} bytes",
        )
        pipeline.validate(geometry)

    def seconds(self) -> float:
        geometry, own, depth = self.geometry, self._own, self.step_k
        widest, (run_m, run_n, _) = VECTOR_BYTES // geometry.itemsize, self.threads.runs
        loads = depth * (
            own.m / (run_m if geometry.lhs.transposed else widest)
            + own.n / (widest if geometry.rhs.transposed else run_n)
        )
        issued = limits.arithmetic_cycles(geometry, own.m, own.n, depth) + loads + cost.STEP_CYCLES
        # Shared memory hands an SM 32 words a cycle, or 64 when lanes read the same ones.
        words = (own.m + own.n) * depth * geometry.itemsize / 4
        reading = WARPGROUP_WARPS * max(loads, words / 2)
        cycles = geometry.consumers * max(issued / cost.ISSUE_RATE[geometry.consumers], reading)
        return pipeline.seconds(geometry, cycles / self.device.cycles_per_second)
