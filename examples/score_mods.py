"""ALiBi, T5's buckets and a soft cap as score functions, each beside the same in plain JAX."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import cubek_jax as ck
from where import kernel_implementation

LENGTH, HEADS, DIM = 128, 2, 64


def alibi(slopes: Array, score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
    return score - slopes[head] * jnp.abs(kv - q)


def relative(table: Array, score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
    return score + table[bucket(kv - q, len(table)), head]


def soft_cap(cap: Array, score: Array, batch: Array, head: Array, q: Array, kv: Array) -> Array:
    return cap * jnp.tanh(score / cap)


def bucket(distance: Array, count: int, farthest: int = 128) -> Array:
    """T5's: half for each direction, and half of those exact and half logarithmic."""
    size, exact = jnp.abs(distance), count // 4
    share = jnp.log(jnp.maximum(size, exact) / exact) / math.log(farthest / exact)
    coarse = jnp.minimum(exact + (share * exact).astype(jnp.int32), 2 * exact - 1)
    return jnp.where(size < exact, size, coarse) + (distance > 0) * 2 * exact


def plain_attention(q: Array, k: Array, v: Array, score_mod: Any, **options: Any) -> Array:
    """Stores every logit. It takes `scale` and `key_value_seq_lengths`."""
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
    *_, kv = indices = jnp.indices(scores.shape, sparse=True)
    logits = score_mod(scores * options.get("scale", q.shape[-1] ** -0.5), *indices)
    lengths = jnp.reshape(options.get("key_value_seq_lengths", k.shape[1]), (-1, 1, 1, 1))
    weights = jax.nn.softmax(logits, where=kv < lengths)
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.grad, argnums=2)
def gradient(attend: Callable[..., Array], score_mod: Any, learned: Array, qkv: Array) -> Array:
    out = attend(*qkv, score_mod=functools.partial(score_mod, learned))
    return jnp.square(out.astype(jnp.float32)).sum()


def main() -> int:
    qkv = jax.random.normal(jax.random.key(0), (3, 1, LENGTH, HEADS, DIM), jnp.bfloat16)
    learned = {
        alibi: 2.0 ** (-8 * jnp.arange(1, HEADS + 1) / HEADS),
        relative: jax.random.normal(jax.random.key(1), (32, HEADS)),
        soft_cap: jnp.float32(2),
    }
    errors = []
    for score_mod, x in learned.items():
        with ck.implementation(kernel_implementation()):
            ours = gradient(ck.dot_product_attention, score_mod, x, qkv)
        with jax.default_matmul_precision("highest"):
            truth = gradient(plain_attention, score_mod, x, qkv.astype(jnp.float32))
        errors.append(jnp.abs(ours - truth).max() / jnp.abs(truth).max())
        print(f"{score_mod.__name__}: the gradient of what it closes over errs by {errors[-1]:.1e}")
    return 0 if max(errors) < 2**-7 else 1


if __name__ == "__main__":
    sys.exit(main())
