"""`ck.sum`, `ck.mean` and `ck.max`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from cubek_jax._ops.reduce.definitions import lowest
from cubek_jax._ops.reduce.primitive import reduce_p
from cubek_jax._plan.signature import Signature, letters
from cubek_jax._plan.strategy import BlueprintStrategy
from cubek_jax._primitive.arguments import accumulator_dtype, as_array, conform, result_of
from cubek_jax._primitive.define import call

type Axis = int | Sequence[int] | None


def sum(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    initial: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.sum`. Floats accumulate in f32 and small integers in 32 bits, in a fixed order.

    `where` is applied by XLA before the kernel, which costs a pass over `x`. `strategy` is
    `ck.Forced` with a `ReduceBlueprint`, or `ck.Inferred` with `ReduceHints`.
    """
    x = as_array("sum", "x", x)
    result = result_of(
        jnp.sum, x, dict(where=where, initial=initial), axis=axis, keepdims=keepdims, dtype=dtype
    )
    x = _select(where, _narrow(x, result.dtype), 0)
    reduction = "max" if result.dtype == jnp.bool_ else "sum"  # Booleans add by `or`.
    if initial is None:
        return conform(_reduce(reduction, x, axis, result.dtype, strategy), result)
    total = _reduce(reduction, x, axis, accumulator_dtype(result.dtype), strategy)
    return conform(total + jnp.asarray(initial).astype(total.dtype), result)


def mean(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.mean`. It sums and divides in f32, and rounds once. See `sum` for the arguments."""
    x = as_array("mean", "x", x)
    result = result_of(jnp.mean, x, dict(where=where), axis=axis, keepdims=keepdims, dtype=dtype)
    x = _select(where, _narrow(x, result.dtype), 0)
    if where is None and jnp.issubdtype(result.dtype, jnp.inexact):
        return conform(_reduce("mean", x, axis, result.dtype, strategy), result)
    total = _reduce("sum", x, axis, accumulator_dtype(result.dtype), strategy)
    visible = jnp.broadcast_to(True if where is None else where, x.shape)
    count = jnp.sum(visible, axis).astype(total.dtype)
    return conform(jax.lax.div(total, count), result)


def max(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.max`. NaN propagates, and ties share the gradient. See `sum` for the arguments."""
    x = as_array("max", "x", x)
    result = result_of(jnp.max, x, dict(where=where, initial=initial), axis=axis, keepdims=keepdims)
    largest = _reduce("max", _select(where, x, lowest(x.dtype)), axis, result.dtype, strategy)
    if initial is not None:
        largest = jnp.maximum(jnp.asarray(initial).astype(result.dtype), largest)
    return conform(largest, result)


def _reduce(
    reduction: str, x: jax.Array, axis: Axis, dtype: Any, strategy: BlueprintStrategy | None
) -> jax.Array:
    reduced = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    axes = letters(x.ndim)
    kept = "".join(c for i, c in enumerate(axes) if i not in reduced)
    return call(
        reduce_p,
        x,
        signature=Signature((axes,), kept),
        out_dtype=dtype,
        strategy=strategy,
        reduction=reduction,
    )


def _narrow(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts `x` to `dtype` first, as `jnp` does, unless the kernel's own widening is the same."""
    is_float_to_integer = jnp.issubdtype(x.dtype, jnp.inexact) and dtype != jnp.float32
    widens = x.dtype.itemsize <= dtype.itemsize == 4 and not is_float_to_integer
    return x if widens else x.astype(dtype)


def _select(where: ArrayLike | None, x: jax.Array, identity: Any) -> jax.Array:
    return x if where is None else jnp.where(where, x, jnp.asarray(identity, x.dtype))
