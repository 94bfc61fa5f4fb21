"""The backward pass of FlashAttention-2 (its Algorithm 2), with every sum in a fixed order.

    D = rowsum(dO * O) - dL                  before the kernels, in `kernel._statistics`
    for each block that is not hidden:       `Scheduler.for_each_block`
        S = Q K^T,  dP = dO V^T              `_recompute`
        P = exp(S - L),  dS = P * (dP - D)
        dV += P^T dO,  dQ += dS K,  dK += dS^T Q      `_accumulate`

Each kernel in `specs.py` runs the lines that its results need. One that holds keys has the
transposes of S, P, dP and dS, which are what dK and dV take. `DKVQ` runs every line, as the paper
does, and `dq.py` orders its adds to dQ. Where it cannot serve, dQ has a kernel of its own.

Four things differ from the paper. O includes its remainder, and dL is the logsumexp's cotangent.
The mask acts on P and dS, after the exponential. A constant scale multiplies dQ and dK at the end.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.exponentials import LOG2_E
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill, varying_zero
from cubek_jax._kernels.sm90.online_softmax import TILE
from cubek_jax._ops.attention.sm90 import epilogue
from cubek_jax._ops.attention.sm90.dq import DqExchange
from cubek_jax._ops.attention.sm90.geometry import DQ_PART
from cubek_jax._ops.attention.sm90.scheduler import Block
from cubek_jax._ops.attention.sm90.scores import ScoreTile
from cubek_jax._ops.attention.sm90.shared import Consumer
from cubek_jax._ops.attention.sm90.specs import DBIAS, DBIAS_PER_KEY, KernelSpec

type Tiles = dict[str, Any]  # By the name of a result.


class Operands(NamedTuple):
    """One step's, in shared memory. A kernel for dV alone has no V."""

    q: Ref
    k: Ref
    v: Ref
    do: Ref


def consume(consumer: Consumer, exchange: DqExchange | None) -> Index:
    """Computes one tile, and returns the count of steps so far."""
    geometry, spec = consumer.geometry, consumer.geometry.spec
    consumer.wait_for_rows()
    zeros = {x: fill(geometry.accumulator_shape(x), 0, jnp.float32, TILE) for x in spec.results}
    steps, gradients = consumer.scheduler.for_each_block(
        consumer.position,
        functools.partial(_step, consumer, exchange),
        (consumer.assignment.steps_before, zeros),
        consumer.load_row_vectors,
    )
    if exchange:
        exchange.finish()
    for name, gradient in gradients.items():
        if spec.is_scaled and name != "dv" and geometry.problem.scale:
            gradient *= geometry.problem.scale  # Once, and not in every dS.
        if spec is DBIAS_PER_KEY:
            epilogue.store_vector(consumer, name, lax.reduce_sum(gradient, [1]))
        else:
            epilogue.store_matrix(consumer, name, gradient)
    return steps


def _step(consumer: Consumer, exchange: DqExchange | None, block: Block, totals: Tiles) -> Tiles:
    geometry, operands = consumer.geometry, _wait_for_operands(consumer, block)
    s_and_dp = [plgpu.ACC(geometry.warpgroup_tile, jnp.float32)] * (1 + geometry.spec.needs_dp)
    ds, p = pl.run_scoped(functools.partial(_recompute, consumer, block, operands), *s_and_dp)
    if "dbias" in totals:
        return {"dbias": totals["dbias"] + ds}
    accumulate = functools.partial(_accumulate, consumer, block, operands, p, ds)
    if exchange:
        accumulate = functools.partial(_accumulate_all, consumer, exchange, block, operands, p, ds)
    return pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in totals.items()})


def _recompute(
    consumer: Consumer, block: Block, operands: Operands, s_acc: Ref, dp_acc: Ref = None
) -> tuple[Any, Any]:
    """dS and P, or None for one that the kernel does not need."""
    problem, spec, (q, k, v, do) = consumer.geometry.problem, consumer.geometry.spec, operands
    _multiply(spec, s_acc, q, k)  # S = Q K^T
    if dp_acc is not None:
        _multiply(spec, dp_acc, do, v)  # dP = dO V^T
    tile = ScoreTile(consumer, block)
    done = [role for role in spec.columns if role not in spec.reread]
    # The exponentials run beside the second matmul, unless a cap's slope would have to be kept.
    overlaps = dp_acc is not None and not problem.soft_cap
    if not overlaps:
        consumer.release_after_wgmma(done, block.step)
    s, pullback = tile.modify(plgpu.wgmma_accumulator_load(s_acc, wait_n=1 if overlaps else None))
    s -= tile.read("row_max")  # L is kept in two parts, as `problem.RESIDUALS` explains.
    p = lax.exp2(s * (tile.softmax_scale * LOG2_E) - tile.read("log2_row_sum"))  # P = exp(S - L)
    if overlaps:
        consumer.release_after_wgmma(done, block.step)

    ds = None
    if dp_acc is not None:
        dp = plgpu.wgmma_accumulator_load(dp_acc, wait_n=None)
        ds = (dp - tile.read("delta")) * p  # dS = P * (dP - D)
        if "dbias" not in spec.results:
            ds = pullback(ds)
            if spec.is_scaled and not problem.scale:  # A traced scale may change between matrices.
                ds *= tile.scale
            ds = ds.astype(problem.dtype)
    # The causal mask, and every other. It comes last, so no NaN from a hidden logit is left.
    masked = tile.mask((ds, p.astype(problem.dtype) if "dv" in spec.results else None), 0)
    tile.release()
    return masked


def _accumulate(
    consumer: Consumer, block: Block, operands: Operands, p: Any, ds: Any, accs: Tiles
) -> None:
    if "dq" in accs:
        plgpu.wgmma(accs["dq"], ds, operands.k)  # dQ += dS K
    if "dk" in accs:
        plgpu.wgmma(accs["dk"], ds, operands.q)  # dK += dS^T Q
    if "dv" in accs:
        plgpu.wgmma(accs["dv"], p, operands.do)  # dV += P^T dO
    consumer.release_after_wgmma(consumer.geometry.spec.reread, block.step)


def _accumulate_all(
    consumer: Consumer,
    exchange: DqExchange,
    block: Block,
    operands: Operands,
    p: Any,
    ds: Any,
    accs: Tiles,
) -> None:
    """dV's matmul runs while dS goes to the other consumer, and dK's while dQ leaves."""

    def with_dq(dq_acc: Ref) -> None:
        plgpu.wgmma(dq_acc, *pooled)  # dQ = dS K
        plgpu.wgmma(accs["dk"], ds, operands.q)  # dK += dS^T Q
        consumer.release_after_wgmma(["cotangent"], block.step, in_flight=1)
        exchange.send(consumer, block.step, plgpu.wgmma_accumulator_load(dq_acc, wait_n=None))
        consumer.release_after_wgmma(["query"], block.step)

    plgpu.wgmma(accs["dv"], p, operands.do)  # dV += P^T dO
    exchange.share(consumer, block.step, ds)
    pooled = exchange.operands(consumer, block.step)
    pl.run_scoped(with_dq, plgpu.ACC((DQ_PART, DQ_PART), jnp.float32))


def _multiply(spec: KernelSpec, product: Ref, of_queries: Ref, of_keys: Ref) -> None:
    rows, columns = (of_keys, of_queries) if spec.holds_keys else (of_queries, of_keys)
    plgpu.wgmma(product, rows, columns.transpose((1, 0)))


def _wait_for_operands(consumer: Consumer, block: Block) -> Operands:
    shared, spec = consumer.shared, consumer.geometry.spec
    zero, pipelines = varying_zero(block.step), map(shared.pipeline, spec.columns)
    stages = [x.consumer_wait(block.step) + (zero if x.stages == 1 else 0) for x in pipelines]
    tiles = {role: shared.stage(role, at) for role, at in zip(spec.columns, stages, strict=True)}
    # The rows of `DBIAS` arrive with its columns.
    row_stages = stages if spec is DBIAS else [consumer.row_stage + zero] * 2
    tiles |= {x: consumer.own_rows(x, at) for x, at in zip(spec.rows, row_stages, strict=False)}
    return Operands(*map(tiles.get, ("query", "key", "value", "cotangent")))
