"""A reduction's problem, and the passes that it takes."""

import math
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._plan.device import MAX_EXTENT
from cubek_jax._plan.dtypes import FLOATS, INTEGERS, ITEMSIZE
from cubek_jax._plan.problem import Problem
from cubek_jax._plan.signature import extent, fold_axes

_DTYPES = ("bool", *INTEGERS, *FLOATS)


@dataclass(frozen=True)
class Remainder:
    """An array on its way to being reduced. One pass takes its longest reduced axis."""

    shape: tuple[int, ...]
    reduced: tuple[bool, ...]
    itemsize: int

    @cached_property
    def axis(self) -> int:
        return max(range(len(self.shape)), key=lambda i: (self.reduced[i], self.shape[i]))

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """As the next pass sees it: `(outer, length)`, then `inner` unless that is 1."""
        outer, inner = math.prod(self.shape[: self.axis]), math.prod(self.shape[self.axis + 1 :])
        return (outer, self.shape[self.axis], inner)[: 2 if inner == 1 else 3]

    def after_pass(self, splits: int) -> "Remainder | None":
        """What is left, with the splits as a new first axis; None once nothing is."""
        axes = [(splits, True), *zip(self.shape, self.reduced, strict=True)]
        del axes[self.axis + 1]
        shape, reduced = zip(*axes, strict=True)
        if all(size == 1 for size, is_reduced in axes if is_reduced):
            return None
        return Remainder(shape, reduced, ITEMSIZE["float32"])


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(Problem):
    """The letters that the result lacks are reduced."""

    reduction: str

    def __str__(self) -> str:
        return f"{super().__str__()} ({self.reduction} {self.signature})"

    @property
    def kept(self) -> str:
        """The result's letters, in the operand's order."""
        return "".join(c for c in self.signature.inputs[0] if c in self.signature.output)

    @property
    def count(self) -> int:
        """How many elements go into each of the result's."""
        return math.prod(size for c, size in self.sizes.items() if c not in self.signature.output)

    @property
    def accumulator_dtype(self) -> str:
        if self.out_dtype in FLOATS:
            return "float32"
        return "uint32" if self.out_dtype.startswith("u") else "int32"

    @cached_property
    def start(self) -> Remainder:
        view, kept = fold_axes((self.signature.inputs[0], self.kept), self.sizes)
        if view == kept:
            view = ("", *view)  # Nothing is reduced: a pass over an axis of size 1 converts it.
        return Remainder(
            tuple(extent(axis, self.sizes) for axis in view),
            tuple(axis not in kept for axis in view),
            ITEMSIZE[self.operands[0].dtype],
        )

    def why_no_kernel(self) -> str | None:
        for dtype in self.operands[0].dtype, self.out_dtype:
            if dtype not in _DTYPES:
                return f"there is no reduction kernel for {dtype}; use one of {', '.join(_DTYPES)}"
        if reason := super().why_no_kernel():
            return reason
        if (left := math.prod(self.start.shape) // self.start.extents[1]) > MAX_EXTENT:
            return f"a pass would write {left} elements, over the {MAX_EXTENT} that it can index"
        return None
