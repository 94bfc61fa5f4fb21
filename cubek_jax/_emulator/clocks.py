"""What each warp knows to have happened, as vector clocks.

An *agent* is anything that touches memory in an order of its own: a warp, a warpgroup's wgmmas, a
thread's bulk stores, or the copies that complete on one mbarrier. A *stamp* packs an agent, its
time and an instruction into one integer. A *clock* holds the latest stamp known of each agent, so
an access is ordered after another if that one's stamp is at most its clock's entry.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubek_jax._emulator.faults import require

AGENT_SHIFT, _TIME_SHIFT = 48, 20
STEP_MASK = (1 << _TIME_SHIFT) - 1
_TICK = 1 << _TIME_SHIFT

# After the warps' own entries, a clock has for each space what a proxy fence has published of them.
PROXY_SPACES = {"shared": 1, "global": 2}

type Knowledge = dict[int, np.ndarray]  # A clock for each of some clusters, by their numbers.


def stamp(agent: Any, time: int, step: int = STEP_MASK) -> Any:
    return agent << AGENT_SHIFT | time << _TIME_SHIFT | step


def merged(parts: Sequence[Knowledge]) -> Knowledge:
    whole: Knowledge = {}
    for part in parts:
        for number, clock in part.items():
            whole[number] = np.maximum(whole[number], clock) if number in whole else clock
    return whole


class Clocks:
    """Those of one cluster. A warp's number is its agent's, and its row of `now`."""

    def __init__(self, number: int, warps: int, others: int) -> None:
        self.number, self.warps = number, warps
        self._agents = warps * (1 + len(PROXY_SPACES))
        agents = np.arange(self._agents + others)
        agents[: self._agents] %= warps
        self.nothing = stamp(agents, 0)
        self.now = np.tile(self.nothing, (warps, 1))
        self._own = self.now.reshape(-1)[:: len(agents) + 1]
        self._own[:warps] += _TICK
        self._fenced: dict[int, np.ndarray] = {}  # A warp's clock at its last release fence.
        self._seen: dict[int, Knowledge] = {}  # What a warp's next acquire fence will bring.
        self._acquired: list[tuple[int, Knowledge]] = []  # Of other clusters, and by whom.

    def new_agent(self) -> int:
        require(self._agents < len(self.nothing), "the emulator cannot follow so many barriers")
        self._agents += 1
        return self._agents - 1

    def stamps(self, warps: Any, step: int) -> Any:
        return self._own[warps] - (STEP_MASK - step)

    def release(self, warps: slice | np.ndarray) -> np.ndarray:
        """What these warps know between them. What they do from now on is not part of it."""
        clock = self.now[warps].max(0)
        self._own[warps] += _TICK
        return clock

    def acquire(self, warps: slice | np.ndarray, clock: np.ndarray) -> None:
        self.now[warps] = np.maximum(self.now[warps], clock)

    def learn(self, warps: slice | np.ndarray, agent: int, time: int) -> None:
        self.now[warps, agent] = np.maximum(self.now[warps, agent], stamp(agent, time))

    def fence_proxy(self, warps: slice | np.ndarray, space: str) -> None:
        start = PROXY_SPACES[space] * self.warps
        self.now[warps, start : start + self.warps] = self.now[warps, : self.warps]
        self._own[warps] += _TICK

    def through_proxy(self, clock: np.ndarray, space: str) -> np.ndarray:
        """The async proxy sees of the warps only what a proxy fence has published."""
        start, seen = PROXY_SPACES[space] * self.warps, clock.copy()
        seen[: self.warps] = clock[start : start + self.warps]
        return seen

    def fence_release(self, warp: int) -> None:
        self._fenced[warp] = self.release(slice(warp, warp + 1))

    def fenced(self, warp: int) -> np.ndarray:
        """What a relaxed write or arrival by this warp passes on."""
        return self._fenced.get(warp, self.nothing)

    def exported(self, clock: np.ndarray) -> Knowledge:
        """`clock`, with all that it knows of other clusters."""
        return merged([*self._imports(clock), {self.number: clock}])

    def see(self, warp: int, knowledge: Knowledge) -> None:
        self._seen[warp] = merged([self._seen.get(warp, {}), knowledge])

    def fence_acquire(self, warp: int) -> None:
        if knowledge := self._seen.pop(warp, None):
            self._own[warp] += _TICK
            self.acquire(slice(warp, warp + 1), knowledge.pop(self.number, self.nothing))
            self._acquired.append((int(self._own[warp]), knowledge))

    def of_cluster(self, number: int, clock: np.ndarray) -> np.ndarray:
        """What `clock` knows of a cluster's agents."""
        if number == self.number:
            return clock
        known = [each[number] for each in self._imports(clock) if number in each]
        return np.max([self.nothing, *known], 0)

    def _imports(self, clock: np.ndarray) -> list[Knowledge]:
        return [known for at, known in self._acquired if at <= clock[at >> AGENT_SHIFT]]


class Accessor(NamedTuple):
    """Who makes an access. `rows` and `stamps` are scalars, or a column like the addresses."""

    clocks: Clocks
    known: np.ndarray  # [rows, agents]
    rows: Any
    stamps: Any
    readers: tuple[int, Any]  # Its first agent, and for each address how far after it theirs is.
    unfenced: np.ndarray | None = None  # In the async proxy: the clock, were there no proxies.
    finished_reads: np.ndarray | None = None  # In place of `known`, if more reads are over.

    @classmethod
    def asynchronous(
        cls, clocks: Clocks, clock: np.ndarray, space: str, agent: int, time: int, step: int
    ) -> "Accessor":
        seen = clocks.through_proxy(clock, space)[None]
        return cls(clocks, seen, 0, stamp(agent, time, step), (agent, 0), clock)
