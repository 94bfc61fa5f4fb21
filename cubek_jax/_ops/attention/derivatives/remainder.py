"""What the output lacks, for the backward pass's sake.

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

_MAGNIFIED = 2.0**8  # Out of f16's subnormal range, and still no larger than the output.
_TRUSTED_BITS = 20  # Of f32's 23. Without the rest, a row with one weight has exactly its value.


def between(out: jax.Array, precise: jax.Array) -> jax.Array:
    return (precise - out) * _MAGNIFIED


def precise_output(out: jax.Array, remainder: jax.Array) -> jax.Array:
    return lax.reduce_precision(out + remainder / _MAGNIFIED, 8, _TRUSTED_BITS)


def merged(
    parts: Sequence[jax.Array], mean: Callable[[jax.Array], jax.Array], dtype: str
) -> list[jax.Array]:
    """The output, and any remainder, from the f32 ones of several sets of keys."""
    out, *remainders = map(mean, parts)
    stored = rounded(out, dtype)
    return [x.astype(dtype) for x in (stored, *(x + between(stored, out) for x in remainders))]
