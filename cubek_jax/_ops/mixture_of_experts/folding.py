"""Lets `vmap` make its examples into more tokens of one call, wherever they share the matrices.

Otherwise each example would be a launch of its own, with its own gradient of every matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from cubek_jax._compat.sharding import outside_any_vmap
from cubek_jax._ops.mixture_of_experts.calls import Call, lower_jaxpr, mapped, pruned
from cubek_jax._runtime.derivatives import with_tangent
from cubek_jax._runtime.placement import MeshAxes

_OF_TOKENS = 3  # This many operands come before the matrices.

_foldable_p = Call("cubek_mixture_of_experts", lower=lower_jaxpr)


def foldable(function: Callable[..., list[jax.Array]], named: MeshAxes, *arrays: Any) -> list[Any]:
    """Calls `function`, which takes any number of token axes, and has collectives on `named`."""
    jaxpr = pruned(function, *arrays)
    return _foldable_p.bind(*arrays, function=function, named=named, jaxpr=jaxpr)


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, **params: Any) -> Any:
    return with_tangent(core.jaxpr_as_fun(jaxpr), primals, tangents)


def _batch(axis_data: Any, operands: Any, positions: Any, **params: Any) -> Any:
    function, named = params["function"], params["named"]
    if axis_data.name in named:
        return mapped(function, axis_data, positions)(*operands), [0]
    if all(at is None for at in positions):
        return _foldable_p.bind(*operands, **params), [None]
    with outside_any_vmap():
        if any(at is not None for at in positions[_OF_TOKENS:]):
            return mapped(function, axis_data, positions)(*operands), [0]
        tokens = jax.vmap(lambda *xs: xs, tuple(positions[:_OF_TOKENS]))(*operands[:_OF_TOKENS])
        return foldable(function, named, *tokens, *operands[_OF_TOKENS:]), [0]


ad.primitive_jvps[_foldable_p] = _jvp
batching.fancy_primitive_batchers[_foldable_p] = _batch
