"""Holds the JVP and transpose rules that several operations share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature, inherited
from cubek_jax._runtime.define import OPERATIONS, Rule, bind, define
from cubek_jax._runtime.operation import Operation


class Derivatives:
    """Defines a `DifferentiableProblem`'s tangent and gradient, each the other's transpose."""

    def __init__(self, operation: Operation[Any, Any, Any], **of_tangent: Any) -> None:
        """Copies `operation` for both primitives. `of_tangent` replaces the tangent's fields."""
        tangent = dataclasses.replace(operation, name=f"{operation.name}_tangent", **of_tangent)
        gradient = dataclasses.replace(operation, name=f"{operation.name}_gradient")
        self.tangent_p, self.gradient_p = (
            define(x, jvp=jvp_by_reference, transpose=self._transpose) for x in (tangent, gradient)
        )

    def tangents(
        self,
        fixed: Sequence[jax.Array],
        changes: Sequence[Any],
        results: Sequence[jax.Array],
        signature: Signature,
        params: Mapping[str, Any],
    ) -> list[jax.Array]:
        """Returns the tangents of `results`.

        `changes` are the tangents of the leading arrays in `fixed`, and may be `ad.Zero`.
        `signature` maps `fixed` to `results`, and `params` are the operation's other parameters.
        """
        wrt = tuple(at for at, x in enumerate(changes) if type(x) is not ad.Zero)
        inputs = *signature.inputs, *(signature.inputs[at] for at in wrt)
        own = _giving(inputs, signature.outputs, results)
        own |= {"fixed": len(fixed), "wrt": wrt}
        own["strategy"] = inherited_by(self.tangent_p, params)
        return bind(self.tangent_p, *fixed, *(changes[at] for at in wrt), **{**params, **own})

    def _transpose(self, own: Primitive, cotangents: Any, *operands: Any, **params: Any) -> Any:
        count, signature = params["fixed"], params["signature"]
        fixed, linear = operands[:count], operands[count:]
        avals = [x.aval if ad.is_undefined_primal(x) else x for x in linear]
        inputs = *signature.inputs[:count], *signature.outputs
        params |= _giving(inputs, signature.inputs[count:], avals)
        params["is_gradient"] = own is self.tangent_p
        other = self.gradient_p if own is self.tangent_p else self.tangent_p
        results = bind(other, *fixed, *map(ad.instantiate_zeros, cotangents), **params)
        pairs = zip(results, linear, strict=True)
        return [*[None] * count, *(x if ad.is_undefined_primal(y) else None for x, y in pairs)]


def inherited_by(primitive: Primitive, params: Mapping[str, Any]) -> Inferred:
    """Returns the strategy of `primitive` in the derivative of a call with these parameters."""
    return inherited(params.get("strategy", Inferred()), OPERATIONS[primitive].hints_type)


def no_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def product_rule(
    primitive: Primitive, primals: Any, tangents: Any, **params: Any
) -> list[jax.Array]:
    """Lists the terms of the tangent of a primitive that is bilinear in its first two operands."""
    (a, b, *others), (da, db, *_) = primals, tangents
    pairs = (pair for pair in ((da, b), (a, db)) if ad.Zero not in map(type, pair))
    return [bind(primitive, *pair, *others, **params) for pair in pairs]


def bilinear_jvp(
    primitive: Primitive, primals: Any, tangents: Any, **params: Any
) -> tuple[jax.Array, Any]:
    """Computes the JVP of a bilinear primitive with one result."""
    result = bind(primitive, *primals, **params)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, no_tangent(result)
    return result, functools.reduce(jnp.add, product_rule(primitive, primals, tangents, **params))


def jvp_by_reference(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """Computes a JVP with the primitive for the result, and its reference for the tangent."""
    operation = OPERATIONS[primitive]
    plain = functools.partial(operation.reference, operation.problem(primals, **params))
    changes = tangent_of(plain, primals, tangents)
    return bind(primitive, *primals, **params), changes


def tangent_of(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    return with_tangent(function, primals, tangents)[1]


def with_tangent(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Works like `jax.jvp`, but holds constant the primals whose tangents are `ad.Zero`."""
    wrt = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def moved(*arrays: jax.Array) -> Any:
        operands = dict(enumerate(primals)) | dict(zip(wrt, arrays, strict=True))
        with jax.numpy_dtype_promotion("standard"):
            return function(*operands.values())

    return jax.jvp(moved, [primals[at] for at in wrt], [tangents[at] for at in wrt])


def by_swapping(rule: Rule | None = None) -> Rule:
    """Makes the transpose rule of a primitive that is linear in one operand at a time.

    The result's cotangent takes that operand's place, and the result takes that operand's axes and
    dtype, so that no array is copied. `rule(primitive, position, *operands, **params)` may adjust
    that call, and then binds it.
    """

    def transpose(primitive: Primitive, cotangent: Any, *operands: Any, **params: Any) -> Any:
        if type(cotangent) is ad.Zero:
            return [None] * len(operands)
        (at,) = (n for n, x in enumerate(operands) if ad.is_undefined_primal(x))
        *inputs, output = params["signature"].arrays
        inputs[at], output = output, inputs[at]
        params["signature"] = Signature(tuple(inputs), output)
        params["out_dtype"] = operands[at].aval.dtype.name
        params["strategy"] = inherited_by(primitive, params)
        run = functools.partial(rule, primitive, at) if rule else functools.partial(bind, primitive)
        result = run(*operands[:at], cotangent, *operands[at + 1 :], **params)
        return [result if n == at else None for n in range(len(operands))]

    return transpose


def _giving(inputs: Sequence[str], outputs: Sequence[str], like: Sequence[Any]) -> dict[str, Any]:
    first, *further = (x.dtype.name for x in like)
    return {
        "signature": Signature(tuple(inputs), outputs[0], tuple(outputs[1:])),
        "out_dtype": first,
        "further_dtypes": tuple(further),
    }
