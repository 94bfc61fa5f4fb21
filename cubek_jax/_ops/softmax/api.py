"""This module holds the public functions `ck.softmax` and `ck.log_softmax`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from cubek_jax._core import BlueprintStrategy, letters
from cubek_jax._expr import masks
from cubek_jax._expr.program import Program
from cubek_jax._ops.softmax.primitive import softmax_p
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, as_array, as_scale, conform
from cubek_jax._runtime.frontend.dispatch import jitted
from cubek_jax._runtime.frontend.masks import call_masked, resolve_mask
from cubek_jax.masks import Mask

type Axis = int | Sequence[int] | None


@jitted
def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jax.nn.softmax(x * scale, axis, where)` in f32, and rounds once.

    A masked element gives 0, and a masked NaN reaches neither the result nor a gradient. A row that
    is all masked, or all -inf, gives zeros and zero gradients. Derivatives treat -inf as masked.

    Args:
        x: The logits. The kernel takes bfloat16, float16 and float32.
        axis: The axis or axes to normalise over.
        where: A boolean array that keeps where it is True, and broadcasts against `x` without
            being expanded; or a `ck.masks.Mask` over the last two axes.
        scale: A scalar, which may be traced and differentiated. An f32 array widens the result.
        strategy: `ck.Forced` with a `ReduceBlueprint`, or `ck.Inferred` with `ReduceHints`.
    """
    return _normalise("softmax", x, axis, where, scale, strategy)


@jitted
def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jax.nn.log_softmax(x * scale, axis, where)`, with the arguments of `softmax`.

    A masked element gives -inf, and so does every element of a row that is all -inf.
    """
    return _normalise("log_softmax", x, axis, where, scale, strategy)


def _normalise(
    name: str,
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | Mask | None,
    scale: ArrayLike | None,
    strategy: BlueprintStrategy | None,
) -> jax.Array:
    x = as_array(name, "x", x)
    factor = None if scale is None else as_scale(name, scale)
    program, keep, shape = resolve_mask(name, "where", where, x, ValueError)
    axis = tuple(axis) if isinstance(axis, list) else axis

    def namesake() -> jax.Array:
        logits = jnp.broadcast_to(x if factor is None else x * factor, shape)
        return getattr(jax.nn, name)(logits, axis, None if where is None else True)

    result = jax.eval_shape(namesake)
    wide = accumulator_dtype(result.dtype)
    x, factor = (
        a if accumulator_dtype(a.dtype) == wide else a.astype(wide)
        for a in (jnp.broadcast_to(x, shape), _one(wide) if factor is None else factor)
    )

    def along(x: jax.Array, at: int, program: Program | None, *keep: jax.Array) -> jax.Array:
        params = dict(axis=letters(x.ndim)[at], is_log=name == "log_softmax", mask=program)
        params |= dict(out_dtype=result.dtype, strategy=strategy)
        return call_masked(softmax_p, x, factor, *keep, **params)

    axes = sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim))
    if len(axes) == 1:
        return conform(along(x, axes[0], program, *keep), result)
    if program:
        keep = [masks.visible(program, shape[-2:], (0, 1))]
    return conform(_over_several_axes(along, x, axes, keep), result)


@functools.partial(jax.jit, static_argnums=0, inline=jax.Inline.JAX_EARLY)
def _one(dtype: Any) -> jax.Array:
    """Makes a 1 on the device, because an eager `jnp.ones` would trip a transfer guard."""
    return jnp.ones((), dtype)


def _over_several_axes(
    along: Callable[..., jax.Array], x: jax.Array, axes: list[int], keep: list[Any]
) -> jax.Array:
    """Merges `axes` into one axis for the kernel, which needs no copy if they are adjacent."""
    at = max(axes, default=x.ndim - 1) + 1 - len(axes)
    gathered = tuple(range(at, at + len(axes)))

    def gather(array: jax.Array) -> jax.Array:
        array = lax.expand_dims(array, range(x.ndim - array.ndim))
        sizes = [x.shape[i] if i in axes else size for i, size in enumerate(array.shape)]
        if (sharding := jax.typeof(array).sharding).mesh.explicit_axes:
            spec = (None if i in axes else entry for i, entry in enumerate(sharding.spec))
            array = jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))
        moved = jnp.moveaxis(jnp.broadcast_to(array, sizes), axes, gathered)
        length = math.prod(x.shape[i] for i in axes)
        return moved.reshape(*moved.shape[:at], length, *moved.shape[at + len(axes) :])

    result = along(gather(x), at, None, *map(gather, keep))
    moved_shape = jax.eval_shape(lambda: jnp.moveaxis(x, axes, gathered)).shape
    return jnp.moveaxis(result.reshape(moved_shape), gathered, axes)
