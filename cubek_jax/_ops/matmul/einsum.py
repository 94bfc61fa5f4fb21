"""This module holds the public function `ck.einsum`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from cubek_jax._core import BlueprintStrategy, Signature
from cubek_jax._ops.matmul.api import contract
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._runtime.define import OPERATIONS
from cubek_jax._runtime.frontend.arguments import (
    as_array,
    conform,
    drop_broadcast_axes,
    result_of,
)
from cubek_jax._runtime.frontend.dispatch import jitted

_SYMBOLIC_SIZE = 8  # This stands in for an unknown size while the contractions are ordered.


@jitted
def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | list[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.einsum`, with one matmul kernel for each pair of operands that it contracts.

    A 16-bit operand or result costs no copy, unless its last axis is a batch axis. XLA computes a
    diagonal, or a sum over an axis that only one operand has. `optimize` orders the contractions as
    in JAX, `out` must be None, and the other arguments are as in `matmul`.
    """
    OPERATIONS[matmul_p].checked_strategy(strategy)
    arguments = [subscripts, *operands]
    options = dict(precision=precision, preferred_element_type=preferred_element_type)
    result = result_of(
        jnp.einsum, *arguments, out=out, optimize=optimize, **options, out_sharding=out_sharding
    )
    # Without a string, each array is followed by a list of its axes.
    places = range(1, len(arguments)) if isinstance(subscripts, str) else range(0, len(operands), 2)
    arrays = [as_array("einsum", "each operand", arguments[at]) for at in places]
    for at, x in zip(places, arrays, strict=True):
        shape = [size if isinstance(size, int) else _SYMBOLIC_SIZE for size in x.shape]
        arguments[at] = jax.ShapeDtypeStruct(shape, x.dtype)
    _, path = jnp.einsum_path(*arguments, optimize=optimize)
    for positions, _, step, *_ in path.contraction_list:
        taken = [arrays.pop(at) for at in positions]
        if len(taken) == 2:
            wanted = None if arrays else result
            pair = _as_matmul(step, taken[::-1], result.dtype)
            arrays.append(contract(*pair, result.dtype, precision, strategy, wanted))
        else:
            arrays.append(jnp.einsum(step, *taken, preferred_element_type=result.dtype))
    return conform(arrays[0], result, out_sharding)


def _as_matmul(step: str, pair: list[Any], dtype: Any) -> tuple[jax.Array, jax.Array, Signature]:
    """Returns a matmul's operands and signature. As in the path, `step` names `pair` in reverse."""
    inputs, out = step.split("->")
    named = list(zip(pair, inputs.split(",")[::-1], strict=True))
    sizes = {c: n for x, axes in named for c, n in zip(axes, x.shape, strict=True) if n != 1}
    (a, lhs), (b, rhs) = (
        drop_broadcast_axes(x, axes, [sizes.get(c, 1) for c in axes]) for x, axes in named
    )
    (a, lhs), (b, rhs) = _keeping(a, lhs, rhs + out, dtype), _keeping(b, rhs, lhs + out, dtype)
    return a, b, Signature((lhs, rhs), out)


def _keeping(x: jax.Array, axes: str, needed: str, dtype: Any) -> tuple[jax.Array, str]:
    """Returns `x` with one axis for each of its letters that is `needed`, and those letters."""
    kept = "".join(dict.fromkeys(c for c in axes if c in needed))
    if kept == axes:
        return x, axes
    return jnp.einsum(f"{axes}->{kept}", x, preferred_element_type=dtype), kept
