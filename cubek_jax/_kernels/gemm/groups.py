"""Schedules the tiles of a matmul whose rows come in groups, with sizes known only at run time.

Tiles keep their usual places. The rows of other groups are either not stored, or are zeros when
they are summed.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index, divide
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.gemm.mainloop import M
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, WorkTile

# Under these keys, a tile's position holds its group's first row and the one after its last.
START, STOP = "start", "stop"


class VisitScheduler(PersistentScheduler):
    """Schedules visits, each one group's rows in one tile of rows, and skips the empty ones."""

    visits: Ref  # [4, visits]: the tile, the group or else -1, `START` and `STOP`.
    groups: str  # This names the groups' axis.

    def for_each(self, visit: Callable[[WorkTile], None]) -> Index:
        def unless_empty(tile: WorkTile) -> None:
            pl.when(tile.position[STOP] > tile.position[START])(lambda: visit(tile))

        return super().for_each(unless_empty)

    def work_tile(self, number: Index, steps_before: Index) -> WorkTile:
        tile = super().work_tile(number, steps_before)
        names = self.sides[M], self.groups, START, STOP
        own = {name: self.visits[at, tile.position[self.sides[M]]] for at, name in enumerate(names)}
        steps = (own[self.groups] >= 0).astype(jnp.int32) * self.k_steps
        return tile._replace(position=tile.position | own, k_steps=steps)


class GroupSumScheduler(PersistentScheduler):
    """Gives a tile only the steps along k that hold any of its group's rows."""

    bounds: Ref  # [2, groups]
    groups: str
    step_k: int

    def work_tile(self, number: Index, steps_before: Index) -> WorkTile:
        tile = super().work_tile(number, steps_before)
        start, stop = (self.bounds[side, tile.position[self.groups]] for side in (0, 1))
        first, last = (divide(x, self.step_k)[0] for x in (start, jnp.maximum(stop - 1, 0)))
        steps = tile_ops.mask(last + 1 - first, stop <= start, 0)
        position = tile.position | {START: start, STOP: stop}
        return tile._replace(position=position, k_start=first, k_steps=steps)
