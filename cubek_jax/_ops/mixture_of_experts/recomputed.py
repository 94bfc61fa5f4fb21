"""Gives derivatives of every order, and `vmap`, to a sum of calls that JAX cannot differentiate.

The sum is over a loop of unknown length, or over shards that only XLA knows. Its derivative is the
same sum over the derivative of the function, so the backward pass computes the function again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._core import Signature
from cubek_jax._runtime.derivatives import tangent_of

# It takes what its `Sum` tells it of one term, and then arrays. It returns a list of float arrays.
type Function = Callable[..., list[jax.Array]]


class _Recomputed(core.Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        """Tells JAX that it need not expand `jaxpr`, which is only read, and never lowered."""
        return False


recomputed_p = _Recomputed("cubek_recomputed")


class Sum(Protocol):
    def whole(self, function: Function, *arrays: jax.Array) -> list[jax.Array]:
        """Computes the sum. Its trace gives the results' types, and is what `explain` shows."""

    def lower(self, ctx: Any, values: Any, function: Function, signature: Signature) -> Any: ...


def recomputed(kind: Sum, function: Function, signature: Signature, *arrays: Any) -> list[Any]:
    arrays = tuple(vary_alike(*arrays))
    jaxpr = pruned(functools.partial(kind.whole, function), *arrays)
    return recomputed_p.bind(
        *arrays, kind=kind, function=function, signature=signature, jaxpr=jaxpr
    )


def pruned(function: Function, *arrays: Any) -> Any:
    """Traces a function, without the work that it does not need, such as a gradient's result."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        traced = jax.make_jaxpr(function)(*arrays)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
    return core.ClosedJaxpr(jaxpr, traced.consts)


def run_pruned(function: Function, *arrays: Any) -> list[jax.Array]:
    return core.jaxpr_as_fun(pruned(function, *arrays))(*arrays)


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
    name = axis_data.name if isinstance(axis_data.name, str) else None

    def mapped(term: Any, *arrays: jax.Array) -> list[jax.Array]:
        one = functools.partial(function, term)
        return jax.vmap(one, tuple(positions), axis_name=name)(*arrays)

    results = recomputed(params["kind"], mapped, signature.batched(positions), *operands)
    return results, [0] * len(results)


def _lower(ctx: Any, *values: Any, kind: Sum, jaxpr: Any, **params: Any) -> Any:
    return kind.lower(ctx, values, **params)


recomputed_p.def_impl(functools.partial(xla.apply_primitive, recomputed_p))
recomputed_p.def_abstract_eval(lambda *avals, jaxpr, **params: jaxpr.out_avals)
ad.primitive_jvps[recomputed_p] = _jvp
ad.primitive_transposes[recomputed_p] = _transpose
batching.fancy_primitive_batchers[recomputed_p] = _batch
mlir.register_lowering(recomputed_p, _lower)
