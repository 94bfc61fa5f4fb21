"""A signature ties the axes of a primitive's operands to those of its results, as in einsum."""

import itertools
import math
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cubek_jax._core.arithmetic import MAX_EXTENT

# A view is an array as a kernel sees it. Each entry is an axis, with the letters merged into it.
type View = tuple[str, ...]


def letters(count: int, *, avoid: str = "") -> str:
    """Returns `count` axis names that are not in `avoid`."""
    supply: Iterator[str] = itertools.chain(string.ascii_letters, map(chr, itertools.count(0x100)))
    return "".join(itertools.islice((c for c in supply if c not in avoid), count))


@dataclass(frozen=True)
class Signature:
    """Names each axis with a letter. An operand that lacks a letter is broadcast along it."""

    inputs: tuple[str, ...]
    output: str
    further_outputs: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"{','.join(self.inputs)}->{','.join(self.outputs)}"

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output, *self.further_outputs)

    @property
    def arrays(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs)

    def batched(self, positions: Sequence[int | None]) -> "Signature":
        """Adds vmap's axis, at `positions` in the operands and first in the results."""
        new = letters(1, avoid="".join(self.arrays))
        inputs = tuple(
            axes if at is None else axes[:at] + new + axes[at:]
            for axes, at in zip(self.inputs, positions, strict=True)
        )
        return Signature(inputs, new + self.output, tuple(new + x for x in self.further_outputs))


def extent(axes: str, sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[c] for c in axes)


def fold_axes(
    arrays: Sequence[str], sizes: Mapping[str, int], *, apart: str = ""
) -> tuple[View, ...]:
    """Returns, for each array, the view with the fewest axes that a reshape can give.

    Axes of size 1 are dropped. Two axes merge when they are neighbours in every array that has
    either, unless the second is in `apart` or their product would not fit an int32 index.
    """
    views = [[c for c in axes if sizes[c] != 1] for axes in arrays]

    def foldable(first: str, second: str) -> bool:
        having = [view for view in views if first in view or second in view]
        return (
            second[0] not in apart
            and extent(first + second, sizes) <= MAX_EXTENT
            and all((first, second) in itertools.pairwise(view) for view in having)
        )

    while pair := next((p for v in views for p in itertools.pairwise(v) if foldable(*p)), None):
        first, second = pair
        views = [[first + second if a == first else a for a in v if a != second] for v in views]
    return tuple(map(tuple, views))
