"""A Llama-style block's training step: a kernel that wins alone can lose in a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

BATCH, LENGTH, HEADS, KEY_HEADS, DIM, HIDDEN = 4, 4096, 16, 4, 128, 5632
WIDTH = HEADS * DIM
NAME = f"transformer block bf16 {BATCH}x{LENGTH}x{WIDTH}, training step"

_WEIGHTS = [
    (WIDTH, HEADS * DIM),
    *[(WIDTH, KEY_HEADS * DIM)] * 2,
    (HEADS * DIM, WIDTH),
    *[(WIDTH, HIDDEN)] * 2,
    (HIDDEN, WIDTH),
]
INPUTS = tuple(jax.ShapeDtypeStruct(s, "bfloat16") for s in ((BATCH, LENGTH, WIDTH), *_WEIGHTS))
# Forward, a matmul takes 2 flops for each weight and token, and causal attention half of 4 * DIM
# for each logit. Backward they take 2 and 2.5 times that.
FLOPS = BATCH * LENGTH * (6 * sum(m * n for m, n in _WEIGHTS) + 7 * WIDTH * LENGTH)


def training_step(
    attend: Callable[..., jax.Array], wrap: Callable[[Any], Any] = lambda function: function
) -> Callable[..., Any]:
    """The loss, and the gradients of the input and of every weight."""

    def project(x: jax.Array, weight: jax.Array) -> jax.Array:
        return (x @ weight) * len(weight) ** -0.5  # The weights are unit normal.

    def norm(x: jax.Array) -> jax.Array:
        square = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
        return (x * jax.lax.rsqrt(square + 1e-6)).astype(x.dtype)

    def loss(x: jax.Array, *weights: jax.Array) -> jax.Array:
        *to_heads, out, gate, up, down = weights
        heads = (project(norm(x), w).reshape(BATCH, LENGTH, -1, DIM) for w in to_heads)
        x += project(attend(*heads, is_causal=True).reshape(x.shape), out)
        x += project(jax.nn.silu(project(norm(x), gate)) * project(norm(x), up), down)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return jax.value_and_grad(wrap(loss), range(len(INPUTS)))
