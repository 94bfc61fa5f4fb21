"""This module decides which attention weights dropout keeps.

XLA draws an odd random word for each query of each head, and one for each key, with threefry. A
weight's random number is the product of its two words, which takes a kernel one instruction. That
is multiply-shift hashing: the numbers of any one row or column are independent and uniform.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._ops.attention.arguments import Operand, Part, Sizes, by_head, indices_of
from cubek_jax._runtime.frontend.arguments import on_auto_axes


def parse_rate(rate: Any, rng: Any) -> float:
    if rate is None or isinstance(rate, jax.core.Tracer) or np.shape(rate):
        raise TypeError(f"dropout_rate must be a Python or NumPy number, got {rate!r}")
    if not 0 <= float(rate) < 1:
        raise ValueError(f"dropout_rate must be from 0 to below 1, got {rate!r}")
    if rate and rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng, such as jax.random.key(0)")
    return float(rate)


def seeds(rng: Any, sizes: Sizes, offset: Any, part: Part) -> dict[str, Operand]:
    try:
        words = jax.random.bits(rng, (2, 2), jnp.uint32)
    except (TypeError, ValueError) as error:
        given = jax.typeof(rng).str_short() if isinstance(rng, jax.Array) else repr(rng)
        raise TypeError(
            f"dropout_rng must be one random key, such as jax.random.key(0), got {given}"
        ) from error

    def draw(words: jax.Array, offset: Any, number: Any) -> tuple[jax.Array, jax.Array]:
        batch, head, q, kv = indices_of(sizes, offset, number)
        return _drawn(words[0], batch, head, q), _drawn(words[1], kv)

    of_queries, of_keys = on_auto_axes(draw, words, offset, part.number)
    return {"query_seeds": by_head(of_queries, sizes), "key_seeds": by_head(of_keys, sizes)}


def drops(query_seeds: jax.Array, key_seeds: jax.Array, rate: float) -> jax.Array:
    return query_seeds * key_seeds < np.int32(int(rate * 2**32) - 2**31)


def _drawn(words: jax.Array, *indices: jax.Array) -> jax.Array:
    """Draws an odd word that depends only on the indices' values, so sharding cannot change it."""

    def one(*at: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        for index in at:
            key = jax.random.fold_in(key, index)
        return lax.bitcast_convert_type(jax.random.key_data(key)[0], jnp.int32) | 1

    return jnp.vectorize(one)(*indices)
