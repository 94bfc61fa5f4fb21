"""Exact limits of a Hopper block, and of the copies and instructions that feed it."""

from collections.abc import Iterable

from cubek_jax._arch.device import VECTOR_BYTES
from cubek_jax._core.arithmetic import round_up

# A thread's registers, summed over the warpgroups of a block, are at most 512.
LOADER_AND_MATH_REGISTERS = 40, 232
LEAN_LOADER_AND_MATH_REGISTERS = {1: (40, 248), 2: (24, 240)}  # By the count of math warpgroups.
MAX_MATH_WARPGROUPS = 2
MAX_ACCUMULATOR_REGISTERS = 192  # The rest are for addresses and the epilogue.

MAX_PIPELINE_DEPTH = 32  # Mosaic keeps the phases of a group of barriers in one register.
STORE_SLOTS = 2

WGMMA_M = 64
WGMMA_MAX_N = 256
WGMMA_N_STEP = 8
WGMMA_K_BYTES = 32
FP8_MAX_TERMS = 128  # Hopper is reported to sum fp8 products in about 14 bits.

EXCHANGE_BYTES = 2048  # The shared memory that Mosaic sets aside for reducing across warps.
MAX_EXCHANGED_VECTOR = 4  # Mosaic exchanges at most 16 bytes of f32 between warps.

TMA_MAX_SIDE = 256
TMA_BYTES = 128  # Mosaic copies only multiples of this.

SWIZZLE_BYTES = (128, 64, 32)
SWIZZLE_ROWS = 8

_BUFFER_ALIGNMENT = 1024
_BARRIER_BYTES = 1024  # Room for every barrier of the deepest pipeline.


def shared_memory_bytes(buffers: Iterable[int]) -> int:
    """What a block with buffers of these byte sizes needs; never below what Mosaic allocates."""
    return sum(round_up(size, _BUFFER_ALIGNMENT) for size in buffers) + _BARRIER_BYTES


def swizzled_extents(rows: int, columns: int, itemsize: int, swizzle: int) -> tuple[int, int]:
    """The least size from `(rows, columns)` up that TMA can copy into a wgmma operand's buffer.

    Mosaic cuts the array into pieces of 8 rows by one swizzle width, so each side must be a
    multiple of that, or smaller than it. Rows must start on 16-byte boundaries in any case.
    """
    width = swizzle // itemsize
    return (
        rows if rows < SWIZZLE_ROWS else round_up(rows, SWIZZLE_ROWS),
        round_up(columns, VECTOR_BYTES // itemsize if columns < width else width),
    )
