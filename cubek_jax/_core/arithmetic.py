"""These helpers round and limit integer sizes."""

from collections.abc import Sequence

# Kernels index an axis, and count blocks, in int32. The margin lets the last tile overhang.
MAX_EXTENT = 2**31 - 2**20


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def up_to(sizes: Sequence[int], needed: float) -> Sequence[int]:
    """Cuts `sizes` after the first that covers `needed`, since larger ones only add padding."""
    return sizes[: 1 + sum(size < needed for size in sizes)]
