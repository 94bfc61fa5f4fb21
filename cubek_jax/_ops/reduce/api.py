"""This module holds the public reductions, from `ck.sum` to `ck.logsumexp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from cubek_jax._core import MAX_EXTENT, BlueprintStrategy, Signature, letters
from cubek_jax._ops.reduce.primitive import reduce_p
from cubek_jax._ops.reduce.problem import POSITIONS
from cubek_jax._runtime.define import call
from cubek_jax._runtime.frontend.arguments import (
    accumulator_dtype,
    as_array,
    conform,
    drop_broadcast_axes,
    result_of,
    unreduced_in,
)
from cubek_jax._runtime.frontend.dispatch import jitted

type Axis = int | Sequence[int] | None

_BINARY = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
_ON_BOOLEANS = {"sum": "any", "prod": "all"}


def _like_numpy[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Jits a reduction, and lets callers pass its array as `a=`, as in NumPy."""
    dispatch = jitted(function)

    @functools.wraps(function)
    def renaming(*args: P.args, **kwargs: P.kwargs) -> R:
        if "a" in kwargs:
            if args or "x" in kwargs:
                raise TypeError(f"{function.__name__} got its array twice: a= stands for x=")
            kwargs["x"] = kwargs.pop("a")
        return dispatch(*args, **kwargs)

    return renaming


@_like_numpy
def sum(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    out_sharding: Any = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.sum`. Floats accumulate in f32 and small integers in 32 bits, in a fixed order.

    The reductions' kernels take bf16, f16, f32, booleans, and integers of up to 32 bits.

    Args:
        x: The array, which may also be passed as `a`.
        axis: The axis or axes to reduce. None reduces all of them.
        dtype: The result's dtype.
        out: It must be None, as in JAX.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        initial: A scalar that the reduction starts from.
        where: A boolean array that broadcasts against `x`. Only its True elements count.
        promote_integers: Whether narrow integers give a result of the default integer width.
        out_sharding: The result's sharding, on a mesh with Explicit axes.
        strategy: `ck.Forced` with a `ReduceBlueprint`, or `ck.Inferred` with `ReduceHints`.
    """
    options = dict(dtype=dtype, out=out, keepdims=keepdims, promote_integers=promote_integers)
    total = _as_in_jax(jnp.sum, x, axis, strategy, where=where, initial=initial, **options)
    return total if out_sharding is None else jax.sharding.reshard(total, out_sharding)


@_like_numpy
def prod(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.prod`, with derivatives that are right at zeros. Arguments are as in `sum`."""
    options = dict(dtype=dtype, out=out, keepdims=keepdims, promote_integers=promote_integers)
    return _as_in_jax(jnp.prod, x, axis, strategy, where=where, initial=initial, **options)


@_like_numpy
def mean(
    x: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.mean` in f32, and rounds once. Arguments are as in `sum`."""
    x, options = as_array("mean", "x", x), dict(axis=axis, dtype=dtype, out=out, keepdims=keepdims)
    result = result_of(jnp.mean, x, where=where, **options)
    x = _narrow(x, result.dtype)
    if where is None and jnp.issubdtype(result.dtype, jnp.inexact):
        return conform(_reduce("mean", x, axis, None, result.dtype, strategy), result)
    total = _reduce("sum", x, axis, where, accumulator_dtype(result.dtype), strategy)
    visible = jnp.broadcast_to(True if where is None else where, x.shape)
    count = jnp.sum(visible, axis).astype(total.dtype)
    return conform(jax.lax.div(total, count), result)


@_like_numpy
def max(
    x: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    out_sharding: Any = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.max`. NaN wins, and ties share the gradient. Arguments are as in `sum`."""
    options = dict(out=out, keepdims=keepdims, where=where, initial=initial)
    largest = _as_in_jax(jnp.max, x, axis, strategy, **options)
    return largest if out_sharding is None else jax.sharding.reshard(largest, out_sharding)


@_like_numpy
def min(
    x: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.min`. NaN wins, and ties share the gradient. Arguments are as in `sum`."""
    options = dict(out=out, keepdims=keepdims, where=where, initial=initial)
    return _as_in_jax(jnp.min, x, axis, strategy, **options)


@_like_numpy
def max_abs(
    x: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.max(jnp.abs(x))` in one pass. Arguments are as in `sum`.

    It gives 0 if `where` keeps nothing. As in `jnp.abs`, the lowest signed integer stays negative,
    so any other element beats it, and with `where` so does 0.
    """
    x = as_array("max_abs", "x", x)

    def namesake(x: jax.Array, **options: Any) -> jax.Array:
        return jnp.max(jnp.abs(x), initial=0, **options)

    result = result_of(namesake, x, where=where, axis=axis, keepdims=keepdims)
    largest = _reduce("max_abs", x, axis, where, result.dtype, strategy)
    if where is not None or x.size == 0:
        largest = jnp.where(largest < 0, jnp.zeros_like(largest), largest)
    return conform(largest, result)


@_like_numpy
def argmax(
    x: ArrayLike,
    axis: int | None = None,
    out: None = None,
    keepdims: bool | None = False,
    *,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.argmax` over one axis or all: the first NaN, or else the first maximum."""
    return _as_in_jax(jnp.argmax, x, axis, strategy, out=out, keepdims=keepdims)


@_like_numpy
def argmin(
    x: ArrayLike,
    axis: int | None = None,
    out: None = None,
    keepdims: bool | None = False,
    *,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.argmin` over one axis or all: the first NaN, or else the first minimum."""
    return _as_in_jax(jnp.argmin, x, axis, strategy, out=out, keepdims=keepdims)


@_like_numpy
def any(
    x: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.any`. Arguments are as in `sum`."""
    return _as_in_jax(jnp.any, x, axis, strategy, where=where, out=out, keepdims=keepdims)


@_like_numpy
def all(
    x: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.all`. Arguments are as in `sum`."""
    return _as_in_jax(jnp.all, x, axis, strategy, where=where, out=out, keepdims=keepdims)


@_like_numpy
def logsumexp(
    x: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    strategy: BlueprintStrategy | None = None,
) -> Any:
    """Computes `jax.nn.logsumexp` in one pass over `x`.

    A row that is all masked, or all -inf, gives -inf and a zero gradient. `b` weighs the
    exponentials, and `return_sign` returns `(log(abs(sum)), sign(sum))`; either takes two passes.
    The other arguments are as in `sum`.
    """
    x = as_array("logsumexp", "x", x)
    if b is None and not return_sign:
        return _as_in_jax(jax.nn.logsumexp, x, axis, strategy, where=where, keepdims=keepdims)
    given = dict(a=x, axis=axis, b=b, keepdims=keepdims, where=where)
    result = result_of(jax.nn.logsumexp, **given)
    dtype = accumulator_dtype(result.dtype)
    x, b = jnp.broadcast_arrays(x.astype(dtype), jnp.asarray(1 if b is None else b, dtype))
    if where is not None:  # This keeps a hidden NaN out of the gradients.
        x, b = jnp.where(where, x, -jnp.inf), jnp.where(where, b, 0)
    x = jnp.where(b != 0, x, -jnp.inf)
    options: Any = {"keepdims": True, "strategy": strategy}
    shift = max(jax.lax.stop_gradient(x.real), axis, initial=-jnp.inf, **options)
    shift = jnp.where(jnp.isfinite(shift), shift, 0).astype(dtype)
    total = sum(b * jnp.exp(x - shift), axis, **options)
    if not return_sign:
        return conform(jnp.log(total) + shift, result)
    size, sign = result_of(jax.nn.logsumexp, **given, return_sign=True)
    return conform(jnp.log(jnp.abs(total)) + shift.real, size), conform(jnp.sign(total), sign)


def _as_in_jax(
    namesake: Callable[..., Any], x: ArrayLike, axis: Any, strategy: Any, **options: Any
) -> jax.Array:
    """Computes `namesake(x, axis, **options)` with our primitive."""
    x = as_array(name := namesake.__name__, "x", x)
    result = result_of(namesake, x, axis=axis, **options)
    if unreduced_in(result):  # Our primitive would have the devices sum the whole of `x` first.
        return namesake(x, axis=axis, **options)
    wide, where, initial = result.dtype, options.get("where"), options.get("initial")
    if name in POSITIONS:
        x, axis = (x.ravel(), 0) if axis is None else (x, axis)
        is_short = isinstance(x.shape[axis], int) and x.shape[axis] <= MAX_EXTENT
        wide = jnp.int32 if is_short else wide
    elif name in _ON_BOOLEANS:
        x, name = _narrow(x, wide), _ON_BOOLEANS[name] if wide == jnp.bool_ else name
        wide = wide if initial is None else accumulator_dtype(wide)
    total = _reduce(name, x, axis, where, wide, strategy)
    if initial is not None:
        total = _BINARY[namesake.__name__](jnp.asarray(initial).astype(wide), total)
    return conform(total, result)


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
