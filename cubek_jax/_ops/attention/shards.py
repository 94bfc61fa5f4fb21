"""Attention, and its gradients, on one shard."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import exponentials
from cubek_jax._ops.attention import definitions, one_pass, remainder
from cubek_jax._ops.attention.band import MAX_OFFSET, UNLIMITED
from cubek_jax._ops.attention.problem import ALL_THREE, AttentionProblem, DerivativeProblem
from cubek_jax._runtime.arguments import broadcast
from cubek_jax._runtime.define import OPERATIONS
from cubek_jax._runtime.shard import Shard, from_every_shard
from cubek_jax._runtime.target import Target


def per_shard(shard: Shard[AttentionProblem], *operands: jax.Array) -> list[jax.Array]:
    """Shards of the keys each attend alone, and their results are then weighed."""
    problem, (operands, changes) = shard.problem, _counted_locally(shard, operands)
    if not (axes := shard.mesh_axes("s")):
        return shard.run(*operands, **changes)
    out, _, row_max, log_row_sum, *remainders = shard.run(*operands, **changes, out_dtype="float32")
    softmax_scale = definitions.softmax_scale_per_query(
        problem, dict(zip(problem.roles, operands, strict=False))
    )
    row_maxes, log_row_sums = from_every_shard(jnp.stack([row_max, log_row_sum]), axes).swapaxes(
        0, 1
    )
    row_max, log_row_sum, log_shares = exponentials.merge_logs(
        row_maxes, log_row_sums, softmax_scale
    )
    out_axes, per_query, *_ = problem.signature.outputs
    share = exponentials.shares(log_shares)[lax.axis_index(axes)]
    share = broadcast(share, per_query, out_axes, out.shape)
    out, *remainders = remainder.merged(
        [out, *remainders], lambda x: lax.psum(x * share, axes), problem.out_dtype
    )
    return [out, row_max * softmax_scale + log_row_sum, row_max, log_row_sum, *remainders]


def gradient_per_shard(shard: Shard[DerivativeProblem], *operands: jax.Array) -> list[jax.Array]:
    """The residuals are those of whole rows, so each shard's gradients need only be summed."""
    problem, (operands, changes) = shard.problem, _counted_locally(shard, operands)
    summed = list(map(shard.mesh_axes_lacking, problem.signature.outputs))
    pairs = list(zip(summed, problem.result_dtypes, strict=True))
    first, *further = ("float32" if axes else dtype for axes, dtype in pairs)
    changes |= {"out_dtype": first, "further_dtypes": tuple(further)}
    operation = OPERATIONS[shard.primitive]
    calls = [local := operation.problem(operands, **problem.parameters | changes)]
    placement, target = shard.placement, Target(shard.placement.device)
    if local.wrt == ALL_THREE and not one_pass.is_better(operation, local, placement, target):
        calls = one_pass.parted(local)
    parts = [x for call in calls for x in shard.run(*operands, **call.parameters)]
    return [lax.psum(x, axes).astype(dtype) for x, (axes, dtype) in zip(parts, pairs, strict=True)]


def _counted_locally(
    shard: Shard[Any], operands: Sequence[jax.Array]
) -> tuple[tuple[jax.Array, ...], dict[str, Any]]:
    """Positions and lengths from the shard's first query and key, and the changed parameters."""
    problem = shard.problem
    given, inputs = dict(zip(problem.roles, operands, strict=True)), problem.signature.inputs
    for role, side in ("query_lengths", "t"), ("key_lengths", "s"):
        if role in given and shard.mesh_axes(side):
            given[role] = jnp.maximum(given[role], 0) - shard.start(side)
    if shard.mesh_axes("ts") and (problem.window != UNLIMITED or problem.mask):
        inputs += ("",) * ("offset" not in given)
        offset = jnp.clip(given.get("offset", jnp.int32(0)), -MAX_OFFSET, MAX_OFFSET)
        given["offset"] = offset + shard.start("t") - shard.start("s")
    signature = dataclasses.replace(problem.signature, inputs=inputs)
    return tuple(given.values()), {"roles": tuple(given), "signature": signature}
