"""This module handles KV caches that are paged, or stored in fp8.

The forward kernel reads those in place. Derivatives get a plain copy.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from cubek_jax._core import FP8, HALVES
from cubek_jax._expr.gather import take
from cubek_jax._ops.attention.arguments import Operand, Operands
from cubek_jax._ops.attention.problem import PAGE_GRANULE, PAGED
from cubek_jax._runtime.frontend.arguments import on_auto_axes, spec_of


def in_order(cache: jax.Array, page_table: jax.Array) -> jax.Array:
    """Gathers a paged cache into `[batch, keys, heads, dim]`."""
    (batch, count), (pages, size, *heads) = page_table.shape, cache.shape
    return take(cache, jnp.clip(page_table, 0, pages - 1)).reshape(batch, count * size, *heads)


def plain(operands: Operands) -> dict[str, Operand]:
    """Takes the keys and values out of any pages, and casts them to the query's dtype."""
    result = dict(operands)
    table = result.pop("page_table", None)
    for role in "key", "value":
        x, axes = operands[role]
        if table:
            batch, heads = spec_of(jax.typeof(table.value))[0], spec_of(jax.typeof(x))[2]
            spec = jax.P(batch, None, None if heads == batch else heads)
            x = on_auto_axes(in_order, x, table.value, spec=spec)
        result[role] = Operand(x.astype(operands["query"].value.dtype), axes.replace(PAGED, "bs"))
    return result


def attend(function: Callable[[Operands], Any], operands: Operands) -> Any:
    """Calls `function(operands)`, making them `plain` unless only the forward kernel will run."""
    if not _is_read_in_place(operands):
        return function(plain(operands))

    def named(arrays: Mapping[str, jax.Array]) -> Operands:
        return {role: Operand(arrays[role], x.axes) for role, x in operands.items()}

    def jvp(primals: Any, tangents: Any) -> Any:
        (arrays,), (changes,) = primals, tangents
        moving = {role: x for role, x in changes.items() if not isinstance(x, SymbolicZero)}
        start = {role: arrays[role] for role in moving}
        return jax.jvp(lambda moved: function(plain(named(arrays | moved))), [start], [moving])

    in_place = jax.custom_jvp(lambda arrays: function(named(arrays)))
    in_place.defjvp(jvp, symbolic_zeros=True)
    return in_place({role: x.value for role, x in operands.items()})


def _is_read_in_place(operands: Operands) -> bool:
    query, key = operands["query"].value, operands["key"].value
    if "page_table" not in operands:
        return key.dtype.name in FP8
    return query.dtype.name in HALVES and key.shape[1] % PAGE_GRANULE == 0
