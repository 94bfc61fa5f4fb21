"""The warpgroup that fills an attention kernel's pipelines."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.tile_queue import Assignment
from cubek_jax._ops.attention.sm90.arrays import FIELD
from cubek_jax._ops.attention.sm90.geometry import Geometry
from cubek_jax._ops.attention.sm90.scheduler import Block, Scheduler
from cubek_jax._ops.attention.sm90.shared import SharedStorage


@dataclass(frozen=True)
class Producer:
    geometry: Geometry
    scheduler: Scheduler
    shared: SharedStorage

    def load(self, assignment: Assignment) -> Index:
        """Loads all that one tile needs, and returns the count of steps so far."""
        position, rows = self.scheduler.locate(assignment.tile), self.geometry.spec.rows
        resident = self.shared.pipelines.get(rows)
        if resident and "query" not in self.geometry.moved_by_threads:
            stage = resident.producer_acquire(assignment.wave)
            for role in rows:
                self._copy(role, position, stage, resident.full.at[stage])
        state = assignment.steps_before, None
        return self.scheduler.for_each_block(position, self._step, state)[0]

    def _step(self, block: Block, _: None) -> None:
        geometry = self.geometry
        position = block.work.position | {geometry.columns: block.number}
        for roles in (roles for roles in geometry.pipelines if roles != geometry.spec.rows):
            pipeline = self.shared.pipelines[roles]
            stage = pipeline.producer_acquire(block.step)
            for role in roles:
                copy = functools.partial(self._copy, role, position, stage)
                if role in geometry.zeroed_tail:
                    self._copy_zeroing_tail(copy, role, block, stage, pipeline.full.at[stage])
                else:
                    copy(pipeline.full.at[stage])

    def _copy(self, role: str, position: Position, stage: Index, barrier: Ref) -> None:
        view, buffer = self.geometry.operands[role].view, self.geometry.buffers[role]
        inner = [axis for axis in view if axis not in tuple(self.geometry.stack)]
        sizes = dict(zip(inner, buffer.shape, strict=True))
        parts = [(0 if x in (FIELD, "d", "e") else position[x], sizes.get(x)) for x in view]
        gmem = tma.window(self.scheduler.operands[role], parts, tiled=bool(buffer.swizzle))
        tma.load(gmem, self.shared.stage_to_copy(role, stage), barrier)

    def _copy_zeroing_tail(
        self, copy: Callable[[Ref], None], role: str, block: Block, stage: Index, full: Ref
    ) -> None:
        """A cache may hold anything past its length, and a weight of zero does not cancel a NaN."""
        smem, view = self.shared.stage(role, stage), self.geometry.operands[role].view
        filled = block.work.band.columns - block.number * smem.shape[0]

        def copy_and_zero() -> None:
            copy(self.shared.tail_barrier)
            plgpu.barrier_wait(self.shared.tail_barrier)
            tma.zero_rows_from(smem, filled, self.geometry.swizzle(view))
            plgpu.commit_smem()
            plgpu.barrier_arrive(full)

        lax.cond(filled < smem.shape[0], copy_and_zero, lambda: copy(full))
