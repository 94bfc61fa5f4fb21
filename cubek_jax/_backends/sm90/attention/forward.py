"""Runs FlashAttention-3's forward pass (its Algorithm 2): an online softmax between two matmuls.

    S = Q K^T,  P = softmax(S)                 for the last block        `_first_step`
    for each block before it that is not hidden:                         `Scheduler.walk`
        issue S = Q K^T,  issue O += P V       with the P of the step before
        P' = softmax(S)                        while P V is still running
        O = alpha O,  P = P'
    O += P V,  O = O / l

Two consumers also play ping-pong: while one computes its softmax, the other issues its matmuls.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90.attention import packed_rows, wgmma
from cubek_jax._backends.sm90.attention.consumer import Consumer
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.online_softmax import OnlineSoftmax, along_rows
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._ops.attention.fused.consumer import Parts, transposed
from cubek_jax._ops.attention.fused.scheduler import Block, WorkTile
from cubek_jax._ops.attention.fused.softmax import Update, nothing, rounded, store, update_softmax


class State(NamedTuple):
    softmax: OnlineSoftmax
    o: jax.Array  # It is not yet normalised, and lacks the last block.
    p: Parts  # These are the weights of the last block, whose V has arrived.


def consume(consumer: Consumer) -> Index:
    """Computes one tile, and returns the count of steps so far."""
    work = consumer.scheduler.work_tile(consumer.position)
    if "query" in consumer.geometry.moved_by_threads:
        packed_rows.load_query(consumer)
    else:
        consumer.wait_for_rows()
    count = work.blocks.stop - work.blocks.start

    def attend() -> None:
        store(consumer, work, *_attend(consumer, work))

    if consumer.geometry.may_see_nothing:  # Each branch stores, so that no zeros wait in registers.
        lax.cond(count > 0, attend, lambda: store(consumer, work, *nothing(consumer)))
    else:
        attend()
    return consumer.assignment.steps_before + count


def _attend(consumer: Consumer, work: WorkTile) -> tuple[OnlineSoftmax, jax.Array]:
    vectors, first = consumer.load_row_vectors(work), consumer.assignment.steps_before
    state = _first_step(consumer, Block(work, work.blocks.stop - 1, first, vectors, True))
    end, (softmax, o, p) = consumer.scheduler.walk(
        work, vectors, functools.partial(_step, consumer), (first + 1, state), skips_last=True
    )
    return softmax, _add_p_times_v(consumer, end - 1, p, o)


def _first_step(consumer: Consumer, block: Block) -> State:
    softmax, o = nothing(consumer)
    _wait_for(consumer, "key", block.step)
    consumer.shared.ping_pong.take_turn(consumer.warpgroup)
    update = update_softmax(consumer, block, softmax, _q_times_k(consumer, block.step))
    softmax, p = rounded(consumer, update)
    _wait_for(consumer, "value", block.step)
    return State(softmax, o, p)


def _step(consumer: Consumer, block: Block, state: State) -> State:
    _wait_for(consumer, "key", block.step)
    consumer.shared.ping_pong.take_turn(consumer.warpgroup)
    backend = consumer.shared.backend
    overlaps = backend.overlaps_softmax and backend.device.can.set_accumulators
    update, o = (_overlapped if overlaps else _serial)(consumer, block, state)
    (softmax, p), alpha = rounded(consumer, update), update[-1]
    # Without the barrier the compiler moves this arithmetic into the turn on the tensor cores.
    return State(softmax, *lax.optimization_barrier((o * along_rows(alpha, o.shape), p)))


def _overlapped(consumer: Consumer, block: Block, state: State) -> tuple[Update, jax.Array]:
    def multiply(s_acc: Ref, o_acc: Ref) -> tuple[Update, jax.Array]:
        o_acc[...] = state.o
        _issue_q_times_k(consumer, block.step, s_acc)
        wgmma.issue(o_acc, state.p, _operand(consumer, "value", block.step - 1))
        consumer.shared.ping_pong.pass_turn(consumer.warpgroup)
        consumer.release(["key"], block.step, in_flight=1)
        s = plgpu.wgmma_accumulator_load(s_acc, wait_n=None)
        # LLVM would move the exponentials past the wait for P V, but for the barrier. So would
        # ptxas, but for the branch in the wait for the next V.
        softmax, p, alpha = update_softmax(consumer, block, state.softmax, s)
        p, row_sums = lax.optimization_barrier((p, softmax.row_sums))
        update = softmax._replace(row_sums=row_sums), p, alpha
        _wait_for(consumer, "value", block.step)
        consumer.release(["value"], block.step - 1)
        return update, plgpu.wgmma_accumulator_load(o_acc, wait_n=None)

    shapes: Any = consumer.geometry.warpgroup_tile, state.o.shape
    return pl.run_scoped(multiply, *(plgpu.ACC(x, jnp.float32) for x in shapes))


def _serial(consumer: Consumer, block: Block, state: State) -> tuple[Update, jax.Array]:
    """Finishes P V before it starts on S, for steps so large that S must take P's registers."""
    o = _add_p_times_v(consumer, block.step - 1, state.p, state.o)
    update = update_softmax(consumer, block, state.softmax, _q_times_k(consumer, block.step))
    _wait_for(consumer, "value", block.step)
    return update, o


def _issue_q_times_k(consumer: Consumer, step: Index, s_acc: Ref) -> None:
    k = _operand(consumer, "key", step)
    q = consumer.own_parts("query", consumer.row_stage + _unhoisted(consumer, step))
    wgmma.issue(s_acc, q, transposed(k))


def _operand(consumer: Consumer, role: str, step: Index) -> Parts:
    stage = consumer.shared.pipeline(role).stage(step)
    return consumer.shared.parts(role, stage + _unhoisted(consumer, step))


def _unhoisted(consumer: Consumer, step: Index) -> Index:
    """Returns a zero that stops f32's many descriptors from being hoisted into registers."""
    return varying_zero(step) if consumer.geometry.problem.parts > 1 else 0


def _wait_for(consumer: Consumer, role: str, step: Index) -> None:
    """Waits for an operand. Call it before allocating S, or ptxas writes out S's initial zeros."""
    consumer.shared.pipeline(role).consumer_wait(step)


def _q_times_k(consumer: Consumer, step: Index) -> jax.Array:
    def multiply(s_acc: Ref) -> jax.Array:
        _issue_q_times_k(consumer, step, s_acc)
        consumer.shared.ping_pong.pass_turn(consumer.warpgroup)
        consumer.release(["key"], step)
        return plgpu.wgmma_accumulator_load(s_acc, wait_n=None)

    return pl.run_scoped(multiply, plgpu.ACC(consumer.geometry.warpgroup_tile, jnp.float32))


def _add_p_times_v(consumer: Consumer, step: Index, p: Parts, o: jax.Array) -> jax.Array:
    factors = {"out": [(p, _operand(consumer, "value", step))]}
    release = functools.partial(consumer.release, ["value"], step)
    return wgmma.accumulate({"out": o}, factors, release)["out"]
