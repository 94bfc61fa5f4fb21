"""Accumulates dQ in the backward kernel that holds keys, as FlashAttention-3 does.

The two consumers pool their dS in shared memory, and each multiplies out half of the step's dQ.
A spare warp of the producer adds that half to an f32 array, by TMA. A semaphore for each half
counts the tiles of keys that have added to it, and a tile waits for its own number. So the order
of the sum is fixed. A `TicketQueue` makes sure that the tiles waited for are running.
"""

import functools
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._backends.sm90.attention.backend import WgmmaAttention
from cubek_jax._backends.sm90.attention.consumer import Consumer
from cubek_jax._backends.sm90.attention.dq_limits import DQ_PART, halves
from cubek_jax._backends.sm90.attention.producer import Producer
from cubek_jax._backends.sm90.tile_queue import Assignment
from cubek_jax._kernels.common import indexing, inline_ptx, tile_ops
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref, Semaphores
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._ops.attention.fused.scheduler import Block
from cubek_jax._ops.attention.planning.geometry import Geometry

# This orders a thread's accesses to device memory with its TMA copies, either way round.
_FENCE = "fence.proxy.async.global;"


class DqExchange(Part):
    geometry: Geometry
    ds: Ref  # dS^T has two stages, so that one barrier a step is enough.
    pooled: Ref
    subtiles: Ref  # Each consumer's half of dQ leaves through these,
    full: Ref  # with a barrier each way.
    empty: Ref
    turns: Ref

    @classmethod
    def create(cls, backend: WgmmaAttention) -> Self:
        geometry = backend.geometry
        return cls(
            geometry=geometry,
            ds=tma.allocate(backend.buffers["ds"]),
            pooled=plgpu.Barrier(num_arrivals=geometry.consumers),
            subtiles=tma.allocate(backend.buffers["dq"]),
            full=plgpu.Barrier(num_barriers=geometry.consumers),
            empty=plgpu.Barrier(num_barriers=geometry.consumers),
            turns=Semaphores(halves(geometry)),
        )

    def share(self, consumer: Consumer, step: Index, ds: jax.Array) -> None:
        stage = self.ds.at[indexing.divide(step, 2)[1]]
        tma.operand_part(stage, 0, consumer.warpgroup, len(ds), False)[...] = ds
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.pooled)

    def operands(self, consumer: Consumer, step: Index) -> tuple[Ref, Ref]:
        """Waits for all of dS, and returns the slices of dS and K for this consumer's half."""
        plgpu.barrier_wait(self.pooled)
        zero = varying_zero(step)
        down, across = self._place(consumer.warpgroup)
        keys = consumer.shared.stage("key", zero)
        ds = tma.operand_part(self.ds.at[indexing.divide(step, 2)[1]], 0, down, DQ_PART, True)
        return ds, tma.operand_part(keys, 1, across, DQ_PART, False)

    def send(self, consumer: Consumer, step: Index, dq: jax.Array) -> None:
        half = consumer.warpgroup
        plgpu.barrier_wait(self.empty.at[half])
        for number, subtile in enumerate(tile_ops.cut(dq, 1, self.subtiles.shape[-1])):
            self._subtile(half, number)[...] = subtile
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.full.at[half])

    def finish(self) -> None:
        """Waits until the other consumer has read K, since dK is stored from K's buffer."""
        plgpu.barrier_arrive(self.pooled)
        plgpu.barrier_wait(self.pooled)

    def produce(self, producer: Producer, dq: Ref, assignment: Assignment) -> Index:
        """Runs the producer: warp 0 loads, and warps 1 and 2 each add one consumer's half of dQ."""
        geometry, scheduler = self.geometry, producer.scheduler

        def load() -> None:
            producer.load(assignment)

        def add_all(half: Index) -> None:
            plgpu.barrier_arrive(self.empty.at[half])
            add = functools.partial(self._add, dq, half)
            scheduler.for_each_block(scheduler.locate(assignment.tile), add, (jnp.int32(0), None))

        @plgpu.warp_map
        def _(warp: Index) -> None:
            pl.when(warp == 0)(load)
            pl.when((warp > 0) & (warp <= geometry.consumers))(lambda: add_all(warp - 1))

        return assignment.steps_before  # A block has no second tile.

    def _add(self, dq: Ref, half: Index, block: Block, _: None) -> None:
        geometry, position, number = self.geometry, block.work.position, block.number
        for axis in geometry.stack:
            stride = geometry.extent(geometry.stack.partition(axis)[2])
            number += position[axis] * geometry.tiles("t") * stride
        turn, keys = self.turns.at[number * geometry.consumers + half], position["s"]
        plgpu.semaphore_wait(turn, keys, decrement=False, memory_scope="gpu")
        plgpu.barrier_wait(self.full.at[half])
        inline_ptx.issue(_FENCE)
        copy = functools.partial(self._copy, dq, position | {"t": block.number}, half)
        # The first tile of keys stores, so nobody has to zero the array.
        lax.cond(keys == 0, functools.partial(copy, None), functools.partial(copy, "add"))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(self.empty.at[half])
        plgpu.wait_smem_to_gmem(0)
        inline_ptx.issue(_FENCE)
        plgpu.semaphore_signal(turn, memory_scope="gpu")

    def _copy(
        self, dq: Ref, position: Position, half: Index, reduction: Literal["add"] | None
    ) -> None:
        geometry, width, (down, across) = self.geometry, self.subtiles.shape[-1], self._place(half)
        row = position["t"] * (geometry.block("t") // DQ_PART) + down
        for number in range(count := DQ_PART // width):
            sides = {"t": (row, DQ_PART), "d": (across * count + number, width)}
            parts = [sides.get(x) or (position[x], None) for x in geometry.results["dq"].view]
            gmem = tma.window(dq, parts, tiled=False)
            plgpu.copy_smem_to_gmem(self._subtile(half, number), gmem, reduction_op=reduction)

    def _subtile(self, half: Index, number: int) -> Ref:
        return self.subtiles.at[half * (DQ_PART // self.subtiles.shape[-1]) + number]

    def _place(self, half: Index) -> tuple[Index, Index]:
        """Returns the index of a half of dQ along the queries, and along the head dim."""
        return (half, 0) if self.geometry.block("t") > DQ_PART else (0, half)
