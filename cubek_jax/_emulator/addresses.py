"""The emulated address space. Each array has a window far from the others, so no overrun hides."""

WINDOW_BITS = 40
PARAM, SHARED, LOCAL, CONSTANTS, FIRST_BUFFER = range(1, 6)  # The windows' numbers.

# Room below an array, so that a negative index is still blamed on it. XLA may pass a slice in place,
# so nothing can count on more than a multiple of 16.
BUFFER_START = 2**39 + 16

# A shared address above this names a block of the cluster; one below it, the thread's own block.
RANK_BITS = 24


def of_window(window: int) -> int:
    return window << WINDOW_BITS


def of_buffer(number: int) -> int:
    return of_window(FIRST_BUFFER + number) + BUFFER_START
