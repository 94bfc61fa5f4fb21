"""Counts what kernels do as they run. A count is never a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

_BANKS, _WORD = 32, 4


@dataclass
class Counts:
    """Of one launch."""

    kernel: str
    # By a warpgroup's number, summed over the blocks. Its warps run in step, so each runs these.
    instructions: dict[int, int] = field(default_factory=dict)
    tensor_flops: int = 0
    shared_passes: int = 0  # Those that threads' accesses to shared memory would take at best.
    bank_conflicts: int = 0  # The passes that they take besides.

    def add_shared_access(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> None:
        """A pass serves neighbouring lanes that want up to 128 bytes, and one word of each bank.

        Each of `threads` takes `size` bytes. Lanes that want the same word share it.
        """
        words = addresses.astype(np.int64)[:, None] // _WORD + np.arange(max(size // _WORD, 1))
        passes = np.broadcast_to((threads // (_BANKS // words.shape[1]))[:, None], words.shape)
        passes, words = np.unique(np.stack([passes.ravel(), words.ravel()]), axis=1)
        depths = np.zeros((passes.max() + 1, _BANKS), int)
        np.add.at(depths, (passes, words % _BANKS), 1)
        self.shared_passes += (least := int(depths.any(1).sum()))
        self.bank_conflicts += int(depths.max(1).sum()) - least


_launches: list[list[Counts]] = []  # Not a context variable: kernels run on a thread of their own.


@contextlib.contextmanager
def counting() -> Iterator[list[Counts]]:
    """The list gains an entry for each kernel that runs in the meantime."""
    launches: list[Counts] = []
    _launches.append(launches)
    try:
        yield launches
    finally:
        _launches.pop()


def start(kernel: str) -> Counts | None:
    """None unless somebody is counting."""
    if not _launches:
        return None
    _launches[-1].append(counts := Counts(kernel))
    return counts
