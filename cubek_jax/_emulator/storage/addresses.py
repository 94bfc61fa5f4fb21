"""Each array has a window of addresses far from the others, so no overrun goes unnoticed."""

WINDOW_BITS = 40
PARAM, SHARED, LOCAL, CONSTANTS, FIRST_BUFFER = range(1, 6)  # These number the windows.

# There is room below each array, so that a negative index is still blamed on it. Mosaic promises
# the compiler a multiple of 256, and an odd multiple makes sure that nothing relies on more.
BUFFER_START = 2**39 + 256

# The bits of a shared address from here up name a block of the cluster. Zero is the thread's own.
RANK_BITS = 24


def of_window(window: int) -> int:
    return window << WINDOW_BITS


def of_buffer(number: int) -> int:
    return of_window(FIRST_BUFFER + number) + BUFFER_START
