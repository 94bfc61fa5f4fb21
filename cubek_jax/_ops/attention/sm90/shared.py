"""A thread block's shared memory."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Self

from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import mosaic
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.pipeline import PingPong, Pipeline
from cubek_jax._ops.attention.fused.geometry import Buffer
from cubek_jax._ops.attention.fused.specs import FORWARD
from cubek_jax._ops.attention.sm90.geometry import Geometry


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
