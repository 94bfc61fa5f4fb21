"""A thread block's shared memory, and a consumer's view of it."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import SM90, mosaic
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.online_softmax import PER_ROW
from cubek_jax._kernels.sm90.pipeline import PingPong, Pipeline, release_after_wgmma
from cubek_jax._kernels.sm90.tile_queue import Assignment
from cubek_jax._ops.attention.sm90.geometry import Buffer, Geometry
from cubek_jax._ops.attention.sm90.layouts import STATISTICS
from cubek_jax._ops.attention.sm90.scheduler import Scheduler, Vectors, WorkTile
from cubek_jax._ops.attention.sm90.specs import FORWARD


class SharedStorage(Part):
    buffers: Mapping[str, Ref]  # Each operand's stages.
    subtiles: Mapping[str, Ref]  # Each result's, for each consumer.
    pipelines: Mapping[tuple[str, ...], Pipeline]
    tail_barrier: Ref  # The producer waits here for a block whose tail it must zero.
    ping_pong: PingPong | None
    geometry: Geometry

    @classmethod
    def create(cls, geometry: Geometry) -> Self:
        def allocated(buffer: Buffer, *stages: int, tiled: bool) -> object:
            if buffer.has_ragged_rows and buffer.swizzle:
                return tma.any_rows_buffer((*stages, *buffer.shape), buffer.dtype, buffer.swizzle)
            return tma.buffer((*stages, *buffer.shape), buffer.dtype, buffer.swizzle, tiled=tiled)

        def arrivals(role: str) -> int:
            return 1 if role in geometry.widened else geometry.copies(role)

        tails = [role for role in geometry.zeroed_tail if role not in geometry.widened]
        consumers, pipelines = geometry.consumers, geometry.pipelines.items()
        plays_ping_pong = geometry.spec is FORWARD and consumers == 2
        return cls(
            buffers={
                role: allocated(
                    geometry.buffers[role], stages * geometry.buffers[role].parts, tiled=True
                )
                for roles, stages in pipelines
                for role in roles
            },
            subtiles={
                name: allocated(subtile, consumers, mosaic.STORE_STAGES, tiled=False)
                for name, subtile in geometry.subtiles.items()
            },
            pipelines=OrderedDict(  # Addressing the first barriers takes an instruction less.
                (
                    roles,
                    Pipeline.create(
                        stages=stages, copies=sum(map(arrivals, roles)), consumers=consumers
                    ),
                )
                for roles, stages in pipelines
            ),
            tail_barrier=plgpu.Barrier(num_arrivals=arrivals(tails[0])) if tails else None,
            ping_pong=PingPong.create() if plays_ping_pong else None,
            geometry=geometry,
        )

    def stage(self, role: str, stage: Index) -> Ref:
        return tma.as_read(self.buffers[role]).at[stage]

    def stage_to_copy(self, role: str, stage: Index) -> Ref:
        return tma.as_copied(self.buffers[role]).at[stage]

    def parts(self, role: str, stage: Index) -> list[Ref]:
        return [self.stage(role, at) for at in self._places(role, stage)]

    def parts_to_copy(self, role: str, stage: Index) -> list[Ref]:
        return [self.stage_to_copy(role, at) for at in self._places(role, stage)]

    def _places(self, role: str, stage: Index) -> list[Index]:
        count = self.geometry.buffers[role].parts
        return [stage * count + part for part in range(count)] if count > 1 else [stage]

    def pipeline(self, role: str) -> Pipeline:
        return next(each for roles, each in self.pipelines.items() if role in roles)


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that multiplies. It has 64 of its thread block's rows."""

    geometry: Geometry
    scheduler: Scheduler
    shared: SharedStorage
    results: Mapping[str, Ref]
    warpgroup: Index
    position: Position
    assignment: Assignment

    @property
    def tile(self) -> Index:
        """Its rows' number, counted in warpgroups."""
        return self.tile_at(self.position)

    def tile_at(self, position: Position) -> Index:
        return position[self.geometry.rows] * self.geometry.consumers + self.warpgroup

    def rows_at(self, position: Position) -> pl.Slice:
        return pl.ds(self.tile_at(position) * SM90.mma_m, SM90.mma_m)

    @property
    def row_stage(self) -> Index:
        """That of the row operands, which stay for the whole tile."""
        return self.shared.pipelines[self.geometry.spec.rows].stage(self.assignment.wave)

    def wait_for_rows(self) -> None:
        if pipeline := self.shared.pipelines.get(self.geometry.spec.rows):
            pipeline.consumer_wait(self.assignment.wave)

    def release_rows(self) -> None:
        """Results leave through their buffers, so this comes after the epilogue."""
        if self.geometry.blocks < self.geometry.work_tiles:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            if "query" not in self.geometry.moved_by_threads:
                pipeline = self.shared.pipelines[self.geometry.spec.rows]
                pipeline.release_after_loads(self.assignment.wave)

    def own_rows(self, role: str, stage: Index = None, *, transposed: bool = False) -> Ref:
        smem = self.shared.stage(role, self.row_stage if stage is None else stage)
        return tma.operand_part(smem, 0, self.warpgroup, SM90.mma_m, transposed)

    def own_parts(self, role: str, stage: Index = None) -> list[Ref]:
        parts = self.shared.parts(role, self.row_stage if stage is None else stage)
        return [tma.operand_part(x, 0, self.warpgroup, SM90.mma_m, False) for x in parts]

    def release_after_wgmma(self, roles: Iterable[str], step: Index, *, in_flight: int = 0) -> None:
        pipelines = [self.shared.pipeline(role) for role in roles]
        release_after_wgmma(pipelines, step, in_flight=in_flight)

    def load_row_vectors(self, work: WorkTile) -> Vectors:
        """What varies along the rows alone stays in registers through the loop."""
        geometry, vectors = self.geometry, {}
        for role, array in geometry.operands.items():
            if role not in (*geometry.buffers, "sinks") and geometry.sides(array.view):
                for name in STATISTICS if role == "statistics" else [role]:
                    vectors[name] = self.load_row_vector(work, name)
        return vectors

    def load_row_vector(self, work: WorkTile, name: str) -> jax.Array:
        role = "statistics" if name in STATISTICS else name
        stack, rows = self.scheduler.stacked(role, work.position), self.rows_at(work.position)
        gmem = self.scheduler.operands[role].at[(*stack, *field_of(name), rows)]
        return plgpu.load(gmem, layout=PER_ROW, optimized=False)


def field_of(name: str) -> tuple[int, ...]:
    """The statistics share one array, so each has an index there."""
    return (STATISTICS.index(name),) if name in STATISTICS else ()
