"""Arrays seen as rows along one axis, for the kernels that reduce or normalise them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cubek_jax._core.signature import View, extent, fold_axes


@dataclass(frozen=True)
class Rows:
    """A row runs along `view[axis]`, which is never the first. An operand may lack any axis."""

    view: View
    extents: tuple[int, ...]
    axis: int
    operands: tuple[View, ...]
    itemsize: int  # The widest among the arrays that are read or written row by row.

    @classmethod
    def along(
        cls, row: str, axes: str, inputs: Sequence[str], sizes: Mapping[str, int], itemsize: int
    ) -> Self:
        """`axes` holds the letters of all `inputs`, and those of `row` side by side."""
        ordered = ["".join(c for c in axes if c in own) for own in inputs]
        view, folded, *operands = fold_axes([axes, row, *ordered], sizes)
        # An axis of size 1 stands in for a row, or for what comes before it, where there is none.
        view = view if folded else (*view, "")
        axis = view.index(folded[0]) if folded else len(view) - 1
        view, axis = (view, axis) if axis else (("", *view), 1)
        return cls(
            view, tuple(extent(each, sizes) for each in view), axis, tuple(operands), itemsize
        )

    @property
    def length(self) -> int:
        return self.extents[self.axis]

    @property
    def is_contiguous(self) -> bool:
        return self.axis == len(self.view) - 1

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.view)) if axis != self.axis]

    def axes_of(self, operand: int) -> list[int]:
        return [self.view.index(axis) for axis in self.operands[operand]]
