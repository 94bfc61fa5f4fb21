"""The forward pass saves its output's rounding error, so that the backward pass is accurate.

A row of the logits' gradient is `weights * (cotangent . v - delta)`, where `delta` is
`cotangent . out`. Any error in `delta` keeps that row from summing to zero, and what the keys have
in common then multiplies it. The output has two such errors, each in proportion to what the values
have in common: it is rounded, and its rounded weights do not sum to one. The *remainder* undoes
both. It has the output's shape and dtype.
"""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from cubek_jax._runtime.rounding import rounded

_MAGNIFIED = 2.0**8  # This lifts it out of f16's subnormal range, yet keeps it below the output.
_TRUSTED_BITS = 20  # Dropping f32's last 3 bits lets a row with one weight equal its value exactly.


def between(out: jax.Array, precise: jax.Array) -> jax.Array:
    return (precise - out) * _MAGNIFIED


def precise_output(out: jax.Array, remainder: jax.Array) -> jax.Array:
    return lax.reduce_precision(out + remainder / _MAGNIFIED, 8, _TRUSTED_BITS)


def merged(
    parts: Sequence[jax.Array], mean: Callable[[jax.Array], jax.Array], dtype: str
) -> list[jax.Array]:
    """Returns the output, and any remainder, from the f32 ones of several sets of keys."""
    out, *remainders = map(mean, parts)
    stored = rounded(out, dtype)
    return [x.astype(dtype) for x in (stored, *(x + between(stored, out) for x in remainders))]
