"""The operations' derivative rules share these parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature, inherited
from cubek_jax._runtime.define import OPERATIONS, bind, define
from cubek_jax._runtime.operation import Operation


class Derivatives:
    """This defines a `DifferentiableProblem`'s tangent and gradient, each the other's transpose."""

    def __init__(
        self, *, tangent: Operation[Any, Any, Any], gradient: Operation[Any, Any, Any]
    ) -> None:
        self.tangent_p, self.gradient_p = (
            define(x, jvp=self._jvp, transpose=self._transpose) for x in (tangent, gradient)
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
        own["strategy"] = inherited(
            params.get("strategy", Inferred()), OPERATIONS[self.tangent_p].hints_type
        )
        return bind(self.tangent_p, *fixed, *(changes[at] for at in wrt), **{**params, **own})

    def _transpose(self, cotangents: Any, *operands: Any, **params: Any) -> list[jax.Array | None]:
        count, signature = params["fixed"], params["signature"]
        fixed, linear = operands[:count], operands[count:]
        avals = [x.aval if ad.is_undefined_primal(x) else x for x in linear]
        inputs = *signature.inputs[:count], *signature.outputs
        params |= _giving(inputs, signature.inputs[count:], avals)
        params["is_gradient"] = not params.get("is_gradient")
        results = bind(
            self._primitive(params), *fixed, *map(ad.instantiate_zeros, cotangents), **params
        )
        pairs = zip(results, linear, strict=True)
        return [*[None] * count, *(x if ad.is_undefined_primal(y) else None for x, y in pairs)]

    def _jvp(self, primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        return jvp_by_reference(self._primitive(params), primals, tangents, **params)

    def _primitive(self, params: Mapping[str, Any]) -> Primitive:
        return self.gradient_p if params.get("is_gradient") else self.tangent_p


def jvp_by_reference(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """This JVP rule keeps the primitive for the result, and differentiates its plain version."""
    operation = OPERATIONS[primitive]
    plain = functools.partial(operation.reference, operation.problem(primals, **params))
    changes = tangent_of(plain, primals, tangents)
    return bind(primitive, *primals, **params), changes


def tangent_of(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Does as `jax.jvp`, but holds constant the primals whose tangents are `ad.Zero`."""
    wrt = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def moved(*arrays: jax.Array) -> Any:
        operands = dict(enumerate(primals)) | dict(zip(wrt, arrays, strict=True))
        with jax.numpy_dtype_promotion("standard"):
            return function(*operands.values())

    return jax.jvp(moved, [primals[at] for at in wrt], [tangents[at] for at in wrt])[1]


def linear_in_one_operand(rule: Callable[..., jax.Array]) -> Callable[..., list[jax.Array | None]]:
    """Makes a transpose rule from one that maps a nonzero cotangent to the linear operand's."""

    def transpose(cotangent: Any, *operands: Any, **params: Any) -> list[jax.Array | None]:
        result = None if type(cotangent) is ad.Zero else rule(cotangent, *operands, **params)
        return [result if ad.is_undefined_primal(x) else None for x in operands]

    return transpose


def _giving(inputs: Sequence[str], outputs: Sequence[str], like: Sequence[Any]) -> dict[str, Any]:
    first, *further = (x.dtype.name for x in like)
    return {
        "signature": Signature(tuple(inputs), outputs[0], tuple(outputs[1:])),
        "out_dtype": first,
        "further_dtypes": tuple(further),
    }
