"""Operations on a tile in registers, whatever its layout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu


def fill(shape: tuple[int, ...], value: Any, dtype: Any, layout: Any) -> jax.Array:
    """A tile of one value. `layout` is None for a scalar."""
    tile = lax.full(shape, value, dtype)
    return tile if layout is None else plgpu.layout_cast(tile, layout)


def fill_zero(shape: tuple[int, ...], dtype: Any, layout: Any) -> jax.Array:
    return fill(shape, 0, dtype, layout)


def cut(tile: jax.Array, axis: int, size: int) -> list[jax.Array]:
    """`tile` in parts of `size` along `axis`, each a whole number of its layout's tiles."""
    before = (slice(None),) * axis
    return [tile[(*before, slice(at, at + size))] for at in range(0, tile.shape[axis], size)]


def mask(tile: jax.Array, hidden: jax.Array | None, value: Any) -> jax.Array:
    """Selects, and never adds or multiplies, so a hidden NaN or infinity leaves no trace."""
    if hidden is None:
        return tile
    return lax.select(hidden, lax.full(tile.shape, value, tile.dtype), tile)


def scale_and_mask(
    tile: jax.Array, scale: jax.Array, hidden: jax.Array | None, value: float
) -> jax.Array:
    """`tile * scale` in f32, with `value` where `hidden`."""
    return mask(tile.astype(jnp.float32) * scale.astype(jnp.float32), hidden, value)
