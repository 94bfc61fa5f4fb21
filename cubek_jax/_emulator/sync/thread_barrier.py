"""A block's sixteen named barriers, and a cluster's own barrier, count arriving warps."""

from collections.abc import Callable, Sequence

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.settings import WARP


class Round:
    """A round is the set of arrivals that complete a barrier once."""

    def __init__(self, clock: np.ndarray, threads: int | None) -> None:
        self.clock, self.threads = clock, threads  # None means every thread that has not exited.
        self.warps: set[int] = set()
        self.votes: list[np.ndarray] = []
        self.is_over = False


class ThreadBarrier:
    def __init__(self, name: str, live_warps: Callable[[], set[int]]) -> None:
        self.name, self._live_warps = name, live_warps
        self._open: Round | None = None
        self._rounds: dict[int, Round] = {}  # This maps each warp to the last round it arrived in.

    def __str__(self) -> str:
        assert self._open
        needed = self._open.threads or WARP * len(self._live_warps())
        return f"{self.name}, which {WARP * len(self._open.warps)} of {needed} threads have reached"

    def arrive(self, warps: Sequence[int], threads: int | None, clock: np.ndarray) -> Round:
        self._close_if_full()
        current = self._open = self._open or Round(clock, threads)
        if current.threads != threads:
            counts = [count or "all" for count in (current.threads, threads)]
            raise RuleError(f"wrong count: {self.name} awaits {counts[0]} threads, not {counts[1]}")
        if not current.warps.isdisjoint(warps):
            raise RuleError(f"wrong phase: a warp arrives twice at {self}")
        current.warps.update(warps)
        current.clock = np.maximum(current.clock, clock)
        self._rounds.update(dict.fromkeys(warps, current))
        self._close_if_full()
        return current

    def room(self, threads: int | None) -> int | None:
        """Returns how many more warps the current round takes."""
        return threads and threads // WARP - len(self._open.warps if self._open else ())

    def round_of(self, warp: int) -> Round:
        if warp not in self._rounds:
            raise RuleError(f"wrong phase: a wait at {self.name} with no arrival before it")
        self._close_if_full()
        return self._rounds[warp]

    def _close_if_full(self) -> None:
        if (current := self._open) and (
            WARP * len(current.warps) >= current.threads
            if current.threads
            else current.warps >= self._live_warps()
        ):
            current.is_over, self._open = True, None
