"""What a blueprint implies for a problem, whichever kernel runs it."""

import abc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, Device, cost, mosaic
from cubek_jax._core import (
    FLOATS,
    ITEMSIZE,
    MAX_EXTENT,
    ArrayType,
    Slice,
    View,
    ceil_div,
    require,
    round_up,
)
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem

SPLIT = ","  # Names the axis of the partial sums. No signature has it.
_ADDRESSES = 40  # guessed: a thread's registers beside its tiles
MIN_DEPTH = 2  # One stage is still being read while the next is multiplied.


def multiplied_dtypes(problem: MatmulProblem, device: Device) -> list[str]:
    return list(map(device.arch.readable, problem.numerics.operands))


class Geometry(abc.ABC):
    """The arrays that a kernel sees, and the steps that it takes through them."""

    def __init__(self, problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        self.problem, self.layout = problem, problem.layout
        self.device, self.arch = device, device.arch
        self.blueprint, self.tiling = blueprint, blueprint.tiling
        self.lhs, self.rhs = self.layout.lhs, self.layout.rhs
        self.dtypes = multiplied_dtypes(problem, device)
        self.itemsize = ITEMSIZE[self.dtypes[0]]
        self.numbers = (1, 0) if self.layout.swapped else (0, 1)  # Of lhs and rhs, as operands.

    @abc.abstractmethod
    def validate(self) -> None:
        """Raises `InvalidBlueprintError` unless the kernel can be built."""

    def buffers(self, depth: int) -> dict[str, ArrayType]:
        """A block's shared memory at this pipeline depth.

        The kernel allocates only from this list, so validation counts all that it takes.
        """
        return {}

    @property
    def reduces(self) -> bool:
        """Whether the kernel has a reduction. Mosaic sets room aside for any, even in a thread."""
        return False

    def shared_memory_bytes(self, depth: int) -> int:
        sizes = [x.nbytes for x in self.buffers(depth).values()]
        return mosaic.shared_memory_bytes(sizes + [mosaic.EXCHANGE_BYTES] * self.reduces)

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
            and self._takes_epilogue()
        )

    def _takes_epilogue(self) -> bool:
        problem = self.problem
        has_rows = self.layout.out.rows[0] in "".join(problem.epilogue_axes)
        is_plain = not has_rows and len(problem.results) == 1
        return is_plain and problem.epilogue_dtype == problem.numerics.accumulator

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

    def epilogue_shape(self, view: View) -> tuple[int, ...]:
        """That in which the kernel takes one of the epilogue's operands."""
        return self.layout.out.shape_of(view)

    def number_of(self, operand: Matrices) -> int:
        return self.numbers[operand is self.rhs]

    def loaded_dtype(self, array: Matrices) -> str:
        """That of the array which the kernel is given."""
        if array is self.out:
            return self.written_dtype
        return self.dtypes[self.number_of(array)]

    def slice_of(self, operand: Matrices) -> Slice | None:
        """In the operand's view, if the kernel reads it out of a larger array."""
        return None

    def nbytes(self, array: Matrices) -> int:
        return math.prod(self.padded_shape(array)) * ITEMSIZE[self.loaded_dtype(array)]

    @property
    def arrays(self) -> tuple[Matrices, Matrices, Matrices]:
        return self.lhs, self.rhs, self.out

    @property
    def moved_bytes(self) -> int:
        """The least that the kernel reads of A and B, and writes."""
        return sum(map(self.nbytes, self.arrays)) + self.nbytes(self.out) * (self.results - 1)

    @property
    def results(self) -> int:
        return len(self.problem.results) if self.fuses_epilogue else 1

    @property
    def copied(self) -> list[Matrices]:
        """The arrays that XLA pads, slices, transposes, converts, rounds or finishes."""
        return [x for x in self.arrays if self._is_changed(x) or self.padded_shape(x) != x.shape]

    def _is_changed(self, array: Matrices) -> bool:
        if array.reordered or array is self.out:
            return array.reordered or not self.fuses_epilogue
        number, problem = self.number_of(array), self.problem
        is_cut = problem.slice_of(number) and not self.slice_of(array)
        is_cast = problem.operands[number].dtype != self.loaded_dtype(array)
        return bool(is_cut) or is_cast or self.is_rounded_by_xla(array)

    def is_rounded_by_xla(self, operand: Matrices) -> bool:
        """Whether XLA rounds an f32 operand to TF32 before the kernel reads it."""
        return False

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
    """A kernel that is fed through stages of shared memory, and emptied by subtiles."""

    @property
    @abc.abstractmethod
    def uses_tma(self) -> bool:
        """Then blocks persist, and each has a producer. Otherwise all threads use `cp.async`."""

    @property
    @abc.abstractmethod
    def registers(self) -> int:
        """Those that a consumer's thread needs for its tiles."""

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
        return math.prod(self.warpgroups) * self.teams

    @property
    def teams(self) -> int:
        return 2 if self.blueprint.ping_pong else 1

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        """The rows and columns of a block that one warpgroup computes."""
        block = self.tiling.block
        return block.m // self.warpgroups[0], block.n // self.warpgroups[1]

    @property
    def sides(self) -> tuple[int, ...]:
        """For each copy of a step: 0 if it is of a left factor, and 1 if of a right one."""
        return 0, 1

    @property
    def stage_bytes(self) -> list[int]:
        return [self._stages(side, 1).nbytes for side in self.sides]

    def stage_shape(self, operand: Matrices) -> tuple[int, int]:
        """One step of an operand, with its contiguous side last."""
        tile = self.factor_tile(operand is self.rhs)
        return tile[::-1] if operand.transposed else tile

    def factor_tile(self, side: int) -> tuple[int, int]:
        """The rows and columns of one step of lhs (0) or rhs (1)."""
        size = self.tiling.block[side]
        return (self.step_k, size) if side else (size, self.step_k)

    def _stages(self, side: int, depth: int) -> ArrayType:
        operand = self.arrays[side]
        return ArrayType((depth, *self.stage_shape(operand)), self.loaded_dtype(operand))

    @property
    def tiles_in_flight(self) -> int:
        """On one SM, so that one's epilogue runs beside another's main loop."""
        if self.uses_tma:
            return self.teams
        nbytes = self.shared_memory_bytes(self.blueprint.pipeline_depth)
        return cost.blocks_on_an_sm(self.arch, self.consumers, self.registers + _ADDRESSES, nbytes)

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

    @property
    def resident_clusters(self) -> int:
        return max(self.device.sm_count // math.prod(self.blueprint.cluster), 1)

    @property
    def tail_tiles(self) -> int:
        """The clusters' tiles that are left after one or more whole waves."""
        waves, left = divmod(self.cluster_tiles(self.blueprint.cluster), self.resident_clusters)
        return left if waves else 0

    @property
    def tail_parts(self) -> int:
        """How many clusters share each of those. JAX's interpreter has no atomics."""
        if not self.tail_tiles or self.device.is_interpreted:
            return 1
        steps = self.steps // self.blueprint.splits
        return min(self.blueprint.tail_splits, self.resident_clusters // self.tail_tiles, steps)

    def buffers(self, depth: int) -> dict[str, ArrayType]:
        found = {f"stages {n}": self._stages(side, depth) for n, side in enumerate(self.sides)}
        found["result"] = self._for_each_consumer(self.subtile, self.written_dtype)
        if self.blueprint.tail_splits > 1:
            found["arrivals"] = ArrayType((self.consumers,), "int32")
        return found

    def buffer(self, name: str) -> ArrayType:
        return self.buffers(self.blueprint.pipeline_depth)[name]

    def _for_each_consumer(self, shape: Sequence[int], dtype: str) -> ArrayType:
        return ArrayType((self.consumers, mosaic.STORE_STAGES, *shape), dtype)

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        """Copies need rows that start on 16-byte boundaries, and TMA room where it cannot clip."""
        if array is self.out and not self.uses_tma:
            return array.shape
        itemsize = ITEMSIZE[self.loaded_dtype(array)]
        shape = [*array.shape[:-1], round_up(array.shape[-1], VECTOR_BYTES // itemsize)]
        if array is self.out and self._stores_unclipped(shape):
            shape[array.strided_axis], shape[-1] = self.covered
        return tuple(shape)

    def epilogue_shape(self, view: View) -> tuple[int, ...]:
        """Vectors are read with no bounds check, a subtile at a time."""
        shape, sides = super().epilogue_shape(view), (self.out.rows, self.out.columns)
        if not set(view) & set(sides):
            return shape
        is_vector = not set(sides) <= set(view)
        granule = self.subtile[sides.index(view[-1])] if is_vector else VECTOR_BYTES // 2
        return *shape[:-1], round_up(shape[-1], granule)

    def _stores_unclipped(self, shape: Sequence[int]) -> bool:
        """Mosaic stores an unswizzled subtile that is contiguous in the result as one flat run.

        What overhangs a matrix then lands in the next row or matrix, on a GPU alone.
        """
        rows, columns = self.subtile
        is_contiguous = rows == 1 or math.prod(shape[self.out.strided_axis + 1 :]) == columns
        return is_contiguous and not self.store_swizzle

    def _validate_pipeline(self) -> None:
        device, depth = self.device, self.blueprint.pipeline_depth
        most = mosaic.MAX_PIPELINE_DEPTH // self.teams
        limits = f"it must be from {MIN_DEPTH} to {most}"
        require(MIN_DEPTH <= depth <= most, "pipeline_depth", depth, limits)
        needed = self.shared_memory_bytes(depth)
        require(
            needed <= device.arch.shared_memory_bytes,
            "pipeline_depth",
            depth,
            f"with tile x partition x stage = {self.tiling.block} it needs {needed} bytes of "
            f"shared memory, and {device} has {device.arch.shared_memory_bytes}",
        )
        tiles = self.cluster_tiles((1, 1))
        self._validate_grid(tiles, 2 * ceil_div(tiles, device.sm_count) * self.steps)
