"""Chooses how a kernel sees a matmul's arrays: as stacks of matrices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import H100, cost
from cubek_jax._core import Signature, TileSize, View, extent, fold_axes, letters, round_up

_TYPICAL_BLOCK = TileSize(128, 128, 64)
_FLOPS_PER_SECOND = 750e12  # It is never refitted, since stored blueprints rely on their layouts.


@dataclass(frozen=True)
class Matrices:
    """Views an array as a stack of matrices. The last axis is one of their sides, as TMA needs."""

    view: View
    shape: tuple[int, ...]
    rows: str
    columns: str
    reordered: bool  # XLA has to transpose the array to or from this view.

    @property
    def transposed(self) -> bool:
        return self.view[-1] == self.rows

    @property
    def strided_axis(self) -> int:
        return self.view.index(self.columns if self.transposed else self.rows)

    def shape_of(self, view: View) -> tuple[int, ...]:
        return tuple(self.shape[self.view.index(axis)] for axis in view)

    def contiguous_along(self, side: str) -> "Matrices":
        if self.view[-1] == side:
            return self
        sizes = dict(zip(self.view, self.shape, strict=True))
        view = (*(axis for axis in self.view if axis != side), side)
        before, after = ([axis for axis in each if sizes[axis] > 1] for each in (self.view, view))
        shape = tuple(sizes[axis] for axis in view)
        return Matrices(view, shape, self.rows, self.columns, self.reordered or before != after)


@dataclass(frozen=True)
class MatmulLayout:
    """Describes `out = lhs @ rhs`, over the `batch` axes and summed over the `summed` ones.

    An array that lacks one of those axes is shared along it, which costs no copy. The result is
    never transposed: where it would be, the operands are `swapped`.
    """

    lhs: Matrices
    rhs: Matrices
    out: Matrices
    size: TileSize
    batch: tuple[tuple[str, int], ...]
    summed: tuple[tuple[str, int], ...]
    swapped: bool

    @property
    def arrays(self) -> tuple[Matrices, Matrices, Matrices]:
        return self.lhs, self.rhs, self.out

    @cached_property
    def along_k(self) -> tuple[Matrices, Matrices]:
        """Returns lhs and rhs with the contracted axis last, which may need a transpose."""
        k = self.lhs.columns
        return self.lhs.contiguous_along(k), self.rhs.contiguous_along(k)

    @cached_property
    def batch_count(self) -> int:
        return math.prod(size for _, size in self.batch)


def choose(signature: Signature, sizes: Mapping[str, int], others: Sequence[str]) -> MatmulLayout:
    """Keeps the arrays' own axis order, unless merging their short axes is worth a transpose.

    `others` are the axes of the epilogue's operands. One that an operand has is never folded into
    one that it lacks.
    """
    a, b, out = signature.arrays
    batch = "".join(c for c in out if c in a and c in b)
    m = "".join(c for c in out if c not in b)
    n = "".join(c for c in out if c not in a)
    k = "".join(c for c in a if c not in out)
    candidates = (a, b, out), (batch + m + k, batch + k + n, batch + m + n)
    layouts = (_layout_for(signature, sizes, orders, others) for orders in candidates)
    return min(layouts, key=_rough_seconds)


def _rough_seconds(layout: MatmulLayout) -> float:
    """Estimates for 16 bits on an H100, since a blueprint must mean one layout on every device."""
    volume = math.prod(map(round_up, layout.size, _TYPICAL_BLOCK))
    flops = 2 * volume * layout.batch_count * math.prod(size for _, size in layout.summed)
    copied = [math.prod(array.shape) for array in layout.arrays if array.reordered]
    copies = sum(cost.copy_seconds(H100, 2 * elements) for elements in copied)
    return flops / _FLOPS_PER_SECOND + copies


def _layout_for(
    signature: Signature, sizes: Mapping[str, int], orders: Sequence[str], others: Sequence[str]
) -> MatmulLayout:
    ordered = ("".join(c for c in orders[2] if c in axes) for axes in others)
    lhs, rhs, out, *_ = fold_axes([*orders, *ordered], sizes)
    lhs_axes, rhs_axes, out_axes = signature.arrays
    if swapped := bool(out) and out[-1] not in rhs:
        lhs, rhs, lhs_axes, rhs_axes = rhs, lhs, rhs_axes, lhs_axes

    # A side that the problem lacks, as a vector does, is a new axis of size 1.
    units = letters(3, avoid="".join(sizes))
    sizes = {**sizes, **dict.fromkeys(units, 1)}

    def side(first: View, second: View, other: View, unit: str) -> str:
        axes = [axis for axis in first if axis in second and axis not in other]
        contiguous = [axis for axis in axes if axis in (first[-1], second[-1])]
        return max(contiguous or axes or [unit], key=lambda axis: extent(axis, sizes))

    def matrices(view: View, axes: str, rows: str, columns: str) -> Matrices:
        if not view or view[-1] not in (rows, columns):
            view = (*(axis for axis in view if axis not in (rows, columns)), rows, columns)
        view = (*view[:-1], *(axis for axis in (rows, columns) if axis not in view), view[-1])
        order = [[c for c in have if sizes[c] != 1] for have in (axes, "".join(view))]
        shape = tuple(extent(axis, sizes) for axis in view)
        return Matrices(view, shape, rows, columns, reordered=order[0] != order[1])

    m = side(lhs, out, rhs, units[0])
    k = side(lhs, rhs, out, units[2])
    n = out[-1] if out and out[-1] not in lhs else side(rhs, out, lhs, units[1])
    return MatmulLayout(
        lhs=matrices(lhs, lhs_axes, m, k),
        rhs=matrices(rhs, rhs_axes, k, n),
        out=matrices(out, out_axes, m, n),
        size=TileSize(*(extent(axis, sizes) for axis in (m, n, k))),
        batch=tuple((axis, extent(axis, sizes)) for axis in out if axis not in (m, n)),
        summed=tuple((axis, extent(axis, sizes)) for axis in lhs if axis not in (*out, m, k)),
        swapped=swapped,
    )
