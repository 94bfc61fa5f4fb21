"""Runs the backward pass of FlashAttention-2 (its Algorithm 2), with every sum in a fixed order.

    D = rowsum(dO * O) - dL                  before the kernels, in `inputs._statistics`
    for each block that is not hidden:       `Scheduler.for_each_block`
        S = Q K^T,  dP = dO V^T              `_recompute`
        P = exp(S - L),  dS = P * (dP - D)
        dV += P^T dO,  dQ += dS K,  dK += dS^T Q

Each kernel in `planning/specs.py` runs the lines that its results need. One that holds keys has the
transposes of S, P, dP and dS, which are what dK and dV take. `DKVQ` runs every line, as the paper
does, and `dq.py` orders its adds to dQ. Where it cannot serve, dQ has a kernel of its own.

Five things differ from the paper. O includes its remainder, and dL is the logsumexp's cotangent.
The mask acts on P and dS, after the exponential. A constant scale multiplies dQ and dK at the end.
Where the weights have two parts, only dQ takes both. Otherwise dS is summed: see `mean_keys.py`.
Dropout drops the same elements of dP and of the P that dV takes.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import WGMMA
from cubek_jax._backends.sm90.attention import row_sums, wgmma
from cubek_jax._backends.sm90.attention.consumer import Consumer
from cubek_jax._backends.sm90.attention.dq import DqExchange
from cubek_jax._backends.sm90.attention.dq_limits import DQ_PART
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import WARPGROUP, Ref
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._ops.attention.fused import gradients
from cubek_jax._ops.attention.fused.consumer import Parts, Tiles, orders, transposed
from cubek_jax._ops.attention.fused.scheduler import Block
from cubek_jax._ops.attention.fused.scores import ScoreTile
from cubek_jax._ops.attention.planning.specs import KernelSpec

type Operands = dict[str, Parts]  # These are one step's operands, in shared memory.


def consume(consumer: Consumer, exchange: DqExchange | None) -> Index:
    """Computes one tile, and returns the count of steps so far."""
    visit = functools.partial(_step, consumer, exchange)
    prepare = functools.partial(exchange.begin, consumer) if exchange else None
    steps, totals = consumer.walk(visit, gradients.zeros(consumer), prepare)
    if exchange:
        exchange.finish()
        # Finding its place again leaves only the tile's number in a register through the loop.
        position = consumer.scheduler.locate(consumer.assignment.tile + varying_zero(steps))
        warpgroup = lax.axis_index(WARPGROUP)
        consumer = dataclasses.replace(consumer, position=position, warpgroup=warpgroup)
    store = functools.partial(gradients.store, consumer, totals)
    if exchange and consumer.geometry.problem.weight_parts > 1:
        # The branch is always taken. Without it, the store's addresses would wait in registers.
        pl.when(varying_zero(steps) == 0)(store)
    else:
        store()
    return steps


def _step(consumer: Consumer, exchange: DqExchange | None, block: Block, totals: Tiles) -> Tiles:
    geometry, operands = consumer.geometry, consumer.wait_for_operands(block)
    s_and_dp = [plgpu.ACC(geometry.warpgroup_tile, jnp.float32)] * (1 + geometry.spec.needs_dp)
    ds, p = pl.run_scoped(functools.partial(_recompute, consumer, block, operands), *s_and_dp)
    if exchange:
        accumulate = functools.partial(_accumulate_all, consumer, exchange, block, operands, p, ds)
        return pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in totals.items()})
    return gradients.accumulate(consumer, block, operands, totals, ds, p)


def _recompute(
    consumer: Consumer, block: Block, operands: Operands, s_acc: Ref, dp_acc: Ref = None
) -> tuple[Any, Any]:
    """Returns dS and P, or None in the place of one that the kernel does not need."""
    geometry, problem, spec = consumer.geometry, consumer.geometry.problem, consumer.geometry.spec
    _multiply(spec, s_acc, operands["query"], operands["key"])  # S = Q K^T
    if dp_acc is not None:
        _multiply(spec, dp_acc, operands["cotangent"], operands["value"])  # dP = dO V^T
    tile = ScoreTile(consumer, block)
    done = [role for role in spec.columns if role not in spec.reread]
    # The exponentials run beside the second matmul, unless a slope would have to be kept.
    overlaps = dp_acc is not None and not (problem.soft_cap or geometry.has_long_score_mod)
    if not overlaps:
        consumer.release(done, block.step)
    in_flight = len(orders(problem.parts, problem.parts)) if overlaps else None
    s, slope = tile.modify(plgpu.wgmma_accumulator_load(s_acc, wait_n=in_flight))
    p = tile.weights(s)
    if overlaps:
        consumer.release(done, block.step)

    dp = None if dp_acc is None else plgpu.wgmma_accumulator_load(dp_acc, wait_n=None)
    return gradients.of_scores(tile, p, dp, slope)


def _accumulate_all(
    consumer: Consumer,
    exchange: DqExchange,
    block: Block,
    operands: Operands,
    p: Any,
    ds: Any,
    accs: Tiles,
) -> None:
    """Issues dV's matmul while dS is shared, then dQ's, then dK's while dQ is sent out."""
    step = block.step

    def with_dq(dq_acc: Ref, sums_acc: Ref = None) -> None:
        if sums_acc is not None:
            wgmma.issue(sums_acc, exchange.to_sum(consumer, step), row_sums.shares(consumer, step))
        wgmma.issue(dq_acc, *pooled)  # dQ = dS K
        wgmma.issue(accs["dk"], ds[:1], operands["query"])  # dK += dS^T Q
        consumer.release(["cotangent"], step, in_flight=1)
        exchange.release()
        done = (x for x in (dq_acc, sums_acc) if x is not None)
        exchange.send(consumer, *(plgpu.wgmma_accumulator_load(x, wait_n=None) for x in done))
        consumer.release(["query"], step)

    wgmma.issue(accs["dv"], p[:1], operands["cotangent"])  # dV += P^T dO
    exchange.share(consumer, step, ds)
    pooled = exchange.operands(consumer, step)
    widths = DQ_PART, *[WGMMA.n_step] * len(consumer.geometry.spec.per_query)
    pl.run_scoped(with_dq, *(plgpu.ACC((DQ_PART, width), jnp.float32) for width in widths))


def _multiply(spec: KernelSpec, product: Ref, of_queries: Parts, of_keys: Parts) -> None:
    rows, columns = (of_keys, of_queries) if spec.holds_keys else (of_queries, of_keys)
    wgmma.issue(product, rows, transposed(columns), is_transposed=spec.holds_keys)
