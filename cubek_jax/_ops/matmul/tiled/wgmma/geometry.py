"""The buffers, padding and limits of the tensor-core kernel."""

import math
from collections.abc import Sequence
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, WARPGROUP_THREADS, WGMMA, Device, mosaic
from cubek_jax._core import (
    FLOATS,
    FP8,
    ITEMSIZE,
    MAX_EXTENT,
    ArrayType,
    Slice,
    require,
    require_one_of,
)
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry

_CONVERTIBLE = (*FLOATS, *FP8, "int8")
_SUBTILE_REGISTERS = 32  # For a second subtile, read back from shared memory.


class WgmmaGeometry(TensorCoreGeometry):
    @property
    def uses_tma(self) -> bool:
        return True

    def __init__(self, problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        super().__init__(problem, device, blueprint)
        self.multiplied = lhs, rhs = self.lhs, self.rhs  # In the order that wgmma reads them.
        if self.itemsize != 2:  # wgmma can transpose only 16-bit operands.
            self.multiplied = lhs.contiguous_along(lhs.columns), rhs.contiguous_along(rhs.rows)
        self.converts = [blueprint.in_place and self.could_convert(side) for side in (0, 1)]
        self.lhs, self.rhs = (
            x if converts else multiplied
            for x, multiplied, converts in zip(
                (lhs, rhs), self.multiplied, self.converts, strict=True
            )
        )

    def could_convert(self, side: int) -> bool:
        """Whether lhs (0) or rhs (1) needs a cast, transpose or rounding that can be on chip."""
        problem, number = self.problem, self.numbers[side]
        stored, read = problem.operands[number].dtype, problem.numerics.operands[number]
        if self.layout.arrays[side].reordered or stored not in _CONVERTIBLE:
            return False
        if stored != read:
            return read in FLOATS and (not problem.casts or problem.casts[number] == read)
        return read == "float32" or self.multiplied[side].reordered

    @property
    def could_store_unaligned(self) -> bool:
        out = self.out
        stride = math.prod(out.shape[out.strided_axis + 1 :])
        return (
            out.shape[-1] * self.out_itemsize % VECTOR_BYTES != 0
            and self.fuses_epilogue
            and stride * WGMMA.m <= MAX_EXTENT
            and not (out.reordered or self.device.is_interpreted)
        )

    @cached_property
    def stores_unaligned(self) -> bool:
        return self.blueprint.in_place and self.could_store_unaligned

    def is_rounded_by_xla(self, operand: Matrices) -> bool:
        """wgmma truncates f32 to TF32, so an operand is rounded first: on chip, or in a copy."""
        return self.itemsize == 4 and not self.converts[operand is self.rhs]

    @property
    def warpgroups(self) -> tuple[int, int]:
        return self.tiling.stage.m, self.tiling.stage.n

    @cached_property
    def subtile(self) -> tuple[int, int]:
        widest = mosaic.SWIZZLE_BYTES[0] // max([self.out_itemsize, *self.source_itemsizes])
        return WGMMA.m, math.gcd(self.tiling.tile.n, widest)

    def buffers(self, depth: int) -> dict[str, ArrayType]:
        found = super().buffers(depth)
        for number, dtype in self.sources.items():
            found[f"source {number}"] = self._for_each_consumer(self.subtile, dtype)
        for side in (x for x in (0, 1) if self.converts[x]):
            shape = self.part_shape(side, self.multiplied[side])
            dtype = self.problem.numerics.operands[self.numbers[side]]
            found[f"converted {side}"] = self._for_each_consumer(shape, dtype)
        return found

    def loaded_dtype(self, array: Matrices) -> str:
        if array is not self.out and self.converts[array is self.rhs]:
            return self.problem.operands[self.number_of(array)].dtype
        return super().loaded_dtype(array)

    def part_shape(self, side: int, matrices: Matrices) -> tuple[int, int]:
        """A consumer's part of one step of lhs (0) or rhs (1), if it is laid out as `matrices`."""
        size = self.warpgroup_tile[side]
        return (self.step_k, size) if side != matrices.transposed else (size, self.step_k)

    def swizzle(self, operand: Matrices) -> int:
        if not self.converts[side := int(operand is self.rhs)]:
            return self.shared_swizzle
        columns = math.gcd(self.part_shape(side, operand)[1], operand.shape[-1])
        return mosaic.widest_swizzle(columns * ITEMSIZE[self.loaded_dtype(operand)])

    @cached_property
    def shared_swizzle(self) -> int:
        """The widest swizzle among those that pad the least. Mosaic wants one for both operands."""
        side = self.tiling.block.k
        if not self.multiplied[1].transposed:
            side = math.gcd(side, self.tiling.tile.n)

        def copied_elements(swizzle: int) -> int:
            return sum(
                math.prod(x.shape)
                for x, converts in zip((self.lhs, self.rhs), self.converts, strict=True)
                if not (x.reordered or converts) and self._padded(x, swizzle) != x.shape
            )

        fitting = [width for width in mosaic.SWIZZLE_BYTES if side * self.itemsize % width == 0]
        return min(fitting, key=copied_elements) if copied_elements(fitting[0]) else fitting[0]

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        if array is self.out:
            return array.shape if self.stores_unaligned else super().padded_shape(array)
        return self._padded(array, self.swizzle(array))

    def has_ragged_rows(self, operand: Matrices) -> bool:
        """Whether TMA must fill its stages as if they had no tiles."""
        part = self.slice_of(operand)
        rows = (part.whole if part else self.padded_shape(operand))[operand.strided_axis]
        return rows > mosaic.SWIZZLE_ROWS and rows % mosaic.SWIZZLE_ROWS != 0

    def slice_of(self, operand: Matrices) -> Slice | None:
        problem, number, swizzle = self.problem, self.number_of(operand), self.swizzle(operand)
        dtype, part = self.loaded_dtype(operand), problem.slice_of(number)
        part = part and part.in_view(problem.product.inputs[number], operand.view)
        if not part or self.device.is_interpreted or problem.operands[number].dtype != dtype:
            return None
        if self.is_rounded_by_xla(operand):
            return None
        k = operand.view.index(self.lhs.columns)
        is_readable = (
            all(self._padded(operand, swizzle, x) == x for x in (part.shape, part.whole))
            and part.starts[operand.strided_axis] % mosaic.SWIZZLE_ROWS == 0
            and part.starts[-1] * ITEMSIZE[dtype] % swizzle == 0
            # A step that overhangs k must read zeros, which come only after the whole array.
            and (part.shape[k] % self.step_k == 0 or part.box[k].stop == part.whole[k])
            and max(part.whole) <= MAX_EXTENT
        )
        return part if is_readable else None

    def validate(self) -> None:
        require(
            self.arch.has_wgmma,
            "tile_matmul",
            self.blueprint.tile_matmul,
            f"it needs compute capability 9.0, and {self.device} has "
            f"{self.arch.compute_capability}; use TileMatmulKind.MMA",
        )
        self._validate_numerics()
        self._validate_tile()
        self._validate_workers()
        self._validate_conversions()
        self._validate_pipeline()
        cluster, block = self.blueprint.cluster, self.tiling.block
        require_one_of("cluster", cluster, self.clusters)
        require(
            cluster[0] == 1 or block.n % (2 * mosaic.SWIZZLE_ROWS) == 0,
            "cluster",
            cluster,
            f"each block loads half of the right operand, so the block's n, {block.n}, "
            f"must be a multiple of {2 * mosaic.SWIZZLE_ROWS}",
        )

    def _padded(self, operand: Matrices, swizzle: int, of: Sequence[int] = ()) -> tuple[int, ...]:
        shape, strided = list(of or operand.shape), operand.strided_axis
        side, itemsize = int(operand is self.rhs), ITEMSIZE[self.loaded_dtype(operand)]
        sides = self.tiling.block[side], self.step_k
        width, height = sides if side != operand.transposed else sides[::-1]
        is_one_copy = width * itemsize == swizzle and height <= WGMMA.max_copy_side
        any_rows = is_one_copy and not self.device.is_interpreted
        shape[strided], shape[-1] = mosaic.swizzled_extents(
            shape[strided], shape[-1], itemsize, swizzle, any_rows=any_rows
        )
        return tuple(shape)

    def _validate_conversions(self) -> None:
        for side, operand in enumerate((self.lhs, self.rhs)):
            rows, _ = self.part_shape(side, self.multiplied[side])
            row_bytes = self.part_shape(side, operand)[1] * ITEMSIZE[self.loaded_dtype(operand)]
            require(
                not self.converts[side]
                or (rows % WGMMA.m == 0 and row_bytes % mosaic.SWIZZLE_BYTES[-1] == 0),
                "in_place",
                True,
                f"a worker converts multiples of {WGMMA.m} rows by "
                f"{mosaic.SWIZZLE_BYTES[-1]} bytes, and here has {rows} by {row_bytes}",
            )

    def _validate_tile(self) -> None:
        tile, k = self.tiling.tile, WGMMA.k_bytes // self.itemsize
        dtype = self.problem.numerics.operands[0]
        require(
            (tile.m, tile.k) == (WGMMA.m, k)
            and tile.n % WGMMA.n_step == 0
            and tile.n <= WGMMA.max_n,
            "tile",
            tuple(tile),
            f"a wgmma tile of {dtype} is ({WGMMA.m}, n, {k}), with n a multiple of "
            f"{WGMMA.n_step} up to {WGMMA.max_n}",
        )
        require(
            self.multiplied[1].transposed or tile.n % k == 0,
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
            stage.k == 1 and stage.m * stage.n <= WGMMA.max_consumers,
            "stage",
            tuple(stage),
            f"a block has at most {WGMMA.max_consumers} consumer warpgroups, along m or n",
        )
        is_shared = self.blueprint.ping_pong and stage.m * stage.n > 1
        require(not is_shared, "stage", tuple(stage), "with ping_pong it must be (1, 1, 1)")
        self._validate_promotion()
        registers = self.registers
        require(
            registers <= WGMMA.max_accumulator_registers,
            "partition",
            tuple(partition),
            f"with tile={tuple(tile)} it needs {registers} accumulator registers a thread"
            f"{', the bias included' if self._column_vectors else ''}, "
            f"and the limit is {WGMMA.max_accumulator_registers}",
        )

    @property
    def registers(self) -> int:
        """Those that a consumer's thread needs for its tiles."""
        rows, columns = self.warpgroup_tile
        # fp8 keeps a step's sum beside the total. Four threads share an epilogue's vector.
        registers = rows * columns // WARPGROUP_THREADS * self.products * (2 if self.is_fp8 else 1)
        registers += columns // 4 * self._column_vectors
        registers += _SUBTILE_REGISTERS * len(self.source_itemsizes)
        registers += _SUBTILE_REGISTERS * (self.stores_unaligned + (self.blueprint.tail_splits > 1))
        parts = (self.warpgroup_tile[side] for side in (0, 1) if self.converts[side])
        return registers + max(parts, default=0) * self.step_k // WARPGROUP_THREADS
