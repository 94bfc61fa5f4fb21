"""Sums of exponentials that cannot overflow, built up one element or one part at a time."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._mosaic import tile_ops

# The largest exponent, then sums whose terms are each weighted by exp(exponent - largest).
type Sums = Sequence[jax.Array]

LOG2_E = math.log2(math.e)


def gap(x: jax.Array, top: jax.Array) -> jax.Array:
    """`x - top`, and exactly zero where they are equal.

    That covers two infinities. It also covers an `x` that is a product, which the compiler may
    fuse into the subtraction unrounded.
    """
    return tile_ops.mask(x - top, x == top, 0)


def exp(x: jax.Array) -> jax.Array:
    return lax.exp2(x * LOG2_E)


def merge(first: Sums, second: Sums) -> list[jax.Array]:
    """Only the part with the lower top is rescaled, so this takes one exponential."""
    (top, *sums), (other_top, *others) = first, second
    decay, rises = exp(-jnp.abs(gap(other_top, top))), other_top > top
    merged = (
        tile_ops.select(rises, own * decay + other, own + other * decay)
        for own, other in zip(sums, others, strict=True)
    )
    return [lax.max(top, other_top), *merged]


def merge_along(
    parts: Sums,
    reduce: Callable[[Callable[..., jax.Array], jax.Array], jax.Array],
    spread: Callable[[jax.Array], jax.Array],
) -> list[jax.Array]:
    """`merge` along the axis that `reduce(op, x)` takes away and `spread(x)` puts back."""
    tops, *sums = parts
    top = reduce(lax.reduce_max, tops)
    decay = exp(gap(tops, spread(top)))
    return [top, *(reduce(lax.reduce_sum, each * decay) for each in sums)]


def merge_logs(
    tops: jax.Array, log_totals: jax.Array, unit: jax.Array | float = 1.0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Outside a kernel, joins parts along axis 0 whose logsumexps are `top * unit + log_total`.

    Returns the whole's `top` and `log_total`, and the logarithm of each part's share.
    """
    top = tops.max(0)
    logs = gap(tops, jnp.broadcast_to(top, tops.shape)) * unit + log_totals
    log_total = jnp.log(jnp.exp(logs).sum(0))
    return top, log_total, logs - log_total


def shares(log_shares: jax.Array) -> jax.Array:
    """From `merge_logs`. They sum to one, whatever the rounding of their logarithms."""
    weights = jnp.exp(log_shares)
    return weights / weights.sum(0)


def divisor(top: jax.Array, total: jax.Array) -> jax.Array:
    """What normalises a row. One with nothing in it becomes zeros, and one with +inf NaN."""
    return tile_ops.mask(tile_ops.mask(total, top == -jnp.inf, jnp.inf), top == jnp.inf, jnp.nan)
