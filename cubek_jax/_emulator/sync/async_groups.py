"""This module tracks a warpgroup's `cp.async` copies, until each thread has waited for its own."""

from dataclasses import dataclass

import numpy as np

from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.settings import WARPGROUP
from cubek_jax._emulator.sync.thread_clocks import ThreadClocks


@dataclass
class _Copy:
    number: int
    step: int
    groups: np.ndarray  # This holds the commit group that each thread put the copy in.
    in_flight: np.ndarray  # This marks the threads that have not yet waited for it.


class AsyncGroups:
    """Each thread's copies are an agent, whose time counts the warpgroup's copy instructions."""

    def __init__(self, known: ThreadClocks) -> None:
        self._known = known
        self._open_groups, self._issued, self._copies = np.zeros(WARPGROUP, int), 0, list[_Copy]()

    @property
    def unawaited_step(self) -> int | None:
        return self._copies[-1].step if self._copies else None

    def issue(self, lanes: Lanes, step: int) -> np.ndarray:
        """Returns each thread's stamp for the copy."""
        self._issued += 1
        self._copies.append(_Copy(self._issued, step, self._open_groups, lanes.mask))
        return self._known.copy_stamps(lanes.threads, self._issued, step)

    def commit(self, lanes: Lanes) -> None:
        self._open_groups = self._open_groups + lanes.mask

    def wait(self, lanes: Lanes, left: int) -> None:
        """Waits until only the last `left` groups of these threads are in flight."""
        done, first_left = np.full(WARPGROUP, self._issued), self._open_groups - left
        for copy in reversed(self._copies):
            copy.in_flight = copy.in_flight & ~(lanes.mask & (copy.groups < first_left))
            done[copy.in_flight] = copy.number - 1
        self._copies = [x for x in self._copies if x.in_flight.any()]
        self._known.learn_copies(lanes, done)
