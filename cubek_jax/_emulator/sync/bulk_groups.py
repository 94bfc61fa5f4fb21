"""This module tracks one thread's TMA stores, from their issue until it has waited for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.sync.thread_clocks import ThreadClocks


@dataclass
class _Store:
    group: int
    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], None]
    data: np.ndarray | None = None


class BulkGroups:
    """The stores' reads and their writes are two agents, whose time counts commit groups."""

    def __init__(self, known: ThreadClocks, thread: Lanes) -> None:
        self.reader, self.writer = known.clocks.new_agent(), known.clocks.new_agent()
        self.open_group, self.last_copy = 1, 0
        self._known, self._thread, self._stores = known, thread, list[_Store]()

    @property
    def is_reading(self) -> bool:
        return any(store.data is None for store in self._stores)

    def issue(
        self, read: Callable[[], np.ndarray], write: Callable[[np.ndarray], None], step: int
    ) -> None:
        self.last_copy = step
        self._stores.append(_Store(self.open_group, read, write))

    def wait(self, left: int, *, reads_only: bool) -> None:
        """Waits until only the last `left` groups are in flight."""
        done = max(self.open_group - 1 - left, 0)
        for store in reversed(self._stores):
            if store.data is not None:
                break
            if store.group <= done:
                store.data = store.read()
        self._known.learn(self._thread, self.reader, done)
        if not reads_only:
            self.land(done)
            self._known.learn(self._thread, self.writer, done)

    def land(self, last_group: int) -> None:
        for store in self._stores:
            if store.group <= last_group and store.data is not None:
                store.write(store.data)
        self._stores = [store for store in self._stores if store.group > last_group]
