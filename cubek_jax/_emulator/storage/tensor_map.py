"""This module models TMA descriptors: which are legal, and which bytes a box and swizzle name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from cubek_jax._emulator.faults import require

CHUNK = 16  # A swizzle keeps this many bytes together, and bulk copies are aligned to it.

# Mosaic's runtime numbers the element types in this order. Types 0 and 8 are packed into bytes.
_DTYPES: Any = ["u1", "u1", "u2", "u4", "u8", "f2", "f4", ml_dtypes.bfloat16, "u1", "i4", "i8"]
_PACKING = {0: 2, 8: 4}


class Window(NamedTuple):
    """A window is the bytes of global memory that a copy moves, and their place in its box."""

    address: int
    shape: tuple[int, ...]  # The last side counts bytes.
    strides: tuple[int, ...]
    box: tuple[int, ...]
    within_box: tuple[slice, ...]

    @classmethod
    def flat(cls, address: int, nbytes: int) -> Self:
        return cls(address, (nbytes,), (1,), (nbytes,), (slice(None),))

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def pieces(self, start: int) -> tuple[np.ndarray, int]:
        """Returns the offsets of equal aligned pieces that cover the window, and their size."""
        size, offsets = math.gcd(self.shape[-1], CHUNK), np.array(start)
        for count, step in zip(self.shape[:-1], self.strides, strict=False):
            offsets = offsets[..., None] + np.arange(count) * step
        return (offsets[..., None] + np.arange(0, self.shape[-1], size)).ravel(), size


@dataclass(frozen=True)
class TensorMap:
    """Sizes count elements, and strides bytes. The contiguous axis is last."""

    address: int
    dtype: np.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # A swizzle of 16 bytes means no swizzle.

    @classmethod
    def encode(
        cls,
        address: int,
        element: int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
    ) -> Self:
        """Takes the arguments of Mosaic's runtime call, whose strides count elements."""
        dtype, packing = np.dtype(_DTYPES[element]), _PACKING.get(element, 1)
        outer = (x * dtype.itemsize // packing for x in strides[:-1])
        sizes, box = ((*x[:-1], x[-1] // packing) for x in (sizes, box))
        return cls(address, dtype, sizes, (*outer, strides[-1] * dtype.itemsize), box, swizzle)

    def validate(self) -> None:
        """Checks what `cuTensorMapEncodeTiled` demands."""
        row, outer = self.box[-1] * self.dtype.itemsize, self.strides[:-1]
        for holds, rule in [
            (1 <= len(self.sizes) <= 5, f"it has {len(self.sizes)} axes, and may have 1 to 5"),
            (self.address % CHUNK == 0, "its array does not start at a multiple of 16 bytes"),
            (all(1 <= n <= 2**32 for n in self.sizes), f"sizes {self.sizes} must be 1 to 2^32"),
            (self.strides[-1] == self.dtype.itemsize, "its last axis is not contiguous"),
            (
                all(x % CHUNK == 0 and 0 <= x < 2**40 for x in outer),
                f"its strides of {outer} bytes must be multiples of 16, below 2^40",
            ),
            (all(1 <= n <= 256 for n in self.box), f"the sides of box {self.box} must be 1 to 256"),
            (row % CHUNK == 0, f"the rows of its box have {row} bytes, not a multiple of 16"),
            (self.swizzle in (16, 32, 64, 128), f"there is no swizzle of {self.swizzle} bytes"),
            (
                self.swizzle in (CHUNK, row),
                f"the rows of its box have {row} bytes, and its swizzle {self.swizzle}",
            ),
        ]:
            require(holds, f"illegal TMA descriptor: {rule}")

    def window(self, corner: Sequence[int], *, is_store: bool) -> Window:
        """Returns the part of the box at `corner` that lies inside the array."""
        item, wrong = self.dtype.itemsize, f"illegal TMA coordinate {tuple(corner)}"
        require(len(corner) == len(self.box), f"{wrong}: the descriptor has {len(self.box)} axes")
        require(corner[-1] * item % CHUNK == 0, f"{wrong}: a row must start at 16 bytes' multiple")
        require(not is_store or min(corner) >= 0, f"{wrong}: a store's cannot be negative")
        address, shape, within = self.address, [], []
        scales = [1] * (len(corner) - 1) + [item]
        for at, side, size, step, scale in zip(
            corner, self.box, self.sizes, self.strides, scales, strict=True
        ):
            first = max(at, 0)
            count = max(min(at + side, size) - first, 0)
            address += first * step
            shape.append(count * scale)
            within.append(slice((first - at) * scale, (first - at + count) * scale))
        box = *self.box[:-1], self.box[-1] * item
        return Window(address, tuple(shape), (*self.strides[:-1], 1), box, tuple(within))


def swizzled(address: np.ndarray, swizzle: int) -> np.ndarray:
    """A swizzle acts on the shared address itself: the bits from 7 up flip those from 4 up."""
    return address ^ ((address >> 7) & (swizzle // CHUNK - 1)) << 4
