"""The emulated address space. Each array has a window far from the others, so no overrun hides."""

WINDOW_BITS = 40
PARAM, SHARED, LOCAL, CONSTANTS, FIRST_BUFFER = range(1, 6)  # The windows' numbers.

# Room below an array, so that a negative index is still blamed on it. Mosaic promises the compiler
# a multiple of 256, and an odd one makes sure that nothing counts on more.
BUFFER_START = 2**39 + 256

# A shared address above this names a block of the cluster; one below it, the thread's own block.
RANK_BITS = 24


def of_window(window: int) -> int:
    return window << WINDOW_BITS


def of_buffer(number: int) -> int:
    return of_window(FIRST_BUFFER + number) + BUFFER_START
