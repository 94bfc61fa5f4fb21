"""Checks that some work fits in the local GPU's memory."""

import math
from typing import Any

import jax

# JAX's usual allocator takes this much of a card, and leaves the rest to contexts and libraries.
_SHARE_OF_THE_CARD = 0.75


class TooLargeError(Exception):
    """Signals that the work needs more memory than this GPU has, which is not a kernel's fault."""


def nbytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def working_bytes(compiled: Any) -> int:
    """Returns the memory that one call needs beside its arguments."""
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def require_room(needed: int) -> None:
    gpu = jax.local_devices()[0]
    # An allocator that keeps no pool has no limit of its own.
    whole = getattr(gpu, "device_memory_bytes_limit", math.inf)
    limit = (gpu.memory_stats() or {}).get("bytes_limit") or _SHARE_OF_THE_CARD * whole
    if needed > limit:
        raise TooLargeError(
            f"it needs {gibibytes(needed)}, and JAX may use {gibibytes(limit)} of this GPU"
        )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
