"""How Mosaic lays out shared memory, and the limits that it adds to any architecture's."""

import math
from collections.abc import Iterable

from cubek_jax._arch.device import VECTOR_BYTES
from cubek_jax._core import round_up

MAX_PIPELINE_DEPTH = 32  # It keeps the phases of a group of barriers in one register.
TICKET_BYTES = 8  # Two int32s, which threads pass to each other.
EXCHANGE_BYTES = 2048  # The shared memory that it sets aside for reducing across warps.
MAX_EXCHANGED_VECTOR = 4  # It exchanges at most 16 bytes of f32 between warps.
COPY_BYTES = 128  # It copies only multiples of this to shared memory.

STORE_STAGES = 2  # An epilogue fills one while the other is copied out.
SWIZZLE_BYTES = (128, 64, 32)
SWIZZLE_ROWS = 8

_BUFFER_ALIGNMENT = 1024
_BARRIER_BYTES = 1024  # Room for every barrier of the deepest pipeline.


def shared_memory_bytes(buffers: Iterable[int]) -> int:
    """What a block with buffers of these byte sizes needs; never below what Mosaic allocates."""
    return sum(round_up(size, _BUFFER_ALIGNMENT) for size in buffers) + _BARRIER_BYTES


def widest_swizzle(row_bytes: int) -> int:
    return max(SWIZZLE_BYTES[-1], math.gcd(row_bytes, SWIZZLE_BYTES[0]))


def swizzled_extents(
    rows: int, columns: int, itemsize: int, swizzle: int, *, any_rows: bool = False
) -> tuple[int, int]:
    """The least size from `(rows, columns)` up that TMA can copy into a wgmma operand's buffer.

    Mosaic cuts the array into tiles of 8 rows by one swizzle width, so each side must be a
    multiple of that, or smaller than it. Rows must start on 16-byte boundaries in any case.
    A buffer that is one tile wide can be filled as if it had no tiles, and so takes `any_rows`.
    """
    width = swizzle // itemsize
    return (
        rows if any_rows or rows < SWIZZLE_ROWS else round_up(rows, SWIZZLE_ROWS),
        round_up(columns, VECTOR_BYTES // itemsize if columns < width else width),
    )


def dividing_swizzle(row_bytes: int) -> int | None:
    """The widest. Rows of an odd count of 16 bytes have none, and need none."""
    width = math.gcd(row_bytes, SWIZZLE_BYTES[0])
    return width if width in SWIZZLE_BYTES else None
