"""A ring of shared-memory slots that one warpgroup fills and others multiply from."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import budgets
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import divide
from cubek_jax._kernels.common.launch import CLUSTER, WARPGROUP, Index, Ref

type Operands = Callable[[Index], Sequence[tuple[Ref, Ref]]]


def specialise(
    math_warpgroups: int,
    *,
    load: Callable[[], None],
    compute: Callable[[Index], None],
    registers: tuple[int, int] = budgets.LOADER_AND_MATH_REGISTERS,
) -> None:
    """Runs `load` on the last warpgroup, which gives its `registers` to those that `compute`."""
    warpgroup = lax.axis_index(WARPGROUP)

    def loader() -> None:
        plgpu.set_max_registers(registers[0], action="decrease")
        load()

    def mathematician() -> None:
        plgpu.set_max_registers(registers[1], action="increase")
        compute(warpgroup if math_warpgroups > 1 else 0)

    # ptxas honours the register counts only in the two arms of one branch.
    lax.cond(warpgroup == math_warpgroups, loader, mathematician)


def ring_barriers(*, depth: int, copies: int, consumers: int, clustered: bool) -> list[object]:
    """Scratch for a `Ring`. Under multicast a slot is free once the whole cluster has read it."""
    full = plgpu.Barrier(num_arrivals=copies, num_barriers=depth)
    across_cluster = functools.partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER,))
    kind = across_cluster if clustered else plgpu.Barrier
    return [full, kind(num_arrivals=consumers, num_barriers=depth)]


@dataclass(frozen=True)
class Ring:
    """Steps are counted across all of a block's tiles, and step `s` uses slot `s % depth`.

    So the loader is already fetching the next tile while the last one is being stored.
    """

    full: Ref
    free: Ref
    depth: int

    def produce(
        self, first: Index, steps: Index, copy: Callable[[Index, Index, Ref], None]
    ) -> None:
        """Calls `copy(step within the tile, slot, its barrier)` as each slot comes free."""

        @pl.loop(0, steps)
        def _(step: Index) -> None:
            slot = self.await_free(first + step)
            copy(step, slot, self.full.at[slot])

    def await_free(self, step: Index) -> Index:
        """The slot of `step`, once it may be filled."""
        slot = self.slot(step)
        pl.when(step >= self.depth)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot

    def await_full(self, step: Index) -> Index:
        """The slot of `step`, once it may be read."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def await_full_if(self, condition: Any, step: Index) -> None:
        pl.when(condition)(lambda: plgpu.barrier_wait(self.full.at[self.slot(step)]))

    def release_after_loads(self, step: Index) -> None:
        plgpu.commit_smem()  # Orders the threads' loads before TMA's next write to the slot.
        self._release(step)

    def drain(self, total_steps: Index) -> None:
        """Waits for the last releases: a block must not exit while its peer may still signal it."""

        @pl.loop(0, jnp.minimum(total_steps, self.depth))
        def _(slot: Index) -> None:
            plgpu.barrier_wait(self.free.at[slot])

    def multiply(
        self,
        first: Index,
        steps: Index,
        sums: Sequence[jax.ShapeDtypeStruct],
        operands: Operands,
    ) -> list[jax.Array]:
        """For each of `sums`, the sum over `steps` slots of its pair in `operands(slot)`.

        One step's wgmmas stay in flight while the next step's are issued. A slot is released only
        after the wait for the wgmmas that read it. The interpreter cannot check that order, since
        its wgmma is synchronous, so every such release is here or in `release_after_wgmma`.
        """

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                slot = self.await_full(first + step)
                for accumulator, (lhs, rhs) in zip(accumulators, operands(slot), strict=True):
                    plgpu.wgmma(accumulator, lhs, rhs)
                plgpu.wgmma_wait(len(accumulators))
                pl.when(step > 0)(lambda: self._release(first + step - 1))

            release_after_wgmma([self], first + steps - 1)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(accumulate, *(plgpu.ACC(x.shape, x.dtype) for x in sums))

    def multiply_stepwise(
        self, first: Index, steps: Index, sums: Sequence[jax.ShapeDtypeStruct], operands: Operands
    ) -> list[jax.Array]:
        """`multiply` for fp8, which tensor cores sum coarsely: each step is added up in f32."""

        def add_step(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            return list(map(lax.add, totals, self.multiply(first + step, 1, sums, operands)))

        zeros = [tile_ops.fill_zero(x.shape, x.dtype, plgpu.Layout.WGMMA) for x in sums]
        return lax.fori_loop(0, steps, add_step, zeros)

    def fold[C](self, first: Index, steps: Index, read: Callable[[Index, C], C], carry: C) -> C:
        """Passes `carry` through `read(slot, carry)`, for threads that load from the slots."""

        def read_step(step: Index, carry: C) -> C:
            carry = read(self.await_full(first + step), carry)
            self.release_after_loads(first + step)
            return carry

        return lax.fori_loop(0, steps, read_step, carry)

    def _release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(step)])

    def slot(self, step: Index) -> Index:
        return divide(step, self.depth)[1]


def release_after_wgmma(rings: Sequence[Ring], step: Index) -> None:
    """Waits for every wgmma in flight, then frees the slots of `step`."""
    plgpu.wgmma_wait(0)
    for ring in rings:
        ring._release(step)


def take_turns(barrier: Ref) -> None:
    """Two warpgroups meet here, half a step apart, and so swap the tensor cores between them."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
