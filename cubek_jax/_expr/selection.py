"""Selects between tiles in a kernel's registers, or between plain arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def select(condition: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    """Stands in for `lax.select`, which kernels must not call themselves.

    When `if_true` is a constant, Mosaic takes the result to be unsigned, like the condition.
    Converting it to that and back costs no instruction, and restores its sign.
    """
    chosen = lax.select(condition, if_true, if_false)
    return chosen.astype(jnp.uint32).astype(jnp.int32) if chosen.dtype == jnp.int32 else chosen


def mask(tile: jax.Array, hidden: jax.Array | None, value: Any) -> jax.Array:
    """Puts `value` where `hidden`. It selects, so a hidden NaN or infinity leaves no trace."""
    if hidden is None:
        return tile
    return select(hidden, lax.full(tile.shape, value, tile.dtype), tile)
