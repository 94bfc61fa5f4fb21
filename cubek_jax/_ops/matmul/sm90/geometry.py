"""What a blueprint implies for a problem, whichever kernel runs it."""

import abc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, Device, mosaic
from cubek_jax._core import FLOATS, ITEMSIZE, MAX_EXTENT, View, ceil_div, require, round_up
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem

SPLIT = ","  # Names the axis of the partial sums. No signature has it.
MIN_DEPTH = 2  # One stage is still being read while the next is multiplied.


class Geometry(abc.ABC):
    """The arrays that a kernel sees, and the steps that it takes through them."""

    def __init__(self, problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        self.problem, self.layout = problem, problem.layout
        self.device, self.arch = device, device.arch
        self.blueprint, self.tiling = blueprint, blueprint.tiling
        self.lhs, self.rhs = self.layout.lhs, self.layout.rhs
        self.itemsize = ITEMSIZE[problem.numerics.operands[0]]

    @abc.abstractmethod
    def validate(self) -> None:
        """Raises `InvalidBlueprintError` unless the kernel can be built."""

    @abc.abstractmethod
    def shared_memory_bytes(self, depth: int) -> int:
        """What a block needs at this pipeline depth; never below what Mosaic allocates."""

    @property
    def step_k(self) -> int:
        return self.tiling.block.k

    @property
    def k_grid(self) -> dict[str, int]:
        """The steps that make one tile of the result: along each summed axis, then along k."""
        along_k = ceil_div(self.layout.size.k, self.step_k)
        return {**dict(self.layout.summed), self.lhs.columns: along_k}

    @cached_property
    def steps(self) -> int:
        return math.prod(self.k_grid.values())

    @cached_property
    def out(self) -> Matrices:
        out, splits = self.layout.out, self.blueprint.splits
        if splits == 1:
            return out
        return replace(out, view=(SPLIT, *out.view), shape=(splits, *out.shape))

    @cached_property
    def fuses_epilogue(self) -> bool:
        """Whether the kernel applies the epilogue and rounds. If not, XLA does, after it."""
        problem = self.problem
        return (
            self.blueprint.splits == 1
            and problem.out_dtype in (*FLOATS, "int32")
            and problem.product.output == problem.signature.output
            and self.layout.out.rows[0] not in "".join(problem.epilogue_axes)
        )

    @property
    def epilogue(self) -> Epilogue:
        """The kernel's."""
        return self.problem.epilogue if self.fuses_epilogue else Epilogue()

    @cached_property
    def epilogue_views(self) -> list[View]:
        """Its operands, as the kernel reads them. The last axis of each is the result's columns."""
        layout, operands = self.layout, self.problem.epilogue_axes if self.fuses_epilogue else ()
        return [
            (*(axis for axis, _ in layout.batch if axis[0] in axes), layout.out.columns)
            for axes in operands
        ]

    @property
    def written_dtype(self) -> str:
        return self.problem.out_dtype if self.fuses_epilogue else self.problem.numerics.accumulator

    @cached_property
    def out_itemsize(self) -> int:
        return ITEMSIZE[self.written_dtype]

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        """The shape that the kernel sees."""
        return array.shape

    def epilogue_columns(self) -> int:
        return self.layout.size.n

    def nbytes(self, array: Matrices) -> int:
        itemsize = self.out_itemsize if array is self.out else self.itemsize
        return math.prod(self.padded_shape(array)) * itemsize

    @property
    def arrays(self) -> tuple[Matrices, Matrices, Matrices]:
        return self.lhs, self.rhs, self.out

    @property
    def copied(self) -> list[Matrices]:
        """The arrays that XLA pads, slices, transposes, converts, or applies the epilogue to."""
        operands = zip(self.problem.operands, self.problem.numerics.operands, strict=False)
        converted = [given.dtype != read for given, read in operands]
        changed = *(converted[::-1] if self.layout.swapped else converted), not self.fuses_epilogue
        return [
            array
            for array, is_changed in zip(self.arrays, changed, strict=True)
            if is_changed or array.reordered or self.padded_shape(array) != array.shape
        ]

    def _validate_grid(self, blocks: int, steps_in_a_row: int) -> None:
        block, splits = self.tiling.block, self.blueprint.splits
        require(
            splits <= self.steps,
            "splits",
            splits,
            f"a block of {block} cuts the contracted axes into only {self.steps} steps",
        )
        require(
            max(blocks, steps_in_a_row) <= MAX_EXTENT,
            "tile",
            tuple(self.tiling.tile),
            f"a block of {block} cuts this problem into more than {MAX_EXTENT} pieces",
        )


class PipelinedGeometry(Geometry):
    """A persistent kernel that TMA feeds through a pipeline, and empties by subtiles."""

    @property
    @abc.abstractmethod
    def warpgroups(self) -> tuple[int, int]:
        """The consumers, along m and n."""

    @property
    @abc.abstractmethod
    def subtile(self) -> tuple[int, int]:
        """The rows and columns of the result that one copy stores."""

    @abc.abstractmethod
    def swizzle(self, operand: Matrices) -> int | None:
        """That of its stages."""

    @property
    def store_swizzle(self) -> int | None:
        return None

    @property
    def consumers(self) -> int:
        return math.prod(self.warpgroups)

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        """The rows and columns of a block that one warpgroup computes."""
        block = self.tiling.block
        return block.m // self.warpgroups[0], block.n // self.warpgroups[1]

    @property
    def stage_bytes(self) -> list[int]:
        return [side * self.step_k * self.itemsize for side in self.tiling.block[:2]]

    def cluster_grid(self, cluster: tuple[int, int]) -> tuple[int, int]:
        """How many clusters cover one result matrix, along m and n."""
        size, block = self.layout.size, self.tiling.block
        return ceil_div(size.m, block.m * cluster[0]), ceil_div(size.n, block.n * cluster[1])

    @property
    def covered(self) -> list[int]:
        """The rows and columns of a result matrix that the blocks cover, overhang included."""
        cluster = self.blueprint.cluster
        levels = zip(self.cluster_grid(cluster), cluster, self.tiling.block[:2], strict=True)
        return list(map(math.prod, levels))

    def cluster_tiles(self, cluster: tuple[int, int]) -> int:
        matrices = self.blueprint.splits * self.layout.batch_count
        return matrices * math.prod(self.cluster_grid(cluster))

    def shared_memory_bytes(self, depth: int) -> int:
        subtiles = self.consumers * mosaic.STORE_STAGES
        return mosaic.shared_memory_bytes(
            [depth * nbytes for nbytes in self.stage_bytes]
            + [subtiles * math.prod(self.subtile) * self.out_itemsize]
        )

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        """TMA needs rows that start on 16-byte boundaries, and room for what it cannot clip."""
        itemsize = self.out_itemsize if array is self.out else self.itemsize
        shape = [*array.shape[:-1], round_up(array.shape[-1], VECTOR_BYTES // itemsize)]
        if array is self.out and self._stores_unclipped(shape):
            shape[array.strided_axis], shape[-1] = self.covered
        return tuple(shape)

    def epilogue_columns(self) -> int:
        """The epilogue's operands are read with no bounds check, a subtile's width at a time."""
        return round_up(self.layout.size.n, self.subtile[1])

    def _stores_unclipped(self, shape: Sequence[int]) -> bool:
        """Mosaic stores an unswizzled subtile that is contiguous in the result as one flat run.

        What overhangs a matrix then lands in the next row or matrix, on a GPU alone.
        """
        rows, columns = self.subtile
        is_contiguous = rows == 1 or math.prod(shape[self.out.strided_axis + 1 :]) == columns
        return is_contiguous and not self.store_swizzle

    def _validate_pipeline(self) -> None:
        device, depth = self.device, self.blueprint.pipeline_depth
        require(
            MIN_DEPTH <= depth <= mosaic.MAX_PIPELINE_DEPTH,
            "pipeline_depth",
            depth,
            f"it must be from {MIN_DEPTH} to {mosaic.MAX_PIPELINE_DEPTH}",
        )
        needed = self.shared_memory_bytes(depth)
        require(
            needed <= device.arch.shared_memory_bytes,
            "pipeline_depth",
            depth,
            f"with tile x partition x stage = {self.tiling.block} it needs {needed} bytes of "
            f"shared memory, and an {device.name.upper()} has {device.arch.shared_memory_bytes}",
        )
        tiles = self.cluster_tiles((1, 1))
        self._validate_grid(tiles, 2 * ceil_div(tiles, device.sm_count) * self.steps)
