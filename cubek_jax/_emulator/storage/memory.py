"""A `Memory` is a range of bytes that checks every access for alignment, bounds and races."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.settings import RESERVED_SHARED_BYTES
from cubek_jax._emulator.storage.races import Shadow, SharedShadow
from cubek_jax._emulator.storage.tensor_map import CHUNK, Window
from cubek_jax._emulator.sync.clocks import Accessor

UNWRITTEN = 0xFF  # Such bytes are a NaN in every float type.

_PIECES = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16)}


def padded(nbytes: int) -> int:
    return max(-(-nbytes // CHUNK), 1) * CHUNK


def unwritten(nbytes: int) -> np.ndarray:
    return np.full(padded(nbytes), UNWRITTEN, np.uint8)


class Span:
    """A span lists 16-byte chunks of shared memory, with their lowest and highest address."""

    def __init__(self, addresses: np.ndarray) -> None:
        self.chunks = (addresses - RESERVED_SHARED_BYTES) // CHUNK
        self.lowest, self.highest = int(addresses.min(initial=2**62)), int(addresses.max(initial=0))


@dataclass(eq=False)
class Memory:
    """`data` is padded to whole chunks. Memory that only one thread can write needs no shadow."""

    name: str
    start: int
    nbytes: int
    data: np.ndarray
    shadow: Shadow | None = None

    def __post_init__(self) -> None:
        self._whole = range(self.start, self.start + self.nbytes)

    def pieces(
        self, addresses: np.ndarray, size: int, used: int | None = None, buffer: range | None = None
    ) -> np.ndarray:
        """Checks addresses, and divides them by `size`. Only `used` bytes need be in bounds."""
        offsets, bounds = addresses - self.start, self._bounds(buffer)
        if np.count_nonzero(misaligned := addresses & (size - 1)):
            at = int(misaligned.argmax())
            raise RuleError(f"misaligned access: {size} bytes at {self._place(offsets[at])}", at)
        within = offsets if bounds.start == self.start else addresses - bounds.start
        outside = within.view(np.uint64) >= max(len(bounds) - (used or size) + 1, 0)
        if np.count_nonzero(outside):
            at = int(outside.argmax())
            raise RuleError(self._overrun(int(addresses[at]), size, bounds), at)
        return offsets >> (size.bit_length() - 1)

    def chunks(self, span: Span, buffer: range | None) -> np.ndarray:
        """Works like `pieces` for 16 bytes, but faster, since async work repeats its spans."""
        bounds = self._bounds(buffer)
        if span.lowest < bounds.start or span.highest + CHUNK > bounds.stop:
            address = span.lowest if span.lowest < bounds.start else span.highest
            raise RuleError(self._overrun(address, CHUNK, bounds))
        return span.chunks

    def gather(self, pieces: np.ndarray, size: int) -> np.ndarray:
        """Returns the bytes as [pieces, size]."""
        return self.data.view(_PIECES[size]).take(pieces).view(np.uint8).reshape(-1, size)

    def scatter(self, pieces: np.ndarray, values: np.ndarray) -> None:
        self.require_writable()
        piece = _PIECES[values.shape[1]]
        self.data.view(piece)[pieces] = values.view(piece)[:, 0]

    def store(self, pieces: np.ndarray, values: np.ndarray, who: Accessor) -> None:
        """Stores `values`, which are [pieces, size] bytes, on behalf of threads."""
        holds = functools.partial(self._holds, pieces, values)
        if self.shadow:
            self.shadow.write(pieces, values.shape[1], who, holds)
        self.scatter(pieces, values)
        if self.gather(pieces, values.shape[1]).tobytes() != values.tobytes():
            at = int(holds().argmin())
            place = self._place(pieces[at] * values.shape[1])
            raise RuleError(f"race: two of these threads store different values at {place}", at)

    def view(self, window: Window) -> np.ndarray:
        if 0 in window.shape:  # A copy that moves nothing cannot be out of bounds.
            return np.empty(window.shape, np.uint8)
        offset = window.address - self.start
        if not 0 <= offset <= self.nbytes - window.span:
            place = self._place(offset)
            raise RuleError(f"out-of-bounds access: a copy spans {window.span} bytes from {place}")
        return np.ndarray(window.shape, np.uint8, self.data, offset, window.strides)

    def require_writable(self) -> None:
        if not self.data.flags.writeable:
            raise RuleError(f"out-of-bounds access: {self.name} may only be read")

    def _bounds(self, buffer: range | None) -> range:
        """Only shared memory holds several buffers."""
        return buffer if buffer and isinstance(self.shadow, SharedShadow) else self._whole

    def _overrun(self, address: int, size: int, bounds: range) -> str:
        access = f"out-of-bounds access: {size} bytes at {self._place(address - self.start)}"
        if bounds is self._whole:
            return access
        first = bounds.start - self.start
        return f"{access}, outside the buffer at bytes {first} to {first + len(bounds) - 1}"

    def _holds(self, pieces: np.ndarray, values: np.ndarray) -> Any:
        return (self.gather(pieces, values.shape[1]) == values).all(1)

    def _place(self, offset: Any) -> str:
        return f"byte {offset} of {self.name}, which has {self.nbytes}"
