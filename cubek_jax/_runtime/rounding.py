"""These functions round in ways that XLA cannot skip, and subtract without rounding."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from cubek_jax._runtime.frontend.arguments import accumulator_dtype


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `x` in at least f32, rounded to the digits of `dtype`.

    A cast is not enough: where XLA fuses the producer of a 16-bit array, it skips the rounding.
    """
    wide = accumulator_dtype(x.dtype)
    if not jnp.issubdtype(wide, jnp.floating):
        return x.astype(wide)
    return lax.reduce_precision(x.astype(wide), jnp.finfo(wide).nexp, jnp.finfo(dtype).nmant)


def as_float16(x: jax.Array) -> jax.Array:
    """Rounds f32 to the range and digits of f16. XLA would drop a cast there and back."""
    subnormal = jnp.round(x * 2.0**24) * 2.0**-24
    return jnp.where(abs(x) < 2.0**-14, subnormal, lax.reduce_precision(x, 5, 10))


def shared_offset(x: jax.Array, axis: int, where: jax.Array | None = None) -> jax.Array:
    """Returns a number near the mean along `axis` that each element can subtract exactly.

    Subtracting it makes no element larger, so it is zero unless all are finite and of one sign.
    """
    wide = rounded(lax.stop_gradient(x), x.dtype)
    counted = jnp.broadcast_to(True if where is None else where, x.shape)
    low = wide.min(axis, where=counted, initial=jnp.inf)
    high = wide.max(axis, where=counted, initial=-jnp.inf)
    mean = wide.sum(axis, where=counted) / counted.sum(axis, dtype=wide.dtype)
    nearest, farthest = (f(abs(low), abs(high)) for f in (jnp.minimum, jnp.maximum))
    # `x - c` is exact if c is a multiple of the last place of x, and at most twice x.
    info = jnp.finfo(x.dtype)
    power = lax.reduce_precision(farthest, jnp.finfo(wide.dtype).nexp, 0)
    place = jnp.maximum(power, float(info.tiny)) * float(info.eps)
    offset = jnp.floor(jnp.minimum(abs(mean), 2 * nearest) / place) * place * jnp.sign(mean)
    is_shared = ((low > 0) | (high < 0)) & jnp.isfinite(offset)
    return jnp.where(is_shared, offset, 0).astype(x.dtype)
