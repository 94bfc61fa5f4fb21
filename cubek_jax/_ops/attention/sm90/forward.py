"""The forward pass: an online softmax between two matmuls."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.sm90 import pipeline
from cubek_jax._kernels.sm90.online_softmax import TILE, OnlineSoftmax, along_rows, as_stored
from cubek_jax._ops.attention import definitions, remainder
from cubek_jax._ops.attention.sm90 import epilogue
from cubek_jax._ops.attention.sm90.scheduler import Run, Step
from cubek_jax._ops.attention.sm90.scores import Logits, Worker


class _State(NamedTuple):
    softmax: OnlineSoftmax
    out: jax.Array


def compute(worker: Worker) -> None:
    geometry, rings = worker.walk.geometry, worker.walk.refs.rings
    rows, problem = geometry.share[0], geometry.problem

    def begin(run: Run) -> Callable[[Step, _State], _State]:
        row_vectors = worker.row_vectors(run)
        rings["held"].await_full(0)
        rings["first"].await_full_if(run.blocks.start < run.blocks.stop, 0)
        _take_turn(worker, only_warpgroup=1)
        return functools.partial(_step, worker, row_vectors)

    empty = tile_ops.fill_zero((rows, geometry.product_width("out")), jnp.float32, TILE)
    start = _State(OnlineSoftmax.start(rows, sums_rounded=problem.has_remainder), empty)
    softmax, sums = worker.walk.fold(worker.position, begin, start)
    _take_turn(worker, only_warpgroup=0)
    scale = definitions.scale_of(problem, worker.walk.scalars(worker.position))
    reciprocal, log_row_sum = softmax.finish(
        definitions.softmax_scale_of(problem, scale),
        problem.dtype,
        is_fused=not problem.scores_are_logits,
    )
    out = sums * along_rows(reciprocal, sums.shape)
    epilogue.store_matrix(worker, "out", out)
    if problem.has_remainder:
        precise = sums * along_rows(softmax.rounded_reciprocal(), sums.shape)
        rest = remainder.between(as_stored(out, geometry.results["out"].dtype), precise)
        epilogue.store_matrix(worker, "remainder", rest, after="out")
    epilogue.store_vector(worker, "top", softmax.row_max)
    epilogue.store_vector(worker, "log_total", log_row_sum)


def _step(
    worker: Worker, row_vectors: Mapping[str, jax.Array], step: Step, state: _State
) -> _State:
    """While one warpgroup is between its matmuls, the other has the tensor cores."""
    problem, products = worker.walk.geometry.problem, _multiply_keys(worker, step)
    logits = Logits(worker, step, row_vectors)
    (scores,) = logits.masked([logits.scores(products)[0]], -jnp.inf)
    logits.release()
    softmax, weights, alpha = state.softmax.absorb(
        scores, logits.softmax_scale, problem.dtype, is_fused=not problem.scores_are_logits
    )
    out = state.out * along_rows(alpha, state.out.shape)
    # Without the barrier the compiler moves this arithmetic into the turn on the tensor cores.
    softmax, weights, out = lax.optimization_barrier((softmax, weights, out))
    return _State(softmax, _add_values(worker, step, weights, out))


def _multiply_keys(worker: Worker, step: Step) -> jax.Array:
    """The keys have arrived: the step before waited for them, in its last matmul's shadow."""
    refs = worker.walk.refs
    ring = refs.rings["first"]

    def multiply(products: Ref) -> jax.Array:
        keys = refs.buffers["key"].at[ring.slot(step.number)]
        plgpu.wgmma(products, worker.own_rows(refs.buffers["query"].at[0]), keys.transpose((1, 0)))
        _take_turn(worker)
        pipeline.release_after_wgmma([ring], step.number)
        return plgpu.wgmma_accumulator_load(products, wait_n=None)

    return pl.run_scoped(multiply, plgpu.ACC(worker.walk.geometry.share, jnp.float32))


def _add_values(worker: Worker, step: Step, weights: jax.Array, out: jax.Array) -> jax.Array:
    refs = worker.walk.refs
    values = refs.buffers["value"].at[refs.rings["second"].await_full(step.number)]
    _take_turn(worker)

    def add(out: Ref) -> None:
        plgpu.wgmma(out, weights, values)
        refs.rings["first"].await_full_if(step.block + 1 < step.run.blocks.stop, step.number + 1)
        pipeline.release_after_wgmma([refs.rings["second"]], step.number)

    return pl.run_state(add)(plgpu.ACC.init(out))


def _take_turn(worker: Worker, *, only_warpgroup: int | None = None) -> None:
    """An extra turn for one warpgroup at the start puts it half a step behind."""
    if (barrier := worker.walk.refs.turn) is not None:
        pl.when(only_warpgroup is None or worker.warpgroup == only_warpgroup)(
            lambda: pipeline.take_turns(barrier)
        )
