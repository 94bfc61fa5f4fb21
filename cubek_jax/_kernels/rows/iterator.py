"""These iterators walk a block along its rows, tile by tile, loading straight into registers."""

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
    """Describes one tile of the rows. `repeated` marks the elements that another tile counts."""

    registers: Registers
    axis: int
    starts: Starts
    repeated: jax.Array | None
    origin: Index | None = None  # In arrays that are passed flattened, the row starts here.
    period_origin: Index = 0  # An array that all rows share starts over here.

    def load(self, gmem: Ref, axes: Sequence[int], dtype: Any = None) -> jax.Array:
        return self.registers.load(gmem, *self._addressed(axes), dtype)

    def store(self, gmem: Ref, value: jax.Array) -> None:
        """Stores `value`. Overlapping tiles may round differently, so a barrier orders them."""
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
    """This walks the rows at `starts` along `axis`. The last tile is moved back to fit."""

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
        """Returns the short tiles before the first full one and after the last, if any."""
        return []

    def split_range(self, splits: int, split: Index) -> tuple[Index, Index, list[Any]]:
        """Returns a split's first tile, its number of tiles, and whether it owns each of `ends`.

        The last two tiles may overlap, so one split takes both, and no element has two writers.
        """
        if splits == 1:
            return 0, self.tiles, [True, True]
        first, count = indexing.split_range(self.tiles - 1, splits, split)
        is_last = split == max(1, min(splits, self.tiles - 1)) - 1
        return first, count + is_last.astype(jnp.int32), [split == 0, is_last]


@dataclass(frozen=True)
class FlatRowIterator(RowIterator):
    """This walks one misaligned row of a flattened array: an aligned middle and two short ends.

    `registers` is one row tall, and no longer than the middle. Alignment repeats every `vector`
    rows, so an array that all rows share is passed repeated that many times.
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
    """Reduces each row. Tiles of one shape are combined first, so threads exchange less often."""
    groups = itertools.groupby(zip(tiles, values, strict=True), lambda pair: pair[0].registers)
    totals = (
        registers.reduce(along, functools.reduce(combine, (x for _, x in group)), tiles[0].axis)
        for registers, group in groups
    )
    return functools.reduce(combine, totals)
