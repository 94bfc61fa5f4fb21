"""The buffers, padding and limits of the tensor-core kernel."""

import math
from functools import cached_property

from cubek_jax._arch import WARPGROUP_THREADS, Device, mosaic
from cubek_jax._core import FP8, require, require_one_of
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90.geometry import PipelinedGeometry

# Larger clusters leave SMs idle: a cluster must fit within one group of SMs.
CLUSTERS = ((1, 1), (2, 1), (1, 2))


class WgmmaGeometry(PipelinedGeometry):
    def __init__(self, problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        super().__init__(problem, device, blueprint)
        self.is_fp8 = problem.numerics.operands[0] in FP8
        if self.itemsize != 2:  # wgmma can transpose only 16-bit operands.
            self.lhs = self.lhs.contiguous_along(self.lhs.columns)
            self.rhs = self.rhs.contiguous_along(self.rhs.rows)

    @property
    def warpgroups(self) -> tuple[int, int]:
        return self.tiling.stage.m, self.tiling.stage.n

    @property
    def subtile(self) -> tuple[int, int]:
        widest = mosaic.SWIZZLE_BYTES[0] // self.out_itemsize
        return self.arch.mma_m, math.gcd(self.tiling.tile.n, widest)

    @property
    def store_swizzle(self) -> int | None:
        width = self.subtile[1] * self.out_itemsize
        return width if width in mosaic.SWIZZLE_BYTES else None

    def swizzle(self, operand: Matrices) -> int:
        return self.shared_swizzle

    @cached_property
    def shared_swizzle(self) -> int:
        """The widest swizzle among those that pad the least. Mosaic wants one for both operands."""
        side = self.tiling.block.k
        if not self.rhs.transposed:
            side = math.gcd(side, self.tiling.tile.n)

        def copied_elements(swizzle: int) -> int:
            return sum(
                math.prod(x.shape)
                for x in (self.lhs, self.rhs)
                if not x.reordered and self._padded(x, swizzle) != x.shape
            )

        fitting = [width for width in mosaic.SWIZZLE_BYTES if side * self.itemsize % width == 0]
        return min(fitting, key=copied_elements) if copied_elements(fitting[0]) else fitting[0]

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        if array is self.out:
            return super().padded_shape(array)
        return self._padded(array, self.shared_swizzle)

    def validate(self) -> None:
        require(
            self.problem.numerics.allows_tensor_cores,
            "tile_matmul",
            self.blueprint.tile_matmul,
            f"tensor cores cannot multiply {self.problem.numerics.operands[0]} at this precision; "
            "use TileMatmulKind.REGISTER",
        )
        self._validate_tile()
        self._validate_workers()
        self._validate_pipeline()
        cluster, block = self.blueprint.cluster, self.tiling.block
        require_one_of("cluster", cluster, CLUSTERS)
        require(
            cluster[0] == 1 or block.n % (2 * mosaic.SWIZZLE_ROWS) == 0,
            "cluster",
            cluster,
            f"each block loads half of the right operand, so the block's n, {block.n}, "
            f"must be a multiple of {2 * mosaic.SWIZZLE_ROWS}",
        )

    def _padded(self, operand: Matrices, swizzle: int) -> tuple[int, ...]:
        shape, strided = list(operand.shape), operand.strided_axis
        shape[strided], shape[-1] = mosaic.swizzled_extents(
            shape[strided], shape[-1], self.itemsize, swizzle
        )
        return tuple(shape)

    def _validate_tile(self) -> None:
        tile, k = self.tiling.tile, self.arch.mma_k_bytes // self.itemsize
        dtype = self.problem.numerics.operands[0]
        require(
            (tile.m, tile.k) == (self.arch.mma_m, k)
            and tile.n % self.arch.mma_n_step == 0
            and tile.n <= self.arch.mma_max_n,
            "tile",
            tuple(tile),
            f"a wgmma tile of {dtype} is ({self.arch.mma_m}, n, {k}), with n a multiple of "
            f"{self.arch.mma_n_step} up to {self.arch.mma_max_n}",
        )
        require(
            self.rhs.transposed or tile.n % k == 0,
            "tile",
            tuple(tile),
            f"n must be a multiple of {k} when the right operand is contiguous along n",
        )
        require(
            dtype != "int8" or tile.n <= 32 or tile.n % 16 == 0,
            "tile",
            tuple(tile),
            "for int8, an n over 32 must be a multiple of 16",
        )

    def _validate_workers(self) -> None:
        tile, partition, stage = self.tiling.tile, self.tiling.partition, self.tiling.stage
        require(
            stage.k == 1 and stage.m * stage.n <= self.arch.max_consumers,
            "stage",
            tuple(stage),
            f"a block has at most {self.arch.max_consumers} consumer warpgroups, along m or n",
        )
        require(
            not self.is_fp8 or self.step_k <= self.arch.max_fp8_terms,
            "partition",
            tuple(partition),
            f"tensor cores sum fp8 coarsely, so a step may be at most "
            f"{self.arch.max_fp8_terms} deep",
        )
        rows, columns = self.warpgroup_tile
        # fp8 keeps a step's sum beside the total. Four threads share an epilogue's vector.
        registers = rows * columns // WARPGROUP_THREADS * (2 if self.is_fp8 else 1)
        registers += columns // 4 * len(self.epilogue_views)
        require(
            registers <= self.arch.max_accumulator_registers,
            "partition",
            tuple(partition),
            f"with tile={tuple(tile)} it needs {registers} accumulator registers a thread"
            f"{', the bias included' if self.epilogue_views else ''}, "
            f"and the limit is {self.arch.max_accumulator_registers}",
        )
