"""A block's iterator along its rows, tile by tile, with direct loads and stores."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._arch import ThreadTile
from cubek_jax._core import ceil_div
from cubek_jax._kernels.common import indexing, shared_memory
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import Registers, Starts


@dataclass(frozen=True)
class RowTile:
    """A tile of the rows. Where it is `repeated`, another tile counts the same elements."""

    registers: Registers
    axis: int
    starts: Starts
    repeated: jax.Array | None
    origin: Index | None = None  # Where the row starts in arrays that are passed flat.
    period_origin: Index = 0  # Where an array that all rows share starts over.

    def load(self, gmem: Ref, axes: Sequence[int], dtype: Any = None) -> jax.Array:
        return self.registers.load(gmem, *self._addressed(axes), dtype)

    def store(self, gmem: Ref, value: jax.Array) -> None:
        """Overlapping tiles may round an element differently, so a barrier settles which stays."""
        tile = self.registers.tile
        axes = range(len(tile.extents))
        is_ragged = (tile.whole_tiles[a] < tile.covering_tiles[a] for a in axes if a != self.axis)
        if self.repeated is not None or any(is_ragged):
            shared_memory.warpgroup_barrier()
        self.registers.store(gmem, *self._addressed(axes), value)

    def indices(self, axis: int) -> jax.Array:
        origin = self.origin if axis == self.axis and self.origin is not None else 0
        return self.registers.offsets(axis) + (self.starts[axis] - origin)

    def _addressed(self, axes: Sequence[int]) -> tuple[Starts, Sequence[int]]:
        if self.origin is None or self.axis not in axes:
            return self.starts, axes
        start = self.starts[self.axis]
        return {self.axis: start if len(axes) > 1 else start - self.period_origin}, [self.axis]


@dataclass(frozen=True)
class RowIterator:
    """The rows at `starts`, in tiles along `axis`. The last tile is moved back to fit."""

    registers: Registers
    axis: int
    starts: Starts

    @property
    def tiles(self) -> int:
        return self.registers.tile.covering_tiles[self.axis]

    def tile(self, number: Index) -> RowTile:
        registers, axis = self.registers, self.axis
        is_whole = isinstance(number, int) and number < registers.tile.whole_tiles[axis]
        starts = self.starts | {axis: registers.start(axis, number)}
        return RowTile(
            registers, axis, starts, None if is_whole else registers.repeated(axis, number)
        )

    def ends(self) -> list[RowTile]:
        """What comes before the first tile and after the last, if anything does."""
        return []

    def split_range(self, splits: int, split: Index) -> tuple[Index, Index, list[Any]]:
        """A split's first tile, its count of them, and whether it has each of the two ends.

        The last two tiles may overlap, so one split takes both, and no element has two writers.
        """
        if splits == 1:
            return 0, self.tiles, [True, True]
        first, count = indexing.split_range(self.tiles - 1, splits, split)
        is_last = split == max(1, min(splits, self.tiles - 1)) - 1
        return first, count + is_last.astype(jnp.int32), [split == 0, is_last]


@dataclass(frozen=True)
class FlatRowIterator(RowIterator):
    """One row of flattened arrays, starting anywhere: an aligned middle and two short ends.

    `registers` is one row tall, and no longer than the middle. Rows' alignments recur with a period
    of one vector, so an array that all rows share is passed repeated that many times.
    """

    length: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.length - self.length % self._vector, self.registers.shape[0])

    def tile(self, number: Index) -> RowTile:
        (size,), (low, high) = self.registers.shape, self._middle
        wanted = low + number * size
        start = jnp.minimum(wanted, high - size)
        is_whole = isinstance(number, int) and number < self.tiles - 1
        repeated = None if is_whole else self.registers.offsets(1) < wanted - start
        return self._tile(self.registers, start, repeated)

    def ends(self) -> list[RowTile]:
        size, (low, high) = self._vector, self._middle
        thin = Registers(ThreadTile((1, size), repeats=(1, 1), warps=(1, 1), lanes=(1, size)))
        head, tail = self._origin, self._origin + (self.length - size)
        return [
            self._tile(thin, head, thin.offsets(1) >= low - head),
            self._tile(thin, tail, thin.offsets(1) < high - tail),
        ]

    def _tile(self, registers: Registers, start: Index, repeated: jax.Array | None) -> RowTile:
        period_origin = (self.starts[0] & -self._vector) * self.length
        return RowTile(
            registers, 1, self.starts | {1: start}, repeated, self._origin, period_origin
        )

    @property
    def _vector(self) -> int:
        return self.registers.tile.vector

    @property
    def _origin(self) -> Index:
        return self.starts[0] * self.length

    @property
    def _middle(self) -> tuple[Index, Index]:
        start = jnp.int32(self._origin)
        return (start + (self._vector - 1)) & -self._vector, (start + self.length) & -self._vector


def reduce_tiles(
    tiles: Sequence[RowTile],
    values: Sequence[jax.Array],
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    along: Callable[..., jax.Array],
) -> jax.Array:
    """One value for each row. Tiles of one shape are combined before threads exchange."""
    groups = itertools.groupby(zip(tiles, values, strict=True), lambda pair: pair[0].registers)
    totals = (
        registers.reduce(along, functools.reduce(combine, (x for _, x in group)), tiles[0].axis)
        for registers, group in groups
    )
    return functools.reduce(combine, totals)
