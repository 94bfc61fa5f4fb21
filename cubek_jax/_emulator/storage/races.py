"""Shadow memory records each byte's last accesses. The next must be ordered after them."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.settings import WARPS
from cubek_jax._emulator.storage.tensor_map import CHUNK
from cubek_jax._emulator.sync.clocks import AGENT_SHIFT, STEP_MASK, Accessor, Scope, warp_of

_READ, _WROTE, _ALSO_WROTE = "read", "wrote", "also wrote"
# A `Scope` indexes these.
_UPDATED = "made a .cta update to", "made a .cluster update to", "updated"
_MAX_LAYERS = 8  # With more unordered readers of a global byte, some are forgotten.

# This says, for each address, whether a store leaves it unchanged. Threads that hold the same value
# may all store it, as replicated layouts do.
type Unchanged = Callable[[], np.ndarray] | None
# This holds some entries' kind, stamps and clusters, and a mask of those that may race.
type _Entries = tuple[str, np.ndarray, Any, np.ndarray]


class RaceError(RuleError):
    """This describes the earlier of two racing accesses. `reports.py` puts it into words."""

    def __init__(self, at: int, stamp: int, cluster: int, did: str, *, lacks_fence: bool) -> None:
        super().__init__("race", at)
        self.agent, self.step = stamp >> AGENT_SHIFT, stamp & STEP_MASK
        self.cluster, self.did, self.lacks_fence = cluster, did, lacks_fence


class Shadow(abc.ABC):
    """A shadow has an entry per `granule` bytes, which shrinks to the narrowest access so far.

    An access names `pieces` of the memory, each of `size` bytes. Each kind of entry is named by the
    verb that a report uses for it.
    """

    _ROWS = 1  # A table of writes has a row of stamps, and may have a second of their clusters.

    def __init__(self, nbytes: int, granule: int = CHUNK) -> None:
        self.nbytes, self.granule = nbytes, granule
        self._tables: dict[Any, np.ndarray] = {}

    def read(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        self._require_ordered((_WROTE, *_UPDATED), pieces, size, who)
        self._add(_READ, pieces, size, who)

    def update(self, pieces: np.ndarray, size: int, who: Accessor, scope: Scope) -> None:
        self._require_ordered((_READ,), pieces, size, who)
        self.poll(pieces, size, who, scope)
        self._add(_UPDATED[scope], pieces, size, who)

    def poll(self, pieces: np.ndarray, size: int, who: Accessor, scope: Scope) -> None:
        """Two strong accesses need no order, if the scope of each holds the other's thread."""
        self._require_ordered((_WROTE,), pieces, size, who)
        for theirs in Scope:
            if (reach := min(scope, theirs)) < Scope.GPU:
                self._require_ordered((_UPDATED[theirs],), pieces, size, who, reach=reach)

    def write(self, pieces: np.ndarray, size: int, who: Accessor, unchanged: Unchanged) -> None:
        after_reads = who if who.finished_reads is None else who._replace(known=who.finished_reads)
        is_repeat = self._require_ordered((_WROTE, _ALSO_WROTE), pieces, size, who, unchanged)
        self._require_ordered(_UPDATED, pieces, size, who)
        self._require_ordered((_READ,), pieces, size, after_reads)
        writes = self._table((_WROTE, 0), size, self._ROWS)
        if is_repeat:  # The last write stored the same values, so a later change must follow both.
            self._table((_ALSO_WROTE, 0), size, self._ROWS)[:, pieces] = writes[:, pieces]
        writes[0][pieces] = who.stamps
        if self._ROWS > 1:
            writes[1][pieces] = who.clocks.number

    def _require_ordered(
        self,
        kinds: tuple[str, ...],
        pieces: np.ndarray,
        size: int,
        who: Accessor,
        unchanged: Unchanged = None,
        reach: Scope | None = None,
    ) -> bool:
        """Returns whether `unchanged` excused any entry."""
        self._refine(size)
        is_excused = False
        for did, stamps, clusters, racing in self._unordered(kinds, pieces, size, who):
            is_ordered, is_near = who.has_done(stamps), clusters == who.clocks.number
            if reach is not None:
                is_ordered = is_ordered | who.is_within(reach, stamps)
            racing &= ~np.logical_and(is_ordered, is_near)
            if not np.count_nonzero(racing):
                continue
            if did == _READ:  # A load that is over cannot see a later store, at any scope.
                racing &= ~np.logical_and(who.knows_over(stamps), is_near)
            if unchanged:
                racing &= ~unchanged()[:, None] | (stamps >> AGENT_SHIFT >= who.clocks.threads)
                is_excused = True
            for first in map(tuple, np.argwhere(racing)[:1]):
                stamp = int(stamps[first])
                cluster = int(np.broadcast_to(clusters, stamps.shape)[first])
                if who.unfenced is None:
                    raise RaceError(int(first[-2]), stamp, cluster, did, lacks_fence=False)
                known = who.clocks.over(who.clocks.of_cluster(cluster, who.unfenced))
                lacks_fence = stamp <= known.take(stamp >> AGENT_SHIFT, mode="clip")
                raise RaceError(0, stamp, cluster, did, lacks_fence=bool(lacks_fence))
        return is_excused

    @abc.abstractmethod
    def _unordered(
        self, kinds: tuple[str, ...], pieces: np.ndarray, size: int, who: Accessor
    ) -> Iterator[_Entries]: ...

    @abc.abstractmethod
    def _add(self, did: str, pieces: np.ndarray, size: int, who: Accessor) -> None: ...

    def _refine(self, size: int) -> None:
        if size < self.granule:
            finer = self.granule // size
            self._tables = {key: x.repeat(finer, -1) for key, x in self._tables.items()}
            self.granule = size

    def _table(self, key: Any, size: int, rows: int) -> np.ndarray:
        """Returns a table shaped [rows, the memory's pieces of `size`, the entries of one]."""
        if key not in self._tables:
            self._tables[key] = np.zeros((rows, self.nbytes // self.granule), np.int64)
        return self._tables[key].reshape(rows, -1, size // self.granule)


class SharedShadow(Shadow):
    """Only one cluster accesses shared memory, so there is room to record every warp's read."""

    def _unordered(
        self, kinds: tuple[str, ...], pieces: np.ndarray, size: int, who: Accessor
    ) -> Iterator[_Entries]:
        for (did, _), table in self._tables.items():
            if did not in kinds:
                continue
            stamps = table.reshape(len(table), -1, size // self.granule).take(pieces, 1)
            if np.count_nonzero(stamps):
                agents, known = stamps >> AGENT_SHIFT, who.known
                latest = known[who.rows, agents] if len(known) > 1 else known.take(agents)
                racing = stamps > latest
                if np.count_nonzero(racing):
                    yield did, stamps, who.clocks.number, racing

    def _add(self, did: str, pieces: np.ndarray, size: int, who: Accessor) -> None:
        agent, rows = who.readers
        count = WARPS if agent < who.clocks.threads else 1
        self._table((did, agent), size, count)[rows, pieces] = who.stamps


class GlobalShadow(Shadow):
    """Any block may access global memory, so stamps carry a cluster, and reads share layers."""

    _ROWS = 2

    def _unordered(
        self, kinds: tuple[str, ...], pieces: np.ndarray, size: int, who: Accessor
    ) -> Iterator[_Entries]:
        for did, layer in self._tables:
            if did in kinds:
                table = self._table((did, layer), size, self._ROWS)
                if np.count_nonzero(stamps := table[0].take(pieces, 0)):
                    clusters = table[1].take(pieces, 0)
                    if (racing := _is_unknown(stamps, clusters, who)).any():
                        yield did, stamps, clusters, racing

    def _add(self, did: str, pieces: np.ndarray, size: int, who: Accessor) -> None:
        """Each access replaces the first entry that it is ordered after, or that its warp made."""
        left = np.ones(len(pieces), bool)
        own = np.broadcast_to(who.stamps, (len(pieces), 1))
        for layer in range(_MAX_LAYERS):
            stamps, clusters = self._table((did, layer), size, self._ROWS)
            found, owners = stamps[pieces], clusters[pieces]
            taken = (_is_unknown(found, owners, who) & ~_of_own_warp(found, owners, who)).any(1)
            here = left if layer == _MAX_LAYERS - 1 else left & ~taken
            stamps[pieces[here]], clusters[pieces[here]] = own[here], who.clocks.number
            # If several warps wrote one entry, those that lost try the next layer.
            left &= ~_of_own_warp(stamps[pieces, :1], clusters[pieces, :1], who)[:, 0] | taken
            if not left.any():
                return


def _of_own_warp(stamps: np.ndarray, clusters: np.ndarray, who: Accessor) -> np.ndarray:
    theirs, own = stamps >> AGENT_SHIFT, who.stamps >> AGENT_SHIFT
    is_same = warp_of(theirs) == warp_of(own) if who.own else theirs == own
    return is_same & (clusters == who.clocks.number)


def _is_unknown(stamps: np.ndarray, clusters: np.ndarray, who: Accessor) -> np.ndarray:
    unknown, agents = stamps != 0, stamps >> AGENT_SHIFT
    for cluster in np.unique(clusters[unknown]).tolist():
        for row in np.unique(who.rows).tolist():
            known = who.clocks.of_cluster(cluster, who.known[row])
            if who.unfenced is not None:  # The writer may have made the fence, or the reader.
                theirs = who.clocks.of_cluster(cluster, who.unfenced)
                known = np.maximum(known, who.clocks.through_proxy(theirs, "global"))
            unknown &= ~((clusters == cluster) & (who.rows == row) & (stamps <= known[agents]))
    return unknown
