"""A memory fence turns later relaxed writes into releases, and earlier reads into acquires."""

import numpy as np

from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.sync.clocks import Knowledge, Scope, merged
from cubek_jax._emulator.sync.thread_clocks import ThreadClocks

type _Fence = tuple[Lanes, Scope, bool]  # The flag marks a fence that is only for `mbarrier.init`.


class Fences:
    """A fence acts only for the threads that run it, and only within its scope."""

    def __init__(self, known: ThreadClocks) -> None:
        self._known = known
        self._released: dict[_Fence, ThreadClocks] = {}  # Each is a snapshot at the latest fence.
        self._seen: dict[tuple[Lanes, Scope], Knowledge] = {}  # The next fence acquires these.

    def release(self, lanes: Lanes, scope: Scope, *, is_for_inits: bool) -> None:
        self._released[lanes, scope, is_for_inits] = self._known.snapshot()
        self._known.tick()

    def passed_on(
        self, lanes: Lanes, scope: Scope, *, is_arrival: bool = False
    ) -> np.ndarray | None:
        """Returns the clock that these threads' relaxed write or arrival releases to `scope`."""
        clocks = [
            then.of_any(both)
            for (fenced, reach, is_for_inits), then in self._released.items()
            if reach >= scope and (is_arrival or not is_for_inits)
            if (both := lanes.where(fenced.mask)).count
        ]
        return np.max(clocks, 0) if clocks else None

    def see(self, lanes: Lanes, scope: Scope, knowledge: Knowledge) -> None:
        """Notes that a relaxed read has found a release from within `scope`."""
        self._seen[lanes, scope] = merged([self._seen.get((lanes, scope), {}), knowledge])

    def acquire(self, lanes: Lanes, scope: Scope) -> None:
        for readers, distance in list(self._seen):
            if distance <= scope and (both := readers.where(lanes.mask)).count:
                knowledge = self._seen.pop((readers, distance))
                self._known.acquire_from_clusters(both, knowledge)
                if (others := readers - lanes).count:
                    self.see(others, distance, knowledge)
