"""Accumulates dQ in the backward kernel that holds keys, as FlashAttention-3 does.

The two consumers pool their dS in shared memory, and each multiplies out half of the step's dQ.
A spare warp of the producer adds that half to an f32 array, by TMA. A semaphore for each half
counts the tiles of keys that have added to it, and a tile waits for its `Scheduler.turn`. So the
order of the sum is fixed. A `TicketQueue` makes sure that the tiles waited for are running.
"""

import functools
from collections.abc import Mapping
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
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import indexing, inline_ptx, tile_ops
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref, Semaphores
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._ops.attention.definitions import Named
from cubek_jax._ops.attention.fused import block_table
from cubek_jax._ops.attention.fused.consumer import Parts
from cubek_jax._ops.attention.fused.scheduler import Block, Scheduler
from cubek_jax._ops.attention.planning.arrays import PART
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.planning.specs import DS_SUMS
from cubek_jax._ops.attention.problem import BAND
from cubek_jax._runtime.frontend.arguments import broadcast

# This orders a thread's accesses to device memory with its TMA copies, either way round.
_FENCE = "fence.proxy.async.global;"

type Refs = Mapping[str, Ref]


class DqExchange(Part):
    geometry: Geometry
    ds: Ref  # This holds two steps' dS^T, so that one barrier a step is enough, or its two parts.
    pooled: Ref
    subtiles: Ref  # Each consumer's half of dQ leaves through these,
    sums: Ref  # and any sums of dS through these,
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
            sums=tma.allocate(backend.buffers[DS_SUMS]) if geometry.spec.per_query else None,
            full=plgpu.Barrier(num_barriers=geometry.consumers),
            empty=plgpu.Barrier(num_barriers=geometry.consumers),
            turns=Semaphores(halves(geometry)),
        )

    @property
    def _has_one_stage(self) -> bool:
        return self.geometry.problem.weight_parts > 1

    def begin(self, consumer: Consumer) -> None:
        """Zeroes K past the key length, since a weight of zero does not cancel a NaN."""
        geometry = self.geometry
        if geometry.problem.has("key_lengths"):
            scheduler = consumer.scheduler
            at = scheduler.stacked("key_lengths", consumer.position)
            length = jnp.maximum(scheduler.operands["key_lengths"][at or ...], 0)
            filled = jnp.clip(length - consumer.tile_at(consumer.position) * DQ_PART, 0, DQ_PART)
            (keys,) = consumer.own_parts("key")
            tma.zero_rows_from(keys, filled, geometry.swizzle(geometry.operands["key"].view))
            plgpu.commit_smem()
        self.release()

    def share(self, consumer: Consumer, step: Index, ds: Parts) -> None:
        if self._has_one_stage:
            plgpu.barrier_wait(self.pooled)
        for smem, part in zip(self._parts(step), ds, strict=True):
            tma.operand_part(smem, 0, consumer.warpgroup, len(part), False)[...] = part
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.pooled)

    def operands(self, consumer: Consumer, step: Index) -> tuple[Parts, Parts]:
        """Waits for all of dS, and returns the slices of dS and K for this consumer's half."""
        plgpu.barrier_wait(self.pooled)
        zero = varying_zero(step)
        down, across = self._place(consumer.warpgroup)
        keys = consumer.shared.stage("key", zero)
        ds = [tma.operand_part(x, 0, down, DQ_PART, True) for x in self._parts(step)]
        return ds, [tma.operand_part(keys, 1, across, DQ_PART, False)]

    def to_sum(self, consumer: Consumer, step: Index) -> Parts:
        """Returns the part of dS whose rows this consumer sums. Call `operands` first."""
        (ds,), (down, across) = self._parts(step), self._place(consumer.warpgroup)
        own = tma.operand_part(ds, 0, across, ds.shape[0] // self.geometry.size(PART), False)
        return [tma.operand_part(own, 0, down, DQ_PART, True)]

    def release(self) -> None:
        """Says that this consumer's matmul has read dS, if the next step must wait for that."""
        if self._has_one_stage:
            plgpu.barrier_arrive(self.pooled)

    def _parts(self, step: Index) -> list[Ref]:
        if self._has_one_stage:
            zero = varying_zero(step)
            return [self.ds.at[zero], self.ds.at[zero + 1]]
        return [self.ds.at[indexing.divide(step, 2)[1]]]

    def send(self, consumer: Consumer, dq: jax.Array, sums: jax.Array | None = None) -> None:
        half = consumer.warpgroup
        plgpu.barrier_wait(self.empty.at[half])
        for number, subtile in enumerate(tile_ops.cut(dq, 1, self.subtiles.shape[-1])):
            self._subtile(half, number)[...] = subtile
        if sums is not None:
            pallas.store(self.sums.at[half], lax.reduce_sum(sums, [1]))
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.full.at[half])

    def finish(self) -> None:
        """Waits until the other consumer has read K, since dK is stored from K's buffer."""
        if not self._has_one_stage:
            plgpu.barrier_arrive(self.pooled)
        plgpu.barrier_wait(self.pooled)

    def produce(self, producer: Producer, results: Refs, assignment: Assignment) -> Index:
        """Runs the producer: warp 0 loads, and warps 1 and 2 each add one consumer's half of dQ."""
        geometry, scheduler = self.geometry, producer.scheduler

        def load() -> None:
            producer.load(assignment)

        def add_all(half: Index) -> None:
            plgpu.barrier_arrive(self.empty.at[half])
            add = functools.partial(self._add, scheduler, results, half)
            scheduler.for_each_block(scheduler.locate(assignment.tile), add, (jnp.int32(0), None))

        @plgpu.warp_map
        def _(warp: Index) -> None:
            pl.when(warp == 0)(load)
            pl.when((warp > 0) & (warp <= geometry.consumers))(lambda: add_all(warp - 1))

        return assignment.steps_before  # A block has no second tile.

    def _add(self, scheduler: Scheduler, results: Refs, half: Index, block: Block, _: None) -> None:
        geometry, position, number = self.geometry, block.work.position, block.number
        for axis in geometry.stack:
            stride = geometry.extent(geometry.stack.partition(axis)[2])
            number += position[axis] * geometry.tiles("t") * stride
        added, turn = self.turns.at[number * geometry.consumers + half], scheduler.turn(block)
        plgpu.semaphore_wait(added, turn, decrement=False, memory_scope="gpu")
        plgpu.barrier_wait(self.full.at[half])
        inline_ptx.issue(_FENCE)
        copy = functools.partial(self._copy, results, position | {"t": block.number}, half)
        # The first tile of keys stores, so nobody has to zero the array.
        lax.cond(turn == 0, functools.partial(copy, None), functools.partial(copy, "add"))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(self.empty.at[half])
        plgpu.wait_smem_to_gmem(0)
        inline_ptx.issue(_FENCE)
        plgpu.semaphore_signal(added, memory_scope="gpu")

    def _copy(
        self, results: Refs, position: Position, half: Index, reduction: Literal["add"] | None
    ) -> None:
        geometry, width, (down, across) = self.geometry, self.subtiles.shape[-1], self._place(half)
        row = position["t"] * (geometry.block("t") // DQ_PART) + down
        for number in range(count := DQ_PART // width):
            sides = {"t": (row, DQ_PART), "d": (across * count + number, width)}
            parts = [sides.get(x) or (position[x], None) for x in geometry.results["dq"].view]
            gmem = tma.window(results["dq"], parts, tiled=False)
            plgpu.copy_smem_to_gmem(self._subtile(half, number), gmem, reduction_op=reduction)
        if self.sums is not None:
            stack = ((position[x], None) for x in geometry.stack)
            gmem = tma.window(
                results[DS_SUMS], [(across, None), *stack, (row, DQ_PART)], tiled=False
            )
            plgpu.copy_smem_to_gmem(self.sums.at[half], gmem, reduction_op=reduction)

    def _subtile(self, half: Index, number: int) -> Ref:
        return self.subtiles.at[half * (DQ_PART // self.subtiles.shape[-1]) + number]

    def _place(self, half: Index) -> tuple[Index, Index]:
        """Returns the index of a half of dQ along the queries, and along the head dim."""
        return (half, 0) if self.geometry.block("t") > DQ_PART else (0, half)


def zero_unvisited(geometry: Geometry, arrays: Named, written: Named) -> Named:
    """Zeroes the blocks of dQ that no tile wrote. XLA fuses this into the cast that follows."""
    left, right = geometry.problem.window
    if (
        left is None
        and (right or 0) >= 0
        and not (geometry.has_table or any(map(geometry.problem.has, BAND)))
    ):
        return written
    unseen = ~jnp.repeat(block_table.visited(geometry, arrays), geometry.block("t"), -1)
    axes = "".join(geometry.mask_stack) + "t"

    def zeroed(name: str) -> jax.Array:
        x, view = written[name], "".join(geometry.results[name].view)
        rows = unseen[..., : x.shape[view.index("t")]]
        return tile_ops.mask(x, broadcast(rows, axes, view, x.shape), 0)

    return {**written, **{name: zeroed(name) for name in ("dq", *geometry.spec.per_query)}}
