"""A warpgroup's `cp.async` copies, from their issue until each thread has waited for its own."""

from dataclasses import dataclass

import numpy as np

from cubek_jax._emulator.clocks import Clocks
from cubek_jax._emulator.settings import WARP, WARPGROUP

_WARPS = WARPGROUP // WARP


@dataclass
class _Copy:
    number: int
    step: int
    groups: np.ndarray  # Each thread's.
    in_flight: np.ndarray  # For each thread.


class AsyncGroups:
    """Each warp's copies are an agent, whose time counts the warpgroup's copy instructions."""

    def __init__(self, clocks: Clocks, first_warp: int) -> None:
        self.first_agent, *_ = (clocks.new_agent() for _ in range(_WARPS))
        self._clocks, self._first_warp = clocks, first_warp
        self._open_groups, self._issued, self._copies = np.zeros(WARPGROUP, int), 0, list[_Copy]()

    @property
    def unawaited_step(self) -> int | None:
        return self._copies[-1].step if self._copies else None

    def issue(self, threads: np.ndarray, step: int) -> int:
        """Returns the copy's time."""
        self._issued += 1
        self._copies.append(_Copy(self._issued, step, self._open_groups, threads))
        return self._issued

    def commit(self, threads: np.ndarray) -> None:
        self._open_groups = self._open_groups + threads

    def wait(self, threads: np.ndarray, left: int) -> None:
        """Until only the last `left` groups of these threads are in flight."""
        done = np.full(_WARPS, self._issued)
        for copy in reversed(self._copies):
            copy.in_flight = copy.in_flight & ~(threads & (copy.groups < self._open_groups - left))
            done[copy.in_flight.reshape(_WARPS, WARP).any(1)] = copy.number - 1
        self._copies = [x for x in self._copies if x.in_flight.any()]
        for warp in np.flatnonzero(threads.reshape(_WARPS, WARP).any(1)).tolist():
            row = self._first_warp + warp
            self._clocks.learn(slice(row, row + 1), self.first_agent + warp, int(done[warp]))
