"""Describes how the 128 threads of a warpgroup share one tile of an array."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cubek_jax._arch.device import VECTOR_BYTES, WARP_THREADS, WARPGROUP_WARPS
from cubek_jax._core import MAX_EXTENT, ceil_div, require, round_up

DEFAULT_LOADS = 4
MAX_LOADS = 8
_THREAD_BYTES = DEFAULT_LOADS * VECTOR_BYTES
_THREAD_ELEMENTS = 32

# A ragged axis is finished by a tile moved back to fit, which repeats work. A smaller tile is
# taken when the repeated part would pass this share.
_MAX_OVERLAP = 0.15

# Offsets within a tile are int32, whatever the size of the array.
MAX_TILE_SPAN = 2**31 - 1


@dataclass(frozen=True)
class ThreadTile:
    """Describes a tile of an array of shape `extents`. The tile is never larger than the array.

    Along each axis the tile is `repeats` times `warps` times `lanes` threads' worth. Along the
    last axis a thread holds `vector` neighbours. Threads that are left over hold copies.

    A thread may also hold `runs` of neighbours along every axis, the last a multiple of `vector`.
    Beyond the vector, the compiler merges only the loads that it can prove to be aligned.
    """

    extents: tuple[int, ...]
    repeats: tuple[int, ...]
    warps: tuple[int, ...]
    lanes: tuple[int, ...]
    vector: int = 1
    runs: tuple[int, ...] = ()

    @property
    def vectors(self) -> tuple[int, ...]:
        return self.runs or (1,) * (len(self.extents) - 1) + (self.vector,)

    @property
    def shape(self) -> tuple[int, ...]:
        levels = zip(self.repeats, self.warps, self.lanes, self.vectors, strict=True)
        return tuple(map(math.prod, levels))

    @property
    def whole_tiles(self) -> tuple[int, ...]:
        return tuple(n // size for n, size in zip(self.extents, self.shape, strict=True))

    @property
    def covering_tiles(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.extents, self.shape))

    @property
    def thread_elements(self) -> int:
        return math.prod(self.repeats) * math.prod(self.vectors)

    @property
    def holds_whole_rows(self) -> bool:
        """Says whether a thread has several neighbouring rows to itself, to read as one run."""
        has_rows = len(self.extents) > 1 and self.vectors[-2] > 1
        return has_rows and self.repeats[-1] * self.vectors[-1] == self.extents[-1]

    @property
    def contiguous_elements(self) -> int:
        """Counts the longest run of neighbouring elements that one warp touches at a time."""
        run = self.extents[-1] if self.holds_whole_rows else self.lanes[-1] * self.vectors[-1]
        for axis in reversed(range(len(self.extents) - 1)):
            if run != math.prod(self.extents[axis + 1 :]):
                break
            run *= self.lanes[axis] * self.vectors[axis]
        return run

    def load_elements(self, itemsize: int) -> int:
        """Counts the elements that one load moves, once the compiler has merged what it can."""
        if not self.holds_whole_rows:
            return self.vector
        rows = math.gcd(self.vectors[-2], self.extents[-2])
        return widest_vector(rows * self.extents[-1], [itemsize])


def widest_vector(row_length: int, itemsizes: Iterable[int]) -> int:
    """Returns the most elements that a thread can move at once, with every row still aligned."""
    return math.gcd(row_length, VECTOR_BYTES // max(itemsizes))


def default_loads(vector: int, itemsize: int) -> int:
    """Picks enough loads in flight to cover the latency, if registers can hold them widened."""
    return min(MAX_LOADS, _THREAD_BYTES // (vector * itemsize), _THREAD_ELEMENTS // vector)


def require_launchable(loads: int, blocks: int) -> None:
    require(loads <= MAX_LOADS, "loads", loads, f"the limit is {MAX_LOADS}")
    require(blocks <= MAX_EXTENT, "loads", loads, f"it makes {blocks} blocks, over {MAX_EXTENT}")


class ThreadTileBuilder:
    """Hands lanes, warps and loads to axes. Each axis takes what fits and leaves the rest."""

    def __init__(self, extents: Sequence[int], vector: int, loads: int) -> None:
        ones = (1,) * len(extents)
        self._tile = ThreadTile(tuple(extents), ones, ones, ones, vector, runs=(*ones[1:], vector))
        self._left = {"lanes": WARP_THREADS, "warps": WARPGROUP_WARPS, "repeats": loads}

    def run(self, axis: int, size: int) -> Self:
        """Gives each thread `size` neighbours along `axis`."""
        self._tile = self._grown("runs", axis, size)
        return self

    def lanes(self, *axes: int, at_most: int = WARP_THREADS) -> Self:
        return self._give("lanes", axes, [n for n in (32, 16, 8, 4, 2) if n <= at_most])

    def warps(self, *axes: int) -> Self:
        return self._give("warps", axes, (4, 2))

    def repeats(self, *axes: int) -> Self:
        return self._give("repeats", axes, range(self._left["repeats"], 1, -1))

    def build(self) -> ThreadTile:
        return self._tile

    def _give(self, level: str, axes: Sequence[int], factors: Sequence[int]) -> Self:
        for axis in axes:
            factor = next((n for n in factors if n <= self._left[level] and self._fits(axis, n)), 1)
            self._tile = self._grown(level, axis, factor)
            self._left[level] //= factor
        return self

    def _grown(self, level: str, axis: int, factor: int) -> ThreadTile:
        sizes = list(getattr(self._tile, level))
        sizes[axis] *= factor
        change: dict[str, Any] = {level: tuple(sizes)}
        return replace(self._tile, **change)

    def _fits(self, axis: int, factor: int) -> bool:
        shape, extents = list(self._tile.shape), self._tile.extents
        shape[axis] *= factor
        return fits(shape[axis], extents[axis]) and tile_span(shape, extents) <= MAX_TILE_SPAN


def fits(size: int, extent: int) -> bool:
    """Says whether tiles of `size` cover `extent` without repeating much of it."""
    return size <= extent and round_up(extent, size) <= extent * (1 + _MAX_OVERLAP)


def tile_span(shape: Sequence[int], extents: Sequence[int]) -> int:
    """Returns the distance in elements from a tile's first element to its last."""
    return sum((size - 1) * math.prod(extents[axis + 1 :]) for axis, size in enumerate(shape))
