"""Estimates of a thread's registers in a memory-bound kernel, fitted to ptxas's counts.

They are low for a short sum, which the compiler may unroll whole. That kernel then has more loads
in flight too, which makes up for its fewer blocks.
"""

_MOST = 255


def registers_to_map(elements: int) -> int:
    """For a tile that is read, changed and written."""
    return min(_MOST, 14 + elements)


def registers_to_fold(elements: int, *, has_ends: bool) -> int:
    """For a loop that reads `elements` a step. A misaligned row's two ends are read apart."""
    return min(_MOST, round((28 + elements) * (1.5 if has_ends else 1)))


def registers_to_hold(elements: float) -> int:
    """For rows that stay in registers, most of them beside their exponentials."""
    return min(_MOST, round(20 + 1.75 * elements))
