"""The backward pass of FlashAttention-2 (its Algorithm 2), without atomics.

    D = rowsum(dO * O)                       before the kernels, in `kernel._statistics`
    for each block that is not hidden:       `Scheduler.for_each_block`
        S = Q K^T,  dP = dO V^T              `_recompute`
        P = exp(S - L),  dS = P * (dP - D)
        dQ += dS K,  dK += dS^T Q,  dV += P^T dO      `_accumulate`

The paper adds to dQ from many thread blocks, in no fixed order. Here dQ has a kernel of its own, so
every run gives the same bits. Each kernel in `specs.py` runs the lines that its results need. One
that holds keys has the transposes of S, P, dP and dS, which are what dK and dV take.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.exponentials import LOG2_E
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill
from cubek_jax._kernels.sm90.online_softmax import TILE
from cubek_jax._ops.attention.sm90 import epilogue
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


def consume(consumer: Consumer) -> None:
    geometry, spec = consumer.geometry, consumer.geometry.spec
    if spec is not DBIAS:
        consumer.shared.pipelines[spec.rows].consumer_wait(0)
    zeros = {x: fill(geometry.accumulator_shape(x), 0, jnp.float32, TILE) for x in spec.results}
    gradients = consumer.scheduler.for_each_block(
        consumer.position, functools.partial(_step, consumer), zeros, consumer.load_row_vectors
    )
    for name, gradient in gradients.items():
        if spec.is_scaled and name != "dv" and geometry.problem.scale:
            gradient *= geometry.problem.scale  # Once, and not in every dS.
        if spec is DBIAS_PER_KEY:
            epilogue.store_vector(consumer, name, lax.reduce_sum(gradient, [1]))
        else:
            epilogue.store_matrix(consumer, name, gradient)


def _step(consumer: Consumer, block: Block, sums: Tiles) -> Tiles:
    geometry, operands = consumer.geometry, _wait_for_operands(consumer, block)
    s_and_dp = [plgpu.ACC(geometry.warpgroup_tile, jnp.float32)] * len(geometry.spec.rows)
    ds, p = pl.run_scoped(functools.partial(_recompute, consumer, block, operands), *s_and_dp)
    if "dbias" in sums:
        return {"dbias": sums["dbias"] + ds}
    accumulate = functools.partial(_accumulate, consumer, block, operands, p, ds)
    return pl.run_state(accumulate)({name: plgpu.ACC.init(x) for name, x in sums.items()})


def _recompute(
    consumer: Consumer, block: Block, operands: Operands, s_sum: Ref, dp_sum: Ref = None
) -> tuple[Any, Any]:
    """dS and P, or None for one that the kernel does not need."""
    problem, spec, (q, k, v, do) = consumer.geometry.problem, consumer.geometry.spec, operands
    _multiply(spec, s_sum, q, k)  # S = Q K^T
    if dp_sum is not None:
        _multiply(spec, dp_sum, do, v)  # dP = dO V^T
    tile = ScoreTile(consumer, block)
    done = [role for role in spec.columns if role not in spec.reread]
    # The exponentials run beside the second matmul, unless a cap's slope would have to be kept.
    overlaps = dp_sum is not None and not problem.soft_cap
    if not overlaps:
        consumer.release_after_wgmma(done, block)
    s, pullback = tile.modify(plgpu.wgmma_accumulator_load(s_sum, wait_n=1 if overlaps else None))
    s -= tile.read("row_max")  # L is kept in two parts, as `problem.RESIDUALS` explains.
    p = lax.exp2(s * (tile.softmax_scale * LOG2_E) - tile.read("log2_row_sum"))  # P = exp(S - L)
    if overlaps:
        consumer.release_after_wgmma(done, block)

    ds = None
    if dp_sum is not None:
        dp = plgpu.wgmma_accumulator_load(dp_sum, wait_n=None)
        ds = (dp - tile.read("delta")) * p  # dS = P * (dP - D)
        if "dbias" not in spec.results:
            ds = pullback(ds)
            if spec.is_scaled and not problem.scale:  # A traced scale may change between matrices.
                ds *= tile.scale
            ds = ds.astype(problem.dtype)
    # The causal mask, and every other. It comes last, so no NaN from a hidden key or value is left.
    masked = tile.mask((ds, p.astype(problem.dtype) if "dv" in spec.results else None), 0)
    tile.release()
    return masked


def _accumulate(
    consumer: Consumer, block: Block, operands: Operands, p: Any, ds: Any, sums: Tiles
) -> None:
    if "dq" in sums:
        plgpu.wgmma(sums["dq"], ds, operands.k)  # dQ += dS K
    if "dk" in sums:
        plgpu.wgmma(sums["dk"], ds, operands.q)  # dK += dS^T Q
    if "dv" in sums:
        plgpu.wgmma(sums["dv"], p, operands.do)  # dV += P^T dO
    consumer.release_after_wgmma(consumer.geometry.spec.reread, block)


def _multiply(spec: KernelSpec, product: Ref, of_queries: Ref, of_keys: Ref) -> None:
    rows, columns = (of_keys, of_queries) if spec.holds_keys else (of_queries, of_keys)
    plgpu.wgmma(product, rows, columns.transpose((1, 0)))


def _wait_for_operands(consumer: Consumer, block: Block) -> Operands:
    shared, spec = consumer.shared, consumer.geometry.spec
    stages = [shared.pipeline(role).consumer_wait(block.step) for role in spec.columns]
    tiles = {
        role: shared.buffers[role].at[at] for role, at in zip(spec.columns, stages, strict=True)
    }
    if spec is not DBIAS:
        # Or the compiler keeps every wgmma's descriptor of the rows in registers, and spills.
        stages = [lax.optimization_barrier(jnp.int32(0))] * 2
    tiles |= {
        role: consumer.own_rows(role, at) for role, at in zip(spec.rows, stages, strict=False)
    }
    return Operands(*map(tiles.get, ("query", "key", "value", "cotangent")))
