"""A prefix-LM mask of your own, run inside the attention kernel under a forced blueprint."""

import dataclasses
import sys

import jax
import jax.numpy as jnp

import cubek_jax as ck
from where import kernel_implementation

LENGTH, PREFIX = 192, 48


@dataclasses.dataclass(frozen=True)
class Prefix(ck.masks.Mask):
    """Keeps the first `length` keys."""

    length: int

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        return col >= self.length


@jax.jit
def prefix_lm(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    mask = ck.masks.Causal() | Prefix(PREFIX)  # What either keeps. No array is made of it.
    blueprint = ck.AttentionBlueprint(block_queries=128, block_keys=64, pipeline_depth=2)
    return ck.dot_product_attention(q, k, v, mask=mask, strategy=ck.Forced(blueprint))


def main() -> int:
    qkv = jax.random.normal(jax.random.key(0), (3, 1, LENGTH, 2, 64), jnp.bfloat16)
    print(ck.explain(prefix_lm, *qkv))
    with ck.implementation(kernel_implementation()):
        ours = prefix_lm(*qkv)
    dense = jnp.tri(LENGTH, dtype=bool) | (jnp.arange(LENGTH) < PREFIX)
    error = jnp.abs(ours - jax.nn.dot_product_attention(*qkv.astype(jnp.float32), mask=dense)).max()
    print(f"\nThe largest difference from jax.nn in f32, with a dense mask: {error:.1e}")
    return 0 if error < 2**-6 else 1


if __name__ == "__main__":
    sys.exit(main())
