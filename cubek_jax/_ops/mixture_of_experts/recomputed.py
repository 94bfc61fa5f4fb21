"""Gives derivatives of every order, and `vmap`, to a sum of calls that JAX cannot differentiate.

The sum is over a loop of unknown length, or over the shards of a mesh. Its derivative is the
same sum over the derivative of the function, so the backward pass computes the function again.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._core import Signature
from cubek_jax._ops.mixture_of_experts.calls import Call, lower_jaxpr, mapped, pruned
from cubek_jax._runtime.derivatives import tangent_of

# It takes what its `Sum` tells it of one term, and then arrays. It returns a list of float arrays.
type Function = Callable[..., list[jax.Array]]


class Sum(abc.ABC):
    @abc.abstractmethod
    def whole(self, function: Function, signature: Signature, *arrays: Any) -> list[jax.Array]:
        """Computes the sum."""

    def lower(self, ctx: Any, *values: Any, **params: Any) -> Any:
        return lower_jaxpr(ctx, *values, **params)


recomputed_p = Call("cubek_recomputed", lower=lambda *xs, kind, **params: kind.lower(*xs, **params))


def recomputed(kind: Sum, function: Function, signature: Signature, *arrays: Any) -> list[Any]:
    arrays = tuple(vary_alike(*arrays))
    jaxpr = pruned(functools.partial(kind.whole, function, signature), *arrays)
    return recomputed_p.bind(
        *arrays, kind=kind, function=function, signature=signature, jaxpr=jaxpr
    )


def _signature(inputs: Sequence[str], outputs: Sequence[str]) -> Signature:
    return Signature(tuple(inputs), outputs[0], tuple(outputs[1:]))


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    function, signature, count = params["function"], params["signature"], len(primals)
    moved = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]

    def tangent(term: Any, *arrays: jax.Array) -> list[jax.Array]:
        changes = dict(zip(moved, arrays[count:], strict=True))
        every = [changes.get(at, ad.Zero(jax.typeof(x))) for at, x in enumerate(arrays[:count])]
        return tangent_of(functools.partial(function, term), arrays[:count], every)

    inputs = *signature.inputs, *(signature.inputs[at] for at in moved)
    own, arrays = _signature(inputs, signature.outputs), [*primals, *(tangents[n] for n in moved)]
    return recomputed_p.bind(*primals, **params), recomputed(params["kind"], tangent, own, *arrays)


def _transpose(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
    function, signature, count = params["function"], params["signature"], len(operands)
    linear = [at for at, x in enumerate(operands) if ad.is_undefined_primal(x)]

    def gradient(term: Any, *arrays: jax.Array) -> list[jax.Array]:
        def of_linear(*changes: jax.Array) -> list[jax.Array]:
            given = dict(enumerate(arrays[:count])) | dict(zip(linear, changes, strict=True))
            return function(term, *given.values())

        pullback = jax.linear_transpose(of_linear, *(arrays[at] for at in linear))
        return list(pullback(list(arrays[count:])))

    # Zeros stand for the linear operands. They give the types of a shard, and are never read.
    arrays = [ad.Zero(x.aval) if at in linear else x for at, x in enumerate(operands)]
    own = _signature(signature.arrays, [signature.inputs[at] for at in linear])
    given = map(ad.instantiate_zeros, [*arrays, *cotangents])
    results = dict(zip(linear, recomputed(params["kind"], gradient, own, *given), strict=True))
    return [results.get(at) for at in range(count)]


def _batch(axis_data: Any, operands: Any, positions: Any, **params: Any) -> Any:
    function, signature = params["function"], params["signature"]
    if all(at is None for at in positions):
        return recomputed_p.bind(*operands, **params), [None] * len(signature.outputs)

    def each(term: Any, *arrays: jax.Array) -> list[jax.Array]:
        return mapped(functools.partial(function, term), axis_data, positions)(*arrays)

    results = recomputed(params["kind"], each, signature.batched(positions), *operands)
    return results, [0] * len(results)


ad.primitive_jvps[recomputed_p] = _jvp
ad.primitive_transposes[recomputed_p] = _transpose
batching.fancy_primitive_batchers[recomputed_p] = _batch
