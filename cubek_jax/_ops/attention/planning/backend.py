"""What an instruction supplies to run attention: its buffers, limits, costs and kernel."""

import abc
import importlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from cubek_jax._arch import Buffer, mosaic
from cubek_jax._core import Slice, View
from cubek_jax._ops.attention.planning.arrays import Array
from cubek_jax._ops.attention.planning.geometry import Geometry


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

    @abc.abstractmethod
    def validate(self) -> None:
        """Raises `InvalidBlueprintError` unless the kernel can be built."""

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
