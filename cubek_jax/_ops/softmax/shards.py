"""This module computes softmax and its derivative on one shard, where rows may be sharded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._kernels.common import exponentials
from cubek_jax._ops.softmax import reference
from cubek_jax._ops.softmax.problem import SoftmaxProblem, SoftmaxTangentProblem
from cubek_jax._runtime.sharding.shard import Shard, from_every_shard


def per_shard(shard: Shard[SoftmaxProblem], *operands: jax.Array) -> jax.Array:
    shard, operands = shard.with_local_mask(operands)
    problem = shard.problem
    if not shard.mesh_axes(problem.axis):
        return shard.run(*operands)
    logs, _ = _across_shards(shard, operands)
    return (logs if problem.is_log else jnp.exp(logs)).astype(problem.out_dtype)


def tangent_per_shard(
    softmax_p: Primitive, shard: Shard[SoftmaxTangentProblem], *operands: jax.Array
) -> jax.Array:
    shard, operands = shard.with_local_mask(operands)
    problem, (x, scale, _, *keep) = shard.problem, operands
    if not shard.mesh_axes(problem.axis):
        return shard.run(*operands)
    arrays = reference.in_result_shape(problem, [x], 0), scale, *keep
    forward = Shard(softmax_p, problem.forward, shard.split, shard.strategy, shard.placement)
    is_live = reference.live(problem, operands)
    tangent = jnp.where(is_live, reference.widened(problem, operands)[2], 0)
    logs, total = _across_shards(forward, arrays, tangent, is_weighted=problem.weighs_tangent)
    return reference.apply_jacobian(problem, jnp.exp(logs), operands, total)


def _across_shards(
    shard: Shard[Any],
    operands: Sequence[jax.Array],
    terms: jax.Array | None = None,
    *,
    is_weighted: bool = False,
) -> tuple[jax.Array, Any]:
    """Returns whole rows' log-probabilities and their sums of `terms`, with one collective."""
    problem, axes = shard.problem, shard.mesh_axes(shard.problem.axis)
    row: Any = {"axis": problem.signature.output.index(problem.axis), "keepdims": True}
    logs = shard.run(*operands, is_log=True, out_dtype="float32")
    (x, scale), keep = reference.widened(problem, operands), reference.visible(problem, operands)
    row_max = jnp.where(keep, x * scale, -jnp.inf).max(**row)
    log_row_sum = jnp.where(row_max == -jnp.inf, 0, -logs.max(**row))
    own = [] if terms is None else [(terms * jnp.exp(logs) if is_weighted else terms).sum(**row)]
    row_maxes, log_row_sums, *sums = from_every_shard(
        jnp.stack([row_max, log_row_sum, *own]), axes
    ).swapaxes(0, 1)
    *_, log_shares = exponentials.merge_logs(row_maxes, log_row_sums)
    logs = jnp.where(keep, logs + log_shares[jax.lax.axis_index(axes)], -jnp.inf)
    weights = jnp.exp(log_shares) if is_weighted else 1
    return logs, sum((each * weights).sum(0) for each in sums)
