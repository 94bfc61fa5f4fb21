"""The parts of a matmul whose rows come in groups, of sizes that only the kernel learns.

TMA can load a tile only from a multiple of eight rows. So tiles keep their usual places, and the
rows of other groups are either not stored, or are zeroed before they are summed.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index, Position, divide
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, WorkTile
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.conversion import ConvertingMainloop
from cubek_jax._kernels.sm90.epilogue import TmaEpilogue
from cubek_jax._kernels.sm90.mainloop import M, N, Place, WgmmaMainloop

# In a tile's position: its group's first row, and the one after its last.
START, STOP = "start", "stop"


class VisitScheduler(PersistentScheduler):
    """Its grid counts visits, in place of tiles of rows. Those that have no rows are skipped."""

    visits: Ref  # [4, visits]: the tile, the group or else -1, `START` and `STOP`.
    groups: str  # Their axis's name.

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


class GroupRowsEpilogue(TmaEpilogue):
    """Stores only the group's rows. A copy's size is fixed, so each bit of their count has one."""

    def _send(self, at: Position, stage: Ref) -> None:
        (height, width), matrices = self.out.tile, self.out.matrices
        top, columns = at[matrices.rows] * height, tma.span(at[matrices.columns], width)
        first, stop = (jnp.clip(at[bound] - top, 0, height) for bound in (START, STOP))
        count = stop - first

        def copy(size: int, first: Index) -> None:
            gmem = self.out.gmem.at[pl.ds(top + first, size), columns]
            plgpu.copy_smem_to_gmem(stage.at[pl.ds(first, size)], gmem, commit_group=False)

        for bit in reversed(range(min(height, self.out.gmem.shape[0]).bit_length())):
            size = 1 << bit
            pl.when(count & size != 0)(functools.partial(copy, size, first))
            first += count & size
        plgpu.commit_smem_to_gmem_group()


class GroupSumScheduler(PersistentScheduler):
    """A tile takes the steps that have any of its group's rows."""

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


class GroupSumMainloop(WgmmaMainloop):
    """Zeroes both operands' rows of other groups, since either may hold a NaN."""

    swizzles: tuple[int, int]
    zeroed: Ref  # A barrier, if two consumers share a stage.
    tile: WorkTile | None = None

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        return WgmmaMainloop.multiply(replace(self, tile=tile), tile, place)

    def wait(self, step: Index, place: Place) -> Index:
        stage, tile, depth = super().wait(step, place), self.tile, self.a.tile[1]
        assert tile
        top = (tile.k_start + step - tile.steps_before) * depth
        first, stop = (jnp.clip(tile.position[bound] - top, 0, depth) for bound in (START, STOP))

        def zero(side: int) -> None:
            smem, swizzle = (self.a, self.b)[side].stage(stage), self.swizzles[side]
            tma.zero_rows_from(smem, 0, swizzle, first)
            tma.zero_rows_from(smem, stop, swizzle)

        @pl.when(stop - first < depth)
        def _() -> None:
            consumer, last = place[M] + place[N], sum(self.consumers) - 2
            pl.when(consumer == 0)(lambda: zero(M))
            pl.when(consumer == last)(lambda: zero(N))
            plgpu.commit_smem()
            if last:
                plgpu.barrier_arrive(self.zeroed)
                plgpu.barrier_wait(self.zeroed)

        return stage


class ConvertingGroupSumMainloop(GroupSumMainloop, ConvertingMainloop):
    """Its steps zero, and then convert."""
