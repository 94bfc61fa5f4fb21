"""This module defines softmax and its derivative, which is linear in its third operand."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint, ReduceHints
from cubek_jax._ops.reduce.primitive import sum_to
from cubek_jax._ops.softmax import reference, selector, shards
from cubek_jax._ops.softmax.problem import SoftmaxProblem, SoftmaxTangentProblem
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import linear_in_one_operand, tangent_of
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (x, scale, *keep), (dx, dscale, *_) = primals, tangents
    result, signature = bind(softmax_p, *primals, **params), params["signature"]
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


def _tangent_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiates the plain formula, taking the probabilities from the softmax primitive."""
    problem, keep = _TANGENT.problem(primals, **params), primals[3:]
    forward = problem.forward.parameters | {"placement": params["placement"], "is_log": False}
    forward |= {"out_dtype": accumulator_dtype(problem.out_dtype).name, "strategy": Inferred()}

    def unfused(x: jax.Array, scale: jax.Array, tangent: jax.Array) -> jax.Array:
        logits = reference.in_result_shape(problem, [x], 0)
        probabilities = bind(softmax_p, logits, scale, *keep, **forward)
        return reference.apply_jacobian(problem, probabilities, [x, scale, tangent, *keep])

    result = bind(derivative_p, *primals, **params)
    if all(type(x) is ad.Zero for x in tangents[:2]):
        return result, bind(derivative_p, *primals[:2], tangents[2], *keep, **params)
    return result, tangent_of(unfused, primals[:3], tangents[:3])


@linear_in_one_operand
def _tangent_transpose(
    cotangent: Any, x: Any, scale: Any, tangent: Any, *keep: jax.Array, **params: Any
) -> jax.Array:
    axes, scale_axes, own, *keep_axes, out = params["signature"].arrays
    is_shared, dtype = len(own) < len(out), tangent.aval.dtype
    written = out if is_shared else own
    changes = {
        "signature": Signature((axes, scale_axes, out, *keep_axes), written),
        "out_dtype": (accumulator_dtype(dtype) if is_shared else dtype).name,
        "is_transposed": not params["is_transposed"],
    }
    product = bind(derivative_p, x, scale, cotangent, *keep, **params | changes)
    return sum_to(product, written, own, dtype, params["placement"])


_SOFTMAX: Operation[Any, ReduceHints, ReduceBlueprint] = Operation(
    name="softmax",
    problem_type=SoftmaxProblem,
    hints_type=ReduceHints,
    blueprint_type=ReduceBlueprint,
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
derivative_p = define(_TANGENT, jvp=_tangent_jvp, transpose=_tangent_transpose)
