"""Holds a call back until `vmap` has shown the axis over which a weight is `reduced`.

Under `vmap` no operand's type has the mapped axis, so `deferred.py` could not cut it. This
primitive keeps the operands as they were given, and its batching rule then makes the call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from cubek_jax._compat.sharding import mapped_mesh_axes, mesh_axes_under_vmap
from cubek_jax._core import Signature

_held_p = Primitive("cubek_held_for_vmap")
_held_p.multiple_results = True


def after_vmap(call: Callable[..., Any], operands: Sequence[jax.Array], **layout: Any) -> Any:
    """Runs `call(operands, **layout)`, whose `signature` and `result_spec` may gain mapped axes."""
    reduced = {axis for x in operands for axis in jax.typeof(x).sharding.spec.reduced}
    return _held(call, operands, frozenset(reduced & mesh_axes_under_vmap()), **layout)


def _held(call: Callable[..., Any], operands: Any, awaited: frozenset[Any], **layout: Any) -> Any:
    if not awaited:
        return call(operands, **layout)
    jaxpr, like = jax.make_jaxpr(functools.partial(call, **layout), return_shape=True)(operands)
    results = _held_p.bind(
        *operands, call=call, awaited=awaited, avals=tuple(jaxpr.out_avals), **layout
    )
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    positions: Sequence[int | None],
    *,
    call: Callable[..., Any],
    awaited: frozenset[Any],
    avals: Sequence[Any],
    signature: Signature,
    result_spec: Sequence[Any],
) -> tuple[Any, Any]:
    at, axes = None if all(x is None for x in positions) else 0, mapped_mesh_axes(axis_data)
    if at is not None:
        signature, result_spec = signature.batched(positions), (axes or None, *result_spec)
    awaited = awaited - set(axes)
    results = _held(call, operands, awaited, signature=signature, result_spec=result_spec)
    return jax.tree.leaves(results), [at] * len(avals)


def _released(*operands: Any, call: Any, awaited: Any, avals: Any, **layout: Any) -> list[Any]:
    return jax.tree.leaves(call(operands, **layout))


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    """Makes the call at once. Inside `vmap`, each example keeps a gradient of its own anyway."""
    moving = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]

    def moved(*arrays: jax.Array) -> list[Any]:
        operands = dict(enumerate(primals)) | dict(zip(moving, arrays, strict=True))
        return _released(*operands.values(), **params)

    return jax.jvp(moved, [primals[at] for at in moving], [tangents[at] for at in moving])


_held_p.def_impl(_released)
_held_p.def_abstract_eval(lambda *_, avals, **params: avals)
batching.fancy_primitive_batchers[_held_p] = _batch
ad.primitive_jvps[_held_p] = _jvp
mlir.register_lowering(_held_p, mlir.lower_fun(_released))
