"""Describes shared memory once: a selector counts these buffers, and a kernel allocates them."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

from cubek_jax._arch import mosaic
from cubek_jax._core import ITEMSIZE, round_up

_EXCHANGE_BYTES = 2048  # Mosaic sets this aside in a kernel that reduces across warps.
_ALIGNMENT = 1024
_BARRIER_BYTES = 1024  # This is room for every barrier of the deepest pipeline.


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    swizzle: int | None = None  # Rows are permuted in chunks, within so many bytes.
    is_tiled: bool = True  # A swizzled buffer is then cut into tiles of 8 rows by one swizzle.
    has_ragged_rows: bool = False  # TMA must then fill it as if it had no tiles.
    interleaves: bool = False  # See `sm80.stages.Addressing`.

    @classmethod
    def one_swizzle_wide(cls, shape: tuple[int, ...], dtype: str) -> Self:
        """Makes an untiled buffer, which is swizzled if a row has the width of a swizzle."""
        width = shape[-1] * ITEMSIZE[dtype]
        return cls(shape, dtype, width if width in mosaic.SWIZZLE_BYTES else None, is_tiled=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]

    def repeated(self, *counts: int) -> Self:
        return self._replace(shape=(*counts, *self.shape))

    @property
    def flat(self) -> Self:
        """Returns the same buffer, with its first two axes merged."""
        return self._replace(shape=(self.shape[0] * self.shape[1], *self.shape[2:]))


def shared_memory_bytes(buffers: Iterable[Buffer], *, reduces: bool) -> int:
    """Counts what a block with these buffers needs. It is never less than Mosaic allocates."""
    total = sum(round_up(buffer.nbytes, _ALIGNMENT) for buffer in buffers)
    return total + _BARRIER_BYTES + _EXCHANGE_BYTES * reduces
