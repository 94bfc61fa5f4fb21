"""Keeps XLA's view of an array the same as a kernel's."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from cubek_jax._runtime.arguments import accumulator_dtype


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in at least f32, with only the digits of `dtype`.

    A cast is not enough: where XLA fuses the producer of a 16-bit array, it skips the rounding.
    """
    wide = accumulator_dtype(x.dtype)
    if not jnp.issubdtype(wide, jnp.floating):
        return x.astype(wide)
    return lax.reduce_precision(x.astype(wide), jnp.finfo(wide).nexp, jnp.finfo(dtype).nmant)
