"""This module defines softmax and its derivative, which is linear in its third operand."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.reduce.primitive import bind_and_sum
from cubek_jax._ops.softmax import reference, selector
from cubek_jax._ops.softmax.problem import SoftmaxProblem, SoftmaxTangentProblem
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import by_swapping, tangent_of
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard, largest


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    (x, scale, *keep), (dx, dscale, *_) = primals, tangents
    result, signature = bind(primitive, *primals, **params), params["signature"]
    axes, scale_axes, *keep_axes = signature.inputs

    def jacobian(tangent: jax.Array, **changes: Any) -> jax.Array:
        changes["signature"] = Signature((axes, scale_axes, axes, *keep_axes), signature.output)
        changes |= {"is_transposed": False, "strategy": Inferred()}
        return bind(derivative_p, x, scale, tangent, *keep, **params | changes)

    terms = [] if type(dx) is ad.Zero else [jacobian(dx, is_scaled=True)]
    if type(dscale) is not ad.Zero:
        wide = accumulator_dtype(result.dtype)
        slope = jacobian(x, is_scaled=False, out_dtype=wide.name)
        change = slope * broadcast(dscale.astype(wide), scale_axes, signature.output, result.shape)
        is_live = reference.live(_SOFTMAX.problem(primals, **params), primals)
        terms.append(jnp.where(is_live, change, 0))
    with jax.numpy_dtype_promotion("standard"):
        return result, functools.reduce(jnp.add, terms).astype(result.dtype)


def _tangent_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """Differentiates the plain formula, taking the probabilities from the softmax primitive."""
    problem, keep = _TANGENT.problem(primals, **params), primals[3:]
    forward = problem.forward.parameters | {"placement": params["placement"], "is_log": False}
    forward |= {"out_dtype": accumulator_dtype(problem.out_dtype).name, "strategy": Inferred()}

    def unfused(x: jax.Array, scale: jax.Array, tangent: jax.Array) -> jax.Array:
        logits = reference.in_result_shape(problem, [x], 0)
        probabilities = bind(softmax_p, logits, scale, *keep, **forward)
        return reference.apply_jacobian(problem, probabilities, [x, scale, tangent, *keep])

    result = bind(primitive, *primals, **params)
    if all(type(x) is ad.Zero for x in tangents[:2]):
        return result, bind(primitive, *primals[:2], tangents[2], *keep, **params)
    return result, tangent_of(unfused, primals[:3], tangents[:3])


def _tangent_transposed(primitive: Primitive, at: int, *operands: Any, **params: Any) -> Any:
    params["is_transposed"] = not params["is_transposed"]
    return bind_and_sum(primitive, *operands, axes=params["signature"].inputs[at], **params)


def _per_shard(shard: Shard[SoftmaxProblem], *operands: jax.Array) -> jax.Array:
    shard, operands = shard.with_local_mask(operands)
    problem = shard.problem
    if not shard.mesh_axes(problem.axis):
        return shard.run(*operands)
    logs, _ = _across_shards(shard, operands)
    return (logs if problem.is_log else jnp.exp(logs)).astype(problem.out_dtype)


def _tangent_per_shard(shard: Shard[SoftmaxTangentProblem], *operands: jax.Array) -> jax.Array:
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
    """Returns whole rows' log-probabilities and their sums of `terms`."""
    problem, axes = shard.problem, shard.mesh_axes(shard.problem.axis)
    row: Any = {"axis": problem.signature.output.index(problem.axis), "keepdims": True}
    logs = shard.run(*operands, is_log=True, out_dtype="float32")
    (x, scale), keep = reference.widened(problem, operands), reference.visible(problem, operands)
    row_max = jnp.where(keep, x * scale, -jnp.inf).max(**row)
    log_row_sum = jnp.where(row_max == -jnp.inf, 0, -logs.max(**row))
    own = [] if terms is None else [(terms * jnp.exp(logs) if is_weighted else terms).sum(**row)]
    _, gap = largest(row_max, axes)
    share = jnp.exp(gap + log_row_sum)
    total, *sums = lax.psum([share, *(x * share if is_weighted else x for x in own)], axes)
    logs = jnp.where(keep, logs + (gap + log_row_sum - jnp.log(total)), -jnp.inf)
    return logs, sum(x / total if is_weighted else x for x in sums)


_SOFTMAX: Operation[Any, Any, Any] = Operation(
    name="softmax",
    problem_type=SoftmaxProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=_per_shard,
)
_TANGENT = dataclasses.replace(
    _SOFTMAX,
    name="softmax_derivative",
    problem_type=SoftmaxTangentProblem,
    per_shard=_tangent_per_shard,
)
softmax_p: Primitive = define(_SOFTMAX, jvp=_jvp)
derivative_p = define(_TANGENT, jvp=_tangent_jvp, transpose=by_swapping(_tangent_transposed))
