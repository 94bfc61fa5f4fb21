"""This module counts instructions, FLOPs and bank conflicts as kernels run. It measures no time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

_BANKS, _WORD = 32, 4


@dataclass
class Counts:
    """Holds the instruction, flop and bank conflict totals of one kernel launch."""

    kernel: str
    # The key is a warpgroup's number within its block, and the value is summed over the blocks.
    instructions: dict[int, int] = field(default_factory=dict)
    tensor_flops: int = 0
    shared_passes: int = 0  # Shared memory accesses would take this many passes with no conflict.
    bank_conflicts: int = 0  # Conflicts add this many passes.

    def add_shared_access(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        """Counts the passes that shared memory needs to give `size` bytes to each of `threads`.

        One pass serves neighbouring lanes that want up to 128 bytes, and one word from each bank.
        Lanes that want the same word share it.
        """
        words = addresses.astype(np.int64)[:, None] // _WORD + np.arange(max(size // _WORD, 1))
        passes = np.broadcast_to((threads // (_BANKS // words.shape[1]))[:, None], words.shape)
        passes, words = np.unique(np.stack([passes.ravel(), words.ravel()]), axis=1)
        depths = np.zeros((passes.max() + 1, _BANKS), int)
        np.add.at(depths, (passes, words % _BANKS), 1)
        self.shared_passes += (least := int(depths.any(1).sum()))
        self.bank_conflicts += int(depths.max(1).sum()) - least


_launches: list[list[Counts]] = []  # Kernels run on another thread, so this is no context variable.


@contextlib.contextmanager
def counting() -> Iterator[list[Counts]]:
    """Yields a list that gains an entry for each kernel that runs inside the `with` block."""
    launches: list[Counts] = []
    _launches.append(launches)
    try:
        yield launches
    finally:
        _launches.pop()


def start(kernel: str) -> Counts | None:
    """Returns the counts for a new launch, or None outside `counting`."""
    if not _launches:
        return None
    _launches[-1].append(counts := Counts(kernel))
    return counts
