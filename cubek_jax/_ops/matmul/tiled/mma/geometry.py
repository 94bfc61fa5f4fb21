"""The warps, buffers and limits of the multistage kernel."""

import math
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, WARP_THREADS, WARPGROUP_WARPS, Device, mosaic
from cubek_jax._core import ITEMSIZE, MAX_EXTENT, Slice, require
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry

MAX_REGISTERS = 208  # For a thread's sums and two sets of fragments. The rest are for addresses.
_MAX_STEP_BYTES = 512  # Along k. A step is unrolled.
_REGISTER_BYTES = 4


class MmaGeometry(TensorCoreGeometry):
    def __init__(self, problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        super().__init__(problem, device, blueprint)
        if self.itemsize == 1:  # Threads can transpose only wider elements.
            self.lhs = self.lhs.contiguous_along(self.lhs.columns)
            self.rhs = self.rhs.contiguous_along(self.rhs.rows)

    @property
    def uses_tma(self) -> bool:
        return False

    @cached_property
    def warpgroups(self) -> tuple[int, int]:
        """Two part along the side that has more warps."""
        stage = self.tiling.stage
        if stage.m * stage.n <= WARPGROUP_WARPS:
            return 1, 1
        return (2, 1) if stage.m > stage.n else (1, 2)

    @property
    def warps(self) -> tuple[int, int]:
        """Those of one warpgroup, along m and n."""
        return self.tiling.stage.m // self.warpgroups[0], self.tiling.stage.n // self.warpgroups[1]

    @cached_property
    def subtile(self) -> tuple[int, int]:
        widest = mosaic.SWIZZLE_BYTES[0] // self.out_itemsize
        return self.warps[0] * self.tiling.tile.m, math.gcd(self.warpgroup_tile[1], widest)

    def swizzle(self, operand: Matrices) -> int | None:
        return mosaic.dividing_swizzle(self.stage_shape(operand)[1] * self.itemsize)

    def slice_of(self, operand: Matrices) -> Slice | None:
        problem, number = self.problem, self.number_of(operand)
        dtype, part = self.loaded_dtype(operand), problem.slice_of(number)
        part = part and part.in_view(problem.product.inputs[number], operand.view)
        if not part or self.device.is_interpreted or problem.operands[number].dtype != dtype:
            return None
        along_rows = math.gcd(part.starts[-1], part.shape[-1], part.whole[-1])
        is_aligned = along_rows * ITEMSIZE[dtype] % VECTOR_BYTES == 0
        return part if is_aligned and max(part.whole) <= MAX_EXTENT else None

    @property
    def warp_tile(self) -> tuple[int, int]:
        tile, partition = self.tiling.tile, self.tiling.partition
        return tile.m * partition.m, tile.n * partition.n

    @property
    def fragment_bytes(self) -> int:
        """What a warp reads of shared memory for one instruction's depth."""
        sides = self.tiling.block[:2]
        own = (
            self.warp_tile[x] * y // sides[x]
            for x, y in zip(self.sides, self.stage_bytes, strict=True)
        )
        return sum(own) // self.tiling.partition.k

    @property
    def registers(self) -> int:
        """fp8 keeps a step's sum beside the total."""
        sums = math.prod(self.warp_tile) * self.products * (2 if self.is_fp8 else 1)
        sets = 4 if self.is_fp8 and self.arch.widens_fp8 else 2  # A widened set counts twice.
        return (sums + sets * self.fragment_bytes // _REGISTER_BYTES) // WARP_THREADS

    def _takes_epilogue(self) -> bool:
        """A thread finds an operand's elements by int32 offsets from its subtile's corner."""
        out = self.layout.out
        span = math.prod(out.shape[out.strided_axis + 1 :]) * self.warps[0] * self.tiling.tile.m
        return super()._takes_epilogue() and (span < MAX_EXTENT or not self.problem.epilogue_axes)

    def validate(self) -> None:
        self._validate_numerics()
        tile, partition, stage = map(
            tuple, (self.tiling.tile, self.tiling.partition, self.tiling.stage)
        )
        sizes, dtype = list(map(tuple, self.arch.mma_sizes(self.dtypes[0]))), self.dtypes[0]
        choices = " or ".join(map(str, sizes))
        if dtype != (given := self.problem.numerics.operands[0]):
            dtype = f"{given}, which it multiplies as {dtype},"
        require(
            tile in sizes, "tile", tile, f"on {self.device}, an mma tile of {dtype} is {choices}"
        )
        is_whole = stage[2] == 1 and math.prod(stage) in (WARPGROUP_WARPS, 2 * WARPGROUP_WARPS)
        require(is_whole, "stage", stage, "a block has 4 or 8 warps, along m and n")
        is_taken = self.unpacks or not self.blueprint.in_place
        require(is_taken, "in_place", True, "with mma tiles it is only for a quantised weight")
        cluster = self.blueprint.cluster
        require(cluster == (1, 1), "cluster", cluster, "mma tiles take only (1, 1)")
        least, most = mosaic.SWIZZLE_ROWS, _MAX_STEP_BYTES // self.itemsize
        limit = f"with tile={tile} a step is {self.step_k} deep, and must be a multiple of {least}"
        is_taken = self.step_k % least == 0 and self.step_k <= most
        require(is_taken, "partition", partition, f"{limit} up to {most}")
        self._validate_promotion()
        limit = f"it needs {self.registers} registers a thread for its sums and fragments"
        is_held = self.registers <= MAX_REGISTERS
        require(is_held, "partition", partition, f"{limit}, and the limit is {MAX_REGISTERS}")
        self._validate_pipeline()
