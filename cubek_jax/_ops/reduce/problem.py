"""This module describes a call of a reduction, and what is left to reduce after each pass."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._core import (
    FLOATS,
    INTEGERS,
    ITEMSIZE,
    MAX_EXTENT,
    Problem,
    extent,
    fold_axes,
    letters,
    why_unsupported,
)
from cubek_jax._kernels.rows.geometry import Rows

POSITIONS = "argmax", "argmin"
_DTYPES = ("bool", *INTEGERS, *FLOATS)


@dataclass(frozen=True)
class Remainder:
    """Describes arrays still to be reduced to the `kept` axes. A pass takes the longest other."""

    axes: str
    inputs: tuple[str, ...]
    kept: str
    sizes: Mapping[str, int]
    itemsize: int

    @cached_property
    def rows(self) -> Rows:
        ordered = ("".join(c for c in self.axes if c in own) for own in self.inputs)
        view, kept, *_ = fold_axes([self.axes, self.kept, *ordered], self.sizes)
        reduced = (axis for axis in view if axis not in kept)
        row = max(reduced, key=lambda axis: extent(axis, self.sizes), default="")
        return Rows.along(row, self.axes, self.inputs, self.sizes, self.itemsize)

    def after_pass(self, splits: int, arrays: int) -> "Remainder | None":
        """Returns what is left, with the splits as a new first axis, or None if nothing is."""
        row, name = self.rows.view[self.rows.axis], letters(1, avoid="".join(self.sizes))
        axes = name + "".join(c for c in self.axes if c not in row)
        sizes = {**self.sizes, name: splits}
        if all(sizes[c] == 1 for c in axes if c not in self.kept):
            return None
        return Remainder(axes, (axes,) * arrays, self.kept, sizes, ITEMSIZE["float32"])


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(Problem):
    """Describes a reduction of x, under any boolean mask, over the axes that the result lacks."""

    reduction: str

    def __str__(self) -> str:
        return f"{super().__str__()} ({self.reduction} {self.signature})"

    @property
    def axes(self) -> str:
        """Returns x's letters, preceded by any that only the mask has."""
        own = self.signature.inputs[0]
        return "".join(c for c in self.sizes if c not in own) + own

    @property
    def kept(self) -> str:
        """Returns the result's letters, in the order of `axes`."""
        return "".join(c for c in self.axes if c in self.signature.output)

    @property
    def count(self) -> int:
        """Counts the elements that go into each element of the result."""
        return math.prod(size for c, size in self.sizes.items() if c not in self.signature.output)

    @property
    def value_dtype(self) -> str:
        """Returns the dtype of the accumulated value, before it is widened."""
        return self.operands[0].dtype if self.reduction in POSITIONS else self.out_dtype

    @property
    def partial_dtypes(self) -> tuple[str, ...]:
        """Returns the dtypes that one pass hands to the next. The first is the accumulator's."""
        dtype = self.value_dtype
        wide = "float32" if dtype in FLOATS else "uint32" if dtype.startswith("u") else "int32"
        return (wide, "int32") if self.reduction in POSITIONS else (wide,)

    @cached_property
    def start(self) -> Remainder:
        itemsize = ITEMSIZE[self.operands[0].dtype]
        return Remainder(self.axes, self.signature.inputs, self.kept, self.sizes, itemsize)

    @property
    def variant(self) -> str:
        return self.reduction

    def why_no_kernel(self) -> str | None:
        dtypes = self.operands[0].dtype, self.out_dtype
        reason = why_unsupported("reduction", dtypes, supported=_DTYPES) or super().why_no_kernel()
        if reason:
            return reason
        if (left := math.prod(self.sizes.values()) // self.start.rows.length) > MAX_EXTENT:
            return f"a pass would write {left} elements, over the {MAX_EXTENT} that it can index"
        return None
