"""The public reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from cubek_jax._core import MAX_EXTENT, BlueprintStrategy, Signature, letters
from cubek_jax._ops.reduce.primitive import reduce_p
from cubek_jax._runtime.arguments import (
    accumulator_dtype,
    as_array,
    conform,
    drop_broadcast_axes,
    result_of,
)
from cubek_jax._runtime.define import call
from cubek_jax._runtime.dispatch import jitted

type Axis = int | Sequence[int] | None


@jitted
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

    `where` is read by the kernel, and broadcasts without being expanded. `strategy` is `ck.Forced`
    with a `ReduceBlueprint`, or `ck.Inferred` with `ReduceHints`.
    """
    return _accumulate("sum", x, axis, keepdims, where, dtype, initial, strategy)


@jitted
def prod(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    initial: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.prod`. Its derivatives are right at zeros too. See `sum` for the arguments."""
    return _accumulate("prod", x, axis, keepdims, where, dtype, initial, strategy)


@jitted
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
    x = _narrow(x, result.dtype)
    if where is None and jnp.issubdtype(result.dtype, jnp.inexact):
        return conform(_reduce("mean", x, axis, None, result.dtype, strategy), result)
    total = _reduce("sum", x, axis, where, accumulator_dtype(result.dtype), strategy)
    visible = jnp.broadcast_to(True if where is None else where, x.shape)
    count = jnp.sum(visible, axis).astype(total.dtype)
    return conform(jax.lax.div(total, count), result)


@jitted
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
    return _extreme("max", x, axis, keepdims, where, initial, strategy)


@jitted
def min(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.min`. NaN propagates, and ties share the gradient. See `sum` for the arguments."""
    return _extreme("min", x, axis, keepdims, where, initial, strategy)


@jitted
def max_abs(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.max(jnp.abs(x))` in one pass, and 0 where nothing is visible. See `sum` for the rest."""
    x = as_array("max_abs", "x", x)

    def namesake(x: jax.Array, **options: Any) -> jax.Array:
        return jnp.max(jnp.abs(x), initial=0, **options)

    result = result_of(namesake, x, dict(where=where), axis=axis, keepdims=keepdims)
    largest = _reduce("max_abs", x, axis, where, result.dtype, strategy)
    if where is not None or x.size == 0:
        largest = jnp.where(largest < 0, jnp.zeros_like(largest), largest)
    return conform(largest, result)


@jitted
def argmax(
    x: ArrayLike,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.argmax`. The first NaN wins, and else the first extreme, whatever the blueprint."""
    return _position("argmax", x, axis, keepdims, strategy)


@jitted
def argmin(
    x: ArrayLike,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.argmin`. The first NaN wins, and else the first extreme, whatever the blueprint."""
    return _position("argmin", x, axis, keepdims, strategy)


@jitted
def any(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.any`. See `sum` for the arguments."""
    return _plain("any", jnp.any, as_array("any", "x", x), axis, keepdims, where, strategy)


@jitted
def all(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.all`. See `sum` for the arguments."""
    return _plain("all", jnp.all, as_array("all", "x", x), axis, keepdims, where, strategy)


@jitted
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jax.nn.logsumexp`, in one pass over `x`. See `sum` for the arguments.

    Where nothing is visible, or all is -inf, it gives -inf and a gradient of zero.
    """
    x = as_array("logsumexp", "x", x)
    return _plain("logsumexp", jax.nn.logsumexp, x, axis, keepdims, where, strategy)


def _accumulate(
    name: str,
    x: ArrayLike,
    axis: Axis,
    keepdims: bool,
    where: ArrayLike | None,
    dtype: DTypeLike | None,
    initial: ArrayLike | None,
    strategy: BlueprintStrategy | None,
) -> jax.Array:
    x, arrays = as_array(name, "x", x), dict(where=where, initial=initial)
    result = result_of(getattr(jnp, name), x, arrays, axis=axis, keepdims=keepdims, dtype=dtype)
    combine, logical = {"sum": (jnp.add, "any"), "prod": (jnp.multiply, "all")}[name]
    reduction = logical if result.dtype == jnp.bool_ else name
    wide = result.dtype if initial is None else accumulator_dtype(result.dtype)
    total = _reduce(reduction, _narrow(x, result.dtype), axis, where, wide, strategy)
    if initial is not None:
        total = combine(total, jnp.asarray(initial).astype(total.dtype))
    return conform(total, result)


def _extreme(
    name: str,
    x: ArrayLike,
    axis: Axis,
    keepdims: bool,
    where: ArrayLike | None,
    initial: ArrayLike | None,
    strategy: BlueprintStrategy | None,
) -> jax.Array:
    x, arrays = as_array(name, "x", x), dict(where=where, initial=initial)
    result = result_of(getattr(jnp, name), x, arrays, axis=axis, keepdims=keepdims)
    extreme = _reduce(name, x, axis, where, result.dtype, strategy)
    if initial is not None:
        combine = jnp.maximum if name == "max" else jnp.minimum
        extreme = combine(jnp.asarray(initial).astype(result.dtype), extreme)
    return conform(extreme, result)


def _position(
    name: str, x: ArrayLike, axis: int | None, keepdims: bool, strategy: BlueprintStrategy | None
) -> jax.Array:
    x = as_array(name, "x", x)
    result = result_of(getattr(jnp, name), x, {}, axis=axis, keepdims=keepdims)
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    is_short = isinstance(x.shape[axis], int) and x.shape[axis] <= MAX_EXTENT
    dtype = jnp.int32 if is_short else result.dtype
    return conform(_reduce(name, x, axis, None, dtype, strategy), result)


def _plain(
    name: str,
    namesake: Callable[..., Any],
    x: jax.Array,
    axis: Axis,
    keepdims: bool,
    where: ArrayLike | None,
    strategy: BlueprintStrategy | None,
) -> jax.Array:
    result = result_of(namesake, x, dict(where=where), axis=axis, keepdims=keepdims)
    return conform(_reduce(name, x, axis, where, result.dtype, strategy), result)


def _reduce(
    reduction: str,
    x: jax.Array,
    axis: Axis,
    where: ArrayLike | None,
    dtype: Any,
    strategy: BlueprintStrategy | None,
) -> jax.Array:
    reduced = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    masks = [] if where is None else [jnp.asarray(where, bool)]
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, *(keep.shape for keep in masks)))
    axes = letters(x.ndim)
    operands, inputs = zip(
        *(drop_broadcast_axes(a, axes, x.shape) for a in (x, *masks)), strict=True
    )
    return call(
        reduce_p,
        *operands,
        signature=Signature(inputs, "".join(c for i, c in enumerate(axes) if i not in reduced)),
        out_dtype=dtype,
        strategy=strategy,
        reduction=reduction,
    )


def _narrow(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts `x` to `dtype` first, as `jnp` does, unless the kernel's own widening is the same."""
    is_float_to_integer = jnp.issubdtype(x.dtype, jnp.inexact) and dtype != jnp.float32
    widens = x.dtype.itemsize <= dtype.itemsize == 4 and not is_float_to_integer
    return x if widens else x.astype(dtype)
