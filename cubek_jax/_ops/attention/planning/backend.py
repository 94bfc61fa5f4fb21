"""What an instruction supplies to run attention: its buffers, limits, costs and kernel."""

import abc
import importlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from cubek_jax._arch import Buffer, mosaic
from cubek_jax._core import MAX_EXTENT, Slice, View, require, require_one_of
from cubek_jax._ops.attention.planning.arrays import Array
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.planning.specs import DBIAS_PER_DIAGONAL


class AttentionBackend(abc.ABC):
    """One instruction's side of a `Geometry`."""

    rows: ClassVar[tuple[int, ...]]  # These are the legal heights of a block, least first.
    columns: ClassVar[tuple[int, ...]]  # These are its legal widths.
    max_accumulator_registers: ClassVar[int]
    moved_elements: ClassVar[int]  # A thread takes so many at once of a row that it addresses.
    # If true, the masked loop's code is always emitted once and run twice, which takes registers.
    always_walks_twice: ClassVar[bool] = True

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.problem, self.spec = geometry, geometry.problem, geometry.spec
        self.device, self.blueprint = geometry.device, geometry.blueprint

    def validate(self) -> None:
        """Raises `InvalidBlueprintError` at the limits of any kernel. A subclass adds its own."""
        geometry, blueprint, device = self.geometry, self.blueprint, self.device
        depth, (rows, columns) = blueprint.pipeline_depth, self.named_sides
        require_one_of(*rows, self.rows)
        require_one_of(*columns, self.columns)
        used, limit = self.accumulator_registers, self.max_accumulator_registers
        cause = f"the accumulators would take {used} registers a thread, and the limit is {limit}"
        require(used <= limit, *columns, cause)
        stages, limit = ("pipeline_depth", depth), mosaic.MAX_PIPELINE_DEPTH
        require(depth <= limit, *stages, f"the limit is {limit}")
        used, limit = geometry.shared_memory_bytes(self.buffers), device.arch.shared_memory_bytes
        blamed, *others = (stages, rows, columns) if depth > 1 else (rows, columns)
        cause = f"with {' and '.join(f'{name}={x}' for name, x in others)} it takes {used} bytes"
        cause += f" of shared memory, and the limit is {limit} on {device}"
        require(used <= limit, *blamed, cause)
        limit = MAX_EXTENT - device.sm_count * blueprint.persistent  # Each draws one tile too many.
        cause = f"it makes {geometry.work_tiles} blocks, and the limit is {limit}"
        require(geometry.work_tiles <= limit, "splits", blueprint.splits, cause)
        if self.spec is DBIAS_PER_DIAGONAL:
            cause = f"a diagonal's blocks must be no wider than {rows[0]}"
            require(columns[1] <= rows[1], *columns, cause)

    @property
    def named_sides(self) -> list[tuple[str, int]]:
        """The blueprint's fields for the rows and for the columns, with their values."""
        sides = [(name, getattr(self.blueprint, name)) for name in ("block_queries", "block_keys")]
        return sides[::-1] if self.spec.holds_keys else sides

    @abc.abstractmethod
    def seconds(self) -> float:
        """The kernel's estimated time."""

    def launch(self, name: str, operands: Mapping[str, Any], results: Mapping[str, Any]) -> Any:
        """Calls `run` in the `kernel` module beside the subclass, which needs Pallas."""
        package = type(self).__module__.rpartition(".")[0]
        return importlib.import_module(f"{package}.kernel").run(self, name, operands, results)

    # What it keeps in registers and in shared memory.

    @property
    @abc.abstractmethod
    def consumer_rows(self) -> int:
        """How many of a block's rows one warpgroup takes."""

    @property
    @abc.abstractmethod
    def accumulator_registers(self) -> int:
        """A thread's registers for the results, for S and, where it is needed, for dP."""

    @property
    @abc.abstractmethod
    def buffers(self) -> dict[str, Buffer]:
        """A block's shared memory. The kernel allocates these, and validation counts them."""

    @property
    @abc.abstractmethod
    def widened(self) -> tuple[str, ...]:
        """The fp8 operands that the kernel widens. XLA widens any others."""

    @cached_property
    def narrow_buffers(self) -> dict[str, Buffer]:
        """The stages in which each `widened` operand arrives, by its name among `buffers`."""
        geometry, found = self.geometry, {}
        for role in self.widened:
            shape, dtype = geometry.stages[role].shape, geometry.operands[role].dtype
            stage = Buffer(shape, dtype, mosaic.dividing_swizzle(shape[-1]))
            found[f"narrow {role}"] = stage.repeated(self.blueprint.pipeline_depth)
        return found

    @abc.abstractmethod
    def logit_swizzle(self, dtype: str) -> int | None:
        """The swizzle of an operand that has an element for each logit, such as a bias."""

    # How it needs arrays to lie in device memory.

    @abc.abstractmethod
    def tiled(self, view: View, dtype: str, swizzle: Any, *, is_heads: bool = False) -> Array:
        """An array that is copied to or from a tiled buffer: a matmul's factor, if `is_heads`."""

    @abc.abstractmethod
    def stored_elements(self, dtype: str) -> int:
        """A result that leaves through no operand's buffer has rows of a multiple of this."""

    @abc.abstractmethod
    def can_read(self, role: str, part: Slice) -> bool:
        """Whether the copies can take an operand out of a larger array."""

    @abc.abstractmethod
    def flat_shape(self, axes: str) -> tuple[int, ...]:
        """The shape in which the kernel gets an array that is `moved_by_threads`."""
