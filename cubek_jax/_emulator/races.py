"""Shadow memory: the last accesses to each byte, which the next one must be ordered after."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cubek_jax._emulator.clocks import AGENT_SHIFT, STEP_MASK, Accessor
from cubek_jax._emulator.faults import RuleError
from cubek_jax._emulator.tensor_map import CHUNK

_WARPGROUP_WARPS = 4
_MAX_LAYERS = 8  # With more unordered readers of a global byte, some are forgotten.

# For each address, whether a store leaves it as it is. Threads that hold the same value may all
# store it, as replicated layouts do.
type Unchanged = Callable[[], np.ndarray] | None


class RaceError(RuleError):
    """With the access that stands in the shadow. The scheduler knows how to name that one."""

    def __init__(self, at: int, stamp: int, cluster: int, did: str, *, lacks_fence: bool) -> None:
        super().__init__("race", at)
        self.agent, self.step = stamp >> AGENT_SHIFT, stamp & STEP_MASK
        self.cluster, self.did, self.lacks_fence = cluster, did, lacks_fence


class _Shadow:
    """One entry for each `granule` bytes, which shrinks to the narrowest access so far."""

    def __init__(self, nbytes: int, granule: int = CHUNK) -> None:
        self.nbytes, self.granule = nbytes, granule
        self._tables: dict[Any, np.ndarray] = {}

    def _refine(self, size: int) -> None:
        if size < self.granule:
            finer = self.granule // size
            self._tables = {key: x.repeat(finer, -1) for key, x in self._tables.items()}
            self.granule = size

    def _table(self, key: Any, size: int, *leading: int) -> np.ndarray:
        """Shaped [*leading, the memory's pieces of `size`, the entries of one]."""
        if key not in self._tables:
            self._tables[key] = np.zeros((*leading, self.nbytes // self.granule), np.int64)
        return self._tables[key].reshape(*leading, -1, size // self.granule)


class SharedShadow(_Shadow):
    """Only one cluster's agents reach it, so there is room for every reader."""

    def read(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        self._refine(size)
        _require_ordered(self._table("write", size).take(pieces, 0), who, "wrote")
        agent, rows = who.readers
        self._reads(agent, size, who)[rows, pieces] = who.stamps

    def write(self, pieces: np.ndarray, size: int, who: Accessor, unchanged: Unchanged) -> None:
        self._refine(size)
        after_reads = who if who.finished_reads is None else who._replace(known=who.finished_reads)
        writes = self._table("write", size)
        _require_ordered(writes.take(pieces, 0), who, "wrote", unchanged)
        for key in self._tables:
            if key != "write":
                _require_ordered(self._reads(key, size, who).take(pieces, 1), after_reads, "read")
        writes[pieces] = who.stamps

    def update(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        """Atomics are ordered after plain writes, and before them, but not among themselves."""
        self.read(pieces, size, who)

    poll = update

    def _reads(self, agent: int, size: int, who: Accessor) -> np.ndarray:
        return self._table(agent, size, _WARPGROUP_WARPS if agent < who.clocks.warps else 1)


def _require_ordered(
    stamps: np.ndarray, who: Accessor, did: str, unchanged: Unchanged = None
) -> None:
    """`stamps` is [..., addresses, entries]."""
    if not np.count_nonzero(stamps):
        return
    agents = stamps >> AGENT_SHIFT
    racing = stamps > (
        who.known[who.rows, agents] if len(who.known) > 1 else who.known[0].take(agents)
    )
    if not np.count_nonzero(racing):
        return
    if unchanged:
        racing &= ~unchanged()[:, None] | (agents >= who.clocks.warps)
    for first in map(tuple, np.argwhere(racing)[:1]):
        stamp, cluster = int(stamps[first]), who.clocks.number
        lacks_fence = who.unfenced is not None and stamp <= who.unfenced[agents[first]]
        raise RaceError(
            first[-2] * (who.unfenced is None), stamp, cluster, did, lacks_fence=lacks_fence
        )


class GlobalShadow(_Shadow):
    """Any block reaches it, so a stamp comes with its cluster, and readers go into a few layers."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes)
        self._layers = {"wrote": 1, "read": 0, "updated": 0}

    def read(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        self._require_ordered(pieces, size, who, ("wrote", "updated"))
        self._add("read", pieces, size, who)

    def write(self, pieces: np.ndarray, size: int, who: Accessor, unchanged: Unchanged) -> None:
        self._require_ordered(pieces, size, who, ("wrote",), unchanged)
        self._require_ordered(pieces, size, who, ("read", "updated"))
        stamps, clusters = self._layer("wrote", 0, size)
        stamps[pieces], clusters[pieces] = who.stamps, who.clocks.number

    def update(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        self._require_ordered(pieces, size, who, ("wrote", "read"))
        self._add("updated", pieces, size, who)

    def poll(self, pieces: np.ndarray, size: int, who: Accessor) -> None:
        """A strong load, which may overlap atomics."""
        self._require_ordered(pieces, size, who, ("wrote",))

    def _layer(self, did: str, layer: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        return self._table((did, layer), size), self._table((did, layer, "clusters"), size)

    def _require_ordered(
        self,
        pieces: np.ndarray,
        size: int,
        who: Accessor,
        kinds: tuple[str, ...],
        unchanged: Unchanged = None,
    ) -> None:
        self._refine(size)
        for did, layer in [(kind, n) for kind in kinds for n in range(self._layers[kind])]:
            every_stamp, every_cluster = self._layer(did, layer, size)
            if not np.count_nonzero(stamps := every_stamp.take(pieces, 0)):
                continue
            clusters = every_cluster.take(pieces, 0)
            racing = _is_unknown(stamps, clusters, who)
            if unchanged:
                racing &= ~unchanged()[:, None] | (stamps >> AGENT_SHIFT >= who.clocks.warps)
            for first in map(tuple, np.argwhere(racing)[:1]):
                stamp, cluster = int(stamps[first]), int(clusters[first])
                lacks_fence = who.unfenced is not None and bool(
                    stamp <= who.clocks.of_cluster(cluster, who.unfenced)[stamp >> AGENT_SHIFT]
                )
                raise RaceError(
                    first[0] * (who.unfenced is None), stamp, cluster, did, lacks_fence=lacks_fence
                )

    def _add(self, did: str, pieces: np.ndarray, size: int, who: Accessor) -> None:
        """Each goes over the first entry that it is ordered after."""
        left = np.ones(len(pieces), bool)
        own = np.broadcast_to(who.stamps, (len(pieces), 1))
        for layer in range(_MAX_LAYERS):
            self._layers[did] = max(self._layers[did], layer + 1)
            stamps, clusters = self._layer(did, layer, size)
            taken = _is_unknown(stamps[pieces], clusters[pieces], who).any(1)
            here = left if layer == _MAX_LAYERS - 1 else left & ~taken
            stamps[pieces[here]], clusters[pieces[here]] = own[here], who.clocks.number
            left &= (stamps[pieces, :1] != own)[:, 0] | taken  # Another warp's may have won.
            if not left.any():
                return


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
