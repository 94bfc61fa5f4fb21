"""This module tracks what each thread of a warpgroup knows to have happened."""

import copy
from typing import Self

import numpy as np

from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.settings import WARP, WARPGROUP
from cubek_jax._emulator.sync.clocks import (
    ACCESSES,
    COPIES,
    PROXY_SPACES,
    STEP_MASK,
    TICK,
    Accessor,
    Clocks,
    Knowledge,
    stamp,
)

_WARP_OF_THREAD = np.arange(WARPGROUP) // WARP


class ThreadClocks:
    """A clock for each thread would be slow, so threads that have synchronised alike share one.

    What a thread knows of itself is kept apart, because the other lanes of its warp learn that
    only as any other thread does: through a barrier, or a release that they acquire.
    """

    def __init__(self, clocks: Clocks, first_agent: int) -> None:
        self.clocks, self.first_agent = clocks, first_agent
        self._rows = clocks.nothing[None].copy()
        self._row_of = np.zeros(WARPGROUP, np.intp)
        self._own = self._part(clocks.nothing).copy()
        self._own[ACCESSES] += TICK
        self._rows_with: dict[Lanes, list[int]] = {}
        self._parted: set[Lanes] = set()  # These sets of lanes share no row with another thread.

    def snapshot(self) -> Self:
        frozen = copy.copy(self)
        frozen._rows, frozen._own, frozen._rows_with = self._rows.copy(), self._own.copy(), {}
        return frozen

    def stamps(self, threads: np.ndarray, step: int) -> np.ndarray:
        return self._own[ACCESSES].take(threads) - (STEP_MASK - step)

    def warp_stamps(self, lanes: Lanes, step: int) -> list[int]:
        """One thread's stamp stands for its warp where only the order of execution matters."""
        return self.stamps(lanes.leaders, step).tolist()

    def accessor(self, threads: np.ndarray, step: int) -> Accessor:
        """Describes an access for the race check. `threads` names the thread of each address."""
        rows = self._row_of.take(threads)[:, None] if len(self._rows) > 1 else 0
        readers = self.first_agent, _WARP_OF_THREAD.take(threads)
        stamps = self.stamps(threads, step)[:, None]
        return Accessor(self.clocks, self._rows, rows, stamps, readers, (self._own, threads))

    def of_any(self, lanes: Lanes) -> np.ndarray:
        """Returns what at least one of these threads knows."""
        first, *others = self._numbers(lanes)
        clock = self._rows[first].copy()
        for row in others:
            np.maximum(clock, self._rows[row], out=clock)
        own = self._part(clock)
        np.maximum(own, self._own, out=own, where=lanes.is_all or lanes.mask)
        return clock

    def of_all(self, lanes: Lanes) -> np.ndarray:
        """Returns what all these threads know. Their next instruction may change the array."""
        if lanes.count == 1:
            return self.of_any(lanes)
        rows = self._numbers(lanes)
        return self._rows[rows[0]] if len(rows) == 1 else self._rows[rows].min(0)

    def release(self, lanes: Lanes) -> np.ndarray:
        """Returns `of_any`, and advances time so that it excludes these threads' later accesses."""
        clock = self.of_any(lanes)
        self.tick()
        return clock

    def tick(self) -> None:
        self._own[ACCESSES] += TICK

    def acquire(self, lanes: Lanes, clock: np.ndarray) -> None:
        for row in self._rows_of(lanes):
            np.maximum(row, clock, out=row)

    def acquire_from_clusters(self, lanes: Lanes, knowledge: Knowledge) -> None:
        others = dict(knowledge)
        self.acquire(lanes, others.pop(self.clocks.number, self.clocks.nothing))
        for warp, part in zip(lanes.warps, lanes.by_warp, strict=True) if others else ():
            agent = self.first_agent + WARPGROUP + warp
            self.learn(part, agent, self.clocks.note(agent, others))

    def learn(self, lanes: Lanes, agent: int, time: int) -> None:
        for row in self._rows_of(lanes):
            row[agent] = max(row[agent], stamp(agent, time))

    def copy_stamps(self, threads: np.ndarray, time: int, step: int) -> np.ndarray:
        """Returns the stamp of a `cp.async` by each of these threads."""
        return stamp(COPIES * self.clocks.threads + self.first_agent + threads, time, step)

    def learn_copies(self, lanes: Lanes, times: np.ndarray) -> None:
        """Notes that each thread has waited for its own copies, up to its entry of `times`."""
        done = self.copy_stamps(lanes.threads, 0, STEP_MASK) + TICK * lanes.of(times)
        self._own[COPIES, lanes.threads] = done

    def fence_proxy(self, lanes: Lanes, space: str) -> None:
        section = PROXY_SPACES[space]
        for row in self._rows_of(lanes):
            published = self.clocks.sections(row)[section]
            np.maximum(published, self.clocks.over(row), out=published)
        np.copyto(self._own[section], self._own[ACCESSES], where=lanes.mask)
        self.tick()

    def _part(self, clock: np.ndarray) -> np.ndarray:
        return self.clocks.sections(clock)[:, self.first_agent : self.first_agent + WARPGROUP]

    def _numbers(self, lanes: Lanes) -> list[int]:
        if lanes not in self._rows_with:
            self._rows_with[lanes] = sorted(set(lanes.of(self._row_of).tolist()))
        return self._rows_with[lanes]

    def _rows_of(self, lanes: Lanes) -> list[np.ndarray]:
        """Returns these threads' rows, first copying any that they share with other threads."""
        if lanes not in self._parted:
            self._parted.add(lanes)
            for number in self._numbers(lanes):
                if ((has_it := self._row_of == number) & ~lanes.mask).any():
                    self._row_of = np.where(has_it & lanes.mask, len(self._rows), self._row_of)
                    self._rows = np.concatenate([self._rows, self._rows[number, None]])
                    self._rows_with = {}
        return [self._rows[number] for number in self._numbers(lanes)]
