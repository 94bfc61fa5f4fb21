"""This module defines softmax and its derivative, which is linear in its third operand."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.reduce.primitive import bind_and_sum
from cubek_jax._ops.softmax import reference, selector, shards
from cubek_jax._ops.softmax.problem import SoftmaxProblem, SoftmaxTangentProblem
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import (
    by_swapping,
    tangent_of,
)
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation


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


_SOFTMAX: Operation[Any, Any, Any] = Operation(
    name="softmax",
    problem_type=SoftmaxProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=shards.per_shard,
)
_TANGENT = dataclasses.replace(
    _SOFTMAX,
    name="softmax_derivative",
    problem_type=SoftmaxTangentProblem,
    reference=reference.tangent_reference,
    per_shard=lambda *arguments: shards.tangent_per_shard(softmax_p, *arguments),
)
softmax_p: Primitive = define(_SOFTMAX, jvp=_jvp)
derivative_p = define(_TANGENT, jvp=_tangent_jvp, transpose=by_swapping(_tangent_transposed))
