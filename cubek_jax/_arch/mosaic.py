"""Describes how Mosaic lays out shared memory, and the limits that it adds on any architecture."""

import math

MAX_PIPELINE_DEPTH = 32  # Mosaic keeps the phases of a group of barriers in one register.
MAX_EXCHANGED_VECTOR = 4  # It exchanges at most 16 bytes of f32 between warps.
COPY_BYTES = 128  # It copies only multiples of this to shared memory.

STORE_STAGES = 2  # An epilogue fills one stage while the other is copied out.
SWIZZLE_BYTES = (128, 64, 32)
SWIZZLE_ROWS = 8


def widest_swizzle(row_bytes: int) -> int:
    return dividing_swizzle(row_bytes) or SWIZZLE_BYTES[-1]


def dividing_swizzle(row_bytes: int) -> int | None:
    """Returns the widest swizzle that divides a row. An odd multiple of 16 bytes needs none."""
    width = math.gcd(row_bytes, SWIZZLE_BYTES[0])
    return width if width in SWIZZLE_BYTES else None
