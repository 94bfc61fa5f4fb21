"""Finds, with XLA, which blocks the masks leave empty, partial or full, and lists them by tile.

No array here has an entry for each logit. The costly part is the same for every kernel of a step
and for every layer with the same mask, so XLA computes it once.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._core import MAX_EXTENT, ceil_div
from cubek_jax._expr import masks
from cubek_jax._kernels.common.views import pad_to
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.problem import BAND

EMPTY, PARTIAL, FULL = range(3)

_ID_WORDS = 4  # A block's set of segment ids is kept modulo 32 times this.
_NUMBER_BITS = 24
_FUSED_LOGITS = 2**26  # XLA gets this many at a time, as it may store a mask to reduce it.


class Entry(NamedTuple):
    """Describes a block in the table of a kernel that adds to dQ. One word holds all three."""

    number: Any
    turn: Any  # So many earlier tiles visit the block.
    is_partial: Any

    def packed(self, geometry: Geometry) -> jax.Array:
        return (self.number << _turn_bits(geometry) | self.turn) << 1 | self.is_partial

    @classmethod
    def unpacked(cls, geometry: Geometry, word: jax.Array) -> Self:
        bits = _turn_bits(geometry)
        return cls(word >> (bits + 1), (word >> 1) & (2**bits - 1), word & 1)


def _turn_bits(geometry: Geometry) -> int:
    return (geometry.tiles("s") - 1).bit_length()


def table(geometry: Geometry, arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Lists each tile's count of visible blocks, of full ones, and their numbers, full first.

    A kernel that adds to dQ gets an `Entry` for each block, in order. One whose thread blocks each
    own a block gets every block's kind instead. `arrays` are as the kernel gets them.
    """
    kinds = _kinds(geometry, arrays)
    shape = *geometry.operands["blocks"].shape[:-1], geometry.tiles(geometry.columns)
    if geometry.spec.streams_rows:
        return jnp.broadcast_to(kinds, shape)
    numbers = lax.broadcasted_iota(jnp.int32, kinds.shape, kinds.ndim - 1)
    if geometry.spec.adds_dq:
        turns = jnp.cumsum(kinds > EMPTY, -2, jnp.int32) - 1
        entries = Entry(numbers, turns, kinds == PARTIAL).packed(geometry)
        listed = lax.sort(jnp.where(kinds > EMPTY, entries, MAX_EXTENT), is_stable=False)
    else:
        keys = (FULL - kinds) << _NUMBER_BITS | numbers
        listed = lax.sort(keys, is_stable=False) & (2**_NUMBER_BITS - 1)
    counts = [(kinds >= x).sum(-1, jnp.int32, keepdims=True) for x in (PARTIAL, FULL)]
    return jnp.broadcast_to(
        jnp.concatenate([*counts, listed], -1), geometry.operands["blocks"].shape
    )


def visited(geometry: Geometry, arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Marks the blocks of columns that any tile visits, as `[*mask_stack, blocks]`."""
    return (_kinds(geometry, arrays) > EMPTY).any(-2)


def _kinds(geometry: Geometry, arrays: Mapping[str, jax.Array]) -> jax.Array:
    return functools.reduce(jnp.minimum, _Masks(geometry, arrays).kinds()).astype(jnp.int32)


class _Masks:
    """Classifies blocks. Arrays are `[*stack, queries, keys]`, by the element, cell or block."""

    def __init__(self, geometry: Geometry, arrays: Mapping[str, jax.Array]) -> None:
        self.geometry, self.problem, self.arrays = geometry, geometry.problem, arrays
        self.cell = geometry.granule
        self.stack, self.sides = geometry.mask_stack, (geometry.queries, "s")

    def kinds(self) -> Iterator[jax.Array]:
        """Yields what each mask alone makes of every block, as `[*stack, tiles, blocks]`."""
        yield self._of_band()
        for kinds in self._of_others() if self.geometry.has_table else ():
            yield kinds.mT if self.geometry.spec.holds_keys else kinds

    def _of_band(self) -> jax.Array:
        geometry, rank = self.geometry, len(self.stack) + 2
        shape = (
            *[1] * len(self.stack),
            geometry.tiles(geometry.rows),
            geometry.tiles(geometry.columns),
        )
        tile, number = (lax.broadcasted_iota(jnp.int32, shape, rank - x) for x in (2, 1))
        scalars = {role: self._aligned(role) for role in BAND if role in self.arrays}
        _, blocks = geometry.seen_by(definitions.band_of(self.problem, scalars), tile)
        is_seen = (number >= blocks.start) & (number < blocks.stop)
        return _kind(is_seen, is_seen & (number >= blocks.full_start) & (number < blocks.full_stop))

    def _of_others(self) -> Iterator[jax.Array]:
        if self.problem.mask:
            yield self._by_block(self._cells_of_program())
        if "keep" in self.arrays:
            keep = self._aligned("keep") != 0
            cells = _in_groups(keep, [self.cell if n > 1 else 1 for n in keep.shape[-2:]])
            yield self._by_block(_kind(cells.any((-3, -1)), cells.all((-3, -1))))
        if "key_segments" in self.arrays:
            yield from self._of_segments()

    def _cells_of_program(self) -> jax.Array:
        geometry, program = self.geometry, self.problem.mask
        assert program
        height, width = (ceil_div(geometry.extent(side), self.cell) for side in self.sides)
        offset = self._aligned("offset")[..., None] if "offset" in self.arrays else 0
        shape = *[1] * len(self.stack), width, self.cell, self.cell
        *_, across, row, column = jnp.indices(shape, jnp.int32, sparse=True)

        def strip(down: jax.Array) -> jax.Array:
            rows = down * self.cell + row
            rows = rows if geometry.queries == "t" else rows % self.problem.sizes["t"]
            seen = ~masks.evaluate_outside(program, rows + offset, across * self.cell + column)
            count = seen.sum((-2, -1), jnp.int32)  # For two reductions XLA would store `seen`.
            return _kind(count > 0, count == self.cell**2)

        together = max(_FUSED_LOGITS // (jnp.size(offset) * math.prod(shape)), 1)
        strips = (
            jax.vmap(strip)
            if together >= height
            else functools.partial(lax.map, strip, batch_size=together)
        )
        return jnp.moveaxis(strips(lax.iota(jnp.int32, height)), 0, -2)

    def _by_block(self, cells: jax.Array) -> jax.Array:
        """Reduces the cells' kinds to the blocks'. A block that overhangs is at most partial."""
        sides = zip(self.sides, cells.shape[-2:], strict=True)
        sizes = [self.geometry.block(side) // self.cell if n > 1 else 1 for side, n in sides]
        blocks = _in_groups(cells, sizes)
        return _kind(blocks.max((-3, -1)) > EMPTY, blocks.min((-3, -1)) == FULL)

    def _of_segments(self) -> Iterator[jax.Array]:
        """Classifies blocks by segment id. One is empty if the ids' ranges or sets are disjoint."""
        queries, keys = (self._aligned(f"{x}_segments") for x in ("query", "key"))
        queries = queries.reshape(*queries.shape[:-2], -1, 1, self.geometry.block("t"))
        keys = keys.reshape(*keys.shape[:-2], 1, -1, self.geometry.block("s"))
        # Ids mostly rise along a row, but for padding of 0 or -1. So those are ranked both ways.
        ids = queries, keys
        for a, b in ids, *([(x - least).astype(jnp.uint32) for x in ids] for least in (0, 1)):
            low, high = jnp.maximum(a.min(-1), b.min(-1)), jnp.minimum(a.max(-1), b.max(-1))
            yield _kind(low <= high, (a.min(-1) == b.max(-1)) & (a.max(-1) == b.min(-1)))
        yield jnp.where((_as_set(queries) & _as_set(keys)).any(-1), jnp.int8(FULL), EMPTY)

    def _aligned(self, role: str) -> jax.Array:
        x, view = self.arrays[role], self.geometry.operands[role].view
        every = *self.stack, *self.sides
        x = x.transpose([view.index(axis) for axis in every if axis in view])
        return lax.expand_dims(x, [at for at, axis in enumerate(every) if axis not in view])


def _kind(is_seen: jax.Array, is_full: jax.Array) -> jax.Array:
    return is_seen.astype(jnp.int8) + is_full.astype(jnp.int8)


def _in_groups(x: jax.Array, sizes: list[int]) -> jax.Array:
    """Pads with zeros, and reshapes to `[..., groups, sizes[0], groups, sizes[1]]`."""
    (*outer, rows, columns), (height, width) = x.shape, sizes
    down, across = ceil_div(rows, height), ceil_div(columns, width)
    return pad_to(x, (*outer, down * height, across * width)).reshape(
        *outer, down, height, across, width
    )


def _as_set(ids: jax.Array) -> jax.Array:
    """Turns the ids along the last axis into a set, held in `_ID_WORDS` words of bits."""
    place = ids[..., None, :] & (32 * _ID_WORDS - 1)
    word = lax.broadcasted_iota(jnp.int32, (*place.shape[:-2], _ID_WORDS, 1), place.ndim - 2)
    return lax.reduce_or(jnp.where(place >> 5 == word, 1 << (place & 31), 0), [place.ndim - 1])
