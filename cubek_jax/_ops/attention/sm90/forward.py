"""The forward pass of FlashAttention-3: an online softmax between two matmuls.

Two consumers play ping-pong. While one computes its softmax, the other has the tensor cores.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill
from cubek_jax._kernels.sm90.online_softmax import TILE, OnlineSoftmax, along_rows, as_stored
from cubek_jax._kernels.sm90.pipeline import ping_pong
from cubek_jax._ops.attention import definitions, remainder
from cubek_jax._ops.attention.sm90 import epilogue
from cubek_jax._ops.attention.sm90.scheduler import Block, Vectors, WorkTile
from cubek_jax._ops.attention.sm90.scores import ScoreTile
from cubek_jax._ops.attention.sm90.shared import Consumer

type State = tuple[OnlineSoftmax, jax.Array]  # The rows' statistics, and O before it is normalised.


def consume(consumer: Consumer) -> None:
    geometry, problem, position = consumer.geometry, consumer.geometry.problem, consumer.position
    o = fill(geometry.accumulator_shape("out"), 0, jnp.float32, TILE)
    softmax = OnlineSoftmax.start(len(o), sums_rounded=problem.has_remainder)
    step, begin = functools.partial(_step, consumer), functools.partial(_begin, consumer)
    softmax, o = consumer.scheduler.for_each_block(position, step, (softmax, o), begin)
    _ping_pong(consumer, only_warpgroup=0)

    scale = definitions.scale_of(problem, consumer.scheduler.scalars(position))
    softmax_scale, is_fused = (
        definitions.softmax_scale_of(problem, scale),
        not problem.scores_are_logits,
    )
    reciprocal, log_row_sum = softmax.finish(softmax_scale, problem.dtype, is_fused=is_fused)
    out = o * along_rows(reciprocal, o.shape)  # O = O / l
    epilogue.store_matrix(consumer, "out", out)
    if problem.has_remainder:
        precise = o * along_rows(softmax.rounded_reciprocal(), o.shape)
        rest = remainder.between(as_stored(out, geometry.results["out"].dtype), precise)
        epilogue.store_matrix(consumer, "remainder", rest, after="out")
    epilogue.store_vector(consumer, "row_max", softmax.row_max)  # L = m + log(l), in two parts
    epilogue.store_vector(consumer, "log_row_sum", log_row_sum)


def _begin(consumer: Consumer, work: WorkTile) -> Vectors:
    vectors = consumer.load_row_vectors(work)
    consumer.shared.pipeline("query").consumer_wait(0)
    consumer.shared.pipeline("key").consumer_wait_if(work.blocks.start < work.blocks.stop, 0)
    _ping_pong(consumer, only_warpgroup=1)
    return vectors


def _step(consumer: Consumer, block: Block, state: State) -> State:
    (softmax, o), problem = state, consumer.geometry.problem
    s = _q_times_k(consumer, block)  # S = Q K^T
    tile = ScoreTile(consumer, block)
    s, _ = tile.modify(s)
    s = tile.mask(s, -jnp.inf)  # The causal mask, and every other.
    tile.release()
    # m' = max(m, rowmax(S)),  P = exp(S - m'),  alpha = exp(m - m'),  l = alpha l + rowsum(P)
    is_fused = not problem.scores_are_logits
    softmax, p, alpha = softmax.update(s, tile.softmax_scale, problem.dtype, is_fused=is_fused)
    o *= along_rows(alpha, o.shape)
    # Without the barrier the compiler moves this arithmetic into the turn on the tensor cores.
    softmax, p, o = lax.optimization_barrier((softmax, p, o))
    return softmax, _add_p_times_v(consumer, block, p, o)  # O = alpha O + P V


def _q_times_k(consumer: Consumer, block: Block) -> jax.Array:
    """K has arrived: the step before waited for it, in its last matmul's shadow."""
    shared = consumer.shared

    def multiply(s: Ref) -> jax.Array:
        k = shared.buffers["key"].at[shared.pipeline("key").stage(block.step)]
        plgpu.wgmma(s, consumer.own_rows("query"), k.transpose((1, 0)))
        _ping_pong(consumer)
        consumer.release_after_wgmma(["key"], block)
        return plgpu.wgmma_accumulator_load(s, wait_n=None)

    return pl.run_scoped(multiply, plgpu.ACC(consumer.geometry.warpgroup_tile, jnp.float32))


def _add_p_times_v(consumer: Consumer, block: Block, p: jax.Array, o: jax.Array) -> jax.Array:
    shared = consumer.shared
    v = shared.buffers["value"].at[shared.pipeline("value").consumer_wait(block.step)]
    _ping_pong(consumer)

    def add(o: Ref) -> None:
        plgpu.wgmma(o, p, v)
        has_next = block.number + 1 < block.work.blocks.stop
        shared.pipeline("key").consumer_wait_if(has_next, block.step + 1)
        consumer.release_after_wgmma(["value"], block)

    return pl.run_state(add)(plgpu.ACC.init(o))


def _ping_pong(consumer: Consumer, *, only_warpgroup: int | None = None) -> None:
    """An extra turn for one warpgroup at the start puts it half a step behind."""
    if (barrier := consumer.shared.ping_pong_barrier) is not None:
        takes_part = only_warpgroup is None or consumer.warpgroup == only_warpgroup
        pl.when(takes_part)(lambda: ping_pong(barrier))
