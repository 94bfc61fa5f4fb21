"""Integer helpers."""

from collections.abc import Sequence


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def up_to(sizes: Sequence[int], needed: float) -> Sequence[int]:
    """Stops at the first size that covers `needed`, since a larger one adds only padding."""
    return sizes[: 1 + sum(size < needed for size in sizes)]
