"""This module holds the public function `ck.scale_and_mask`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cubek_jax._core import BlueprintStrategy
from cubek_jax._ops.scale_and_mask.primitive import scale_and_mask_p
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, as_array, as_scale, conform
from cubek_jax._runtime.frontend.dispatch import jitted
from cubek_jax._runtime.frontend.masks import call_masked, resolve_mask
from cubek_jax.masks import Mask


@jitted
def scale_and_mask(
    x: ArrayLike,
    scale: ArrayLike,
    mask: ArrayLike | Mask | None = None,
    *,
    fill: float = -math.inf,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `jnp.where(mask, x * scale, fill)` in one kernel.

    A Python float scale keeps `x`'s dtype, and an f32 array promotes it. The product is computed in
    f32 and rounded once. A masked NaN or infinity reaches neither the result nor a gradient.

    Args:
        x: The array. The kernel takes bfloat16, float16 and float32.
        scale: A scalar, which may be traced and differentiated.
        mask: A boolean array that keeps where it is True, and broadcasts against `x` without
            being expanded; or a `ck.masks.Mask` over the last two axes; or None.
        fill: The constant that replaces masked elements, such as `jnp.finfo(x.dtype).min`.
        strategy: `ck.Forced` with a `ScaleAndMaskBlueprint`, or `ck.Inferred` with
            `ScaleAndMaskHints`.
    """
    x, scale = as_array("scale_and_mask", "x", x), as_scale("scale_and_mask", scale)
    fill_value = _constant(fill)
    program, keep, shape = resolve_mask("scale_and_mask", "mask", mask, x, TypeError)

    dtype, is_weak = jax.dtypes.result_type(
        x, scale, *([] if mask is None else [fill]), return_weak_type_flag=True
    )
    params: Any = dict(out_dtype=dtype, strategy=strategy, mask=program, fill=fill_value.hex())
    scaled = call_masked(scale_and_mask_p, *_factors(x, scale, dtype), *keep, **params)
    return conform(scaled, jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak))


def _factors(x: jax.Array, scale: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """Casts each to the dtype of the computation, except floats that the kernel widens itself."""
    product_dtype = jnp.result_type(x, scale)
    if product_dtype != dtype and not jnp.issubdtype(product_dtype, jnp.inexact):
        x, scale = x * scale, jnp.ones((), dtype)  # Integers wrap before the fill promotes them.
    wide = accumulator_dtype(dtype)
    return [a if accumulator_dtype(a.dtype) == wide else a.astype(wide) for a in (x, scale)]


def _constant(fill: float) -> float:
    if isinstance(fill, jax.core.Tracer):
        raise TypeError("fill must be a constant, but it is traced; pass a Python float")
    if not isinstance(fill, int | float | np.generic | np.ndarray | jax.Array) or np.ndim(fill):
        raise TypeError(f"fill must be a real scalar, got {fill!r}")
    return float(fill)
