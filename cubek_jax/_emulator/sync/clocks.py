"""Vector clocks, which say what is known to have happened.

An *agent* is anything that touches memory in an order of its own: a thread, its `cp.async` copies,
its bulk stores, a warpgroup's wgmmas, or the copies that complete on one mbarrier. A *stamp* packs
an agent, its time and an instruction into one integer. A *clock* holds the latest stamp known of
each agent, so an access is ordered after another if that one's stamp is at most its clock's entry.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubek_jax._emulator.faults import require
from cubek_jax._emulator.settings import WARP, WARPGROUP

AGENT_SHIFT, _TIME_SHIFT = 46, 20
STEP_MASK = (1 << _TIME_SHIFT) - 1
TICK = 1 << _TIME_SHIFT

# A warpgroup's agents are its threads, and one for each warp that counts what it learns of other
# clusters. That count has to pass through barriers and proxy fences as a thread's accesses do.
GROUP_AGENTS = WARPGROUP + WARPGROUP // WARP

# A clock begins with sections that have an entry for each of those. They hold its accesses, its
# `cp.async` copies, its accesses that a proxy fence has published to each space, and those that
# are known to be over but need not be visible. Only a cluster of several blocks has the last.
ACCESSES, COPIES, _SHARED, _GLOBAL, _OVER = range(5)
PROXY_SPACES = {"shared": _SHARED, "global": _GLOBAL}

type Knowledge = dict[int, np.ndarray]  # A clock for each of some clusters, by their numbers.


class Scope(enum.IntEnum):
    """The threads that an operation can synchronise with. Each scope holds those before it."""

    CTA = 0
    CLUSTER = 1
    GPU = 2


def stamp(agent: Any, time: int, step: int = STEP_MASK) -> Any:
    return agent << AGENT_SHIFT | time << _TIME_SHIFT | step


def warp_of(agent: Any) -> Any:
    """The first agent of a thread's warp."""
    return agent - agent % GROUP_AGENTS % WARP


def merged(parts: Sequence[Knowledge]) -> Knowledge:
    whole: Knowledge = {}
    for part in parts:
        for number, clock in part.items():
            whole[number] = _later(whole.get(number, clock), clock)
    return whole


def _later(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Clocks are large and many places keep them, so a new one is made only if neither will do."""
    if one is other or (one >= other).all():
        return one
    return other if (other >= one).all() else np.maximum(one, other)


class Clocks:
    """The layout of one cluster's clocks, and what its warps have learned of other clusters."""

    def __init__(self, number: int, blocks: int, warpgroups: int, others: int) -> None:
        """Each of the `blocks` has so many warpgroups, and at most so many other agents."""
        self.number, self.block_agents = number, warpgroups * GROUP_AGENTS
        self.threads = blocks * self.block_agents  # The length of a section.
        self._over = _OVER if blocks > 1 else ACCESSES
        self._agents = self._sectioned = self.threads * (_OVER + (blocks > 1))
        agents = np.arange(self._agents + blocks * others)
        agents[_SHARED * self.threads : self._agents] %= self.threads
        self.nothing = stamp(agents, 0)
        self._learned: dict[int, list[Knowledge]] = {}  # By the agent that counts it, and its time.

    def new_agent(self) -> int:
        require(self._agents < len(self.nothing), "the emulator cannot follow so many barriers")
        self._agents += 1
        return self._agents - 1

    def thread_of(self, agent: int) -> tuple[int, int]:
        """Its block's rank in the cluster, and its number in that block."""
        rank, within = divmod(agent, self.block_agents)
        return rank, within - within // GROUP_AGENTS * (GROUP_AGENTS - WARPGROUP)

    def sections(self, clock: np.ndarray) -> np.ndarray:
        """A view of the clock's first entries, as [section, thread]."""
        return clock[: self._sectioned].reshape(-1, self.threads)

    def over(self, clock: np.ndarray) -> np.ndarray:
        """The threads' accesses that are known to be over, whether they are visible or not."""
        sections = self.sections(clock)
        return np.maximum(sections[ACCESSES], sections[self._over])

    def out_of_scope(self, clock: np.ndarray) -> np.ndarray:
        """What a release passes to a block that its scope, or the acquire's, leaves out."""
        weaker = clock.copy()
        sections = self.sections(weaker)
        sections[self._over], sections[ACCESSES] = self.over(clock), self.nothing[: self.threads]
        return weaker

    def is_past(self, clock: np.ndarray, event: int) -> bool:
        """Whether a thread's warp is known to have got beyond the instruction of this stamp."""
        agent = event >> AGENT_SHIFT
        if event <= clock[agent] or event <= clock[self._over * self.threads + agent]:
            return True
        lanes = slice(warp_of(agent), warp_of(agent) + WARP)
        return (self.over(clock) - self.nothing[: self.threads])[lanes].max() >= (
            event - self.nothing[agent]
        )

    def through_proxy(self, clock: np.ndarray, space: str) -> np.ndarray:
        """The async proxy sees of the threads only what a proxy fence has published."""
        start, seen = PROXY_SPACES[space] * self.threads, clock.copy()
        seen[: self.threads] = clock[start : start + self.threads]
        return seen

    def note(self, agent: int, knowledge: Knowledge) -> int:
        """Keeps what a warp has learned of other clusters, and returns the time of that."""
        history = self._learned.setdefault(agent, [{}])
        history.append(merged([history[-1], knowledge]))
        return len(history) - 1

    def exported(self, clock: np.ndarray) -> Knowledge:
        """`clock`, with all that it knows of other clusters."""
        return merged([*self._imports(clock), {self.number: clock}])

    def of_cluster(self, number: int, clock: np.ndarray) -> np.ndarray:
        """What `clock` knows of a cluster's agents."""
        if number == self.number:
            return clock
        known = [each[number] for each in self._imports(clock) if number in each]
        return np.max(known, 0) if known else self.nothing

    def _imports(self, clock: np.ndarray) -> list[Knowledge]:
        return [x[(clock[at] - self.nothing[at]) // TICK] for at, x in self._learned.items()]


class Accessor(NamedTuple):
    """Who makes an access. `rows` and `stamps` are scalars, or a column like the addresses."""

    clocks: Clocks
    known: np.ndarray  # [rows, agents]
    rows: Any
    stamps: Any
    readers: tuple[int, Any]  # Its first agent, and for each address how far after it theirs is.
    # For threads: what each knows of itself, as [section, thread], and which has each address.
    own: tuple[np.ndarray, np.ndarray] | None = None
    unfenced: np.ndarray | None = None  # In the async proxy: the clock, were there no proxies.
    finished_reads: np.ndarray | None = None  # In place of `known`, if more reads are over.

    @classmethod
    def asynchronous(
        cls, clocks: Clocks, clock: np.ndarray, space: str, agent: int, time: int, step: int
    ) -> "Accessor":
        seen = clocks.through_proxy(clock, space)[None]
        return cls(clocks, seen, 0, stamp(agent, time, step), (agent, 0), unfenced=clock)

    def has_done(self, stamps: np.ndarray) -> Any:
        """Which of these, of its own cluster, the thread of each address made, or waited for."""
        if not self.own:
            return False
        accesses, copies = self.own[0][: COPIES + 1].take(self.own[1], 1)[..., None]
        agents = stamps >> AGENT_SHIFT
        is_copy = agents == copies >> AGENT_SHIFT
        return (agents == accesses >> AGENT_SHIFT) | (is_copy & (stamps <= copies))

    def knows_over(self, stamps: np.ndarray) -> Any:
        """Which of these, of its own cluster, have ended in a block that is out of scope."""
        if not self.own:
            return False
        over, agents = np.array(list(map(self.clocks.over, self.known))), stamps >> AGENT_SHIFT
        return stamps <= over[self.rows, np.minimum(agents, self.clocks.threads - 1)]

    def is_within(self, scope: Scope, stamps: np.ndarray) -> Any:
        """Which of these, of its own cluster, were made by a thread in this scope of its own."""
        if scope > Scope.CTA or not self.own:
            return True
        size = self.clocks.block_agents
        return (stamps >> AGENT_SHIFT) // size == self.readers[0] // size
