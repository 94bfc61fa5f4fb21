"""Times a whole transformer block, since a kernel that wins alone can lose in a model."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._cli.cases.case import BenchCase, Function, array, label
from cubek_jax._cli.cases.models.snippets import MOST_TRAFFIC, WITH_CUDNN, timed_under_auto


@dataclass(frozen=True, kw_only=True)
class Block:
    """Runs a pre-norm block in plain JAX: causal and gated if a decoder, with biases if not."""

    batch: int
    length: int
    heads: int
    key_heads: int
    dim: int
    hidden: int
    is_decoder: bool = True

    @property
    def width(self) -> int:
        return self.heads * self.dim

    @property
    def weights(self) -> list[tuple[int, int]]:
        width, keys = self.width, self.key_heads * self.dim
        ups = [(width, self.hidden)] * (2 if self.is_decoder else 1)
        return [(width, width), *[(width, keys)] * 2, (width, width), *ups, (self.hidden, width)]

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return array(self.batch, self.length, self.width), *(array(*x) for x in self.weights)

    @property
    def training_flops(self) -> int:
        """A matmul's backward pass takes twice its forward flops, and attention's 2.5 times."""
        attention = (7 if self.is_decoder else 14) * self.width * self.length
        return self.batch * self.length * (6 * sum(map(math.prod, self.weights)) + attention)

    def apply(self, attend: Function, x: jax.Array, *weights: jax.Array) -> jax.Array:
        to_heads, (out, *ups, down) = weights[:3], weights[3:]
        heads = (self._project(_norm(x), w).reshape(*x.shape[:2], -1, self.dim) for w in to_heads)
        x += self._project(attend(*heads).reshape(x.shape), out)
        first, *gated = (self._project(_norm(x), w) for w in ups)
        return x + self._project(
            jax.nn.silu(first) * gated[0] if gated else jax.nn.gelu(first), down
        )

    def training_step(self, ops: Any, *inputs: jax.Array) -> Any:
        """Returns the loss, and the gradients of the input and of every weight."""

        def loss(*inputs: jax.Array) -> jax.Array:
            attend = functools.partial(ops.dot_product_attention, is_causal=self.is_decoder)
            return jnp.mean(self.apply(attend, *inputs).astype(jnp.float32) ** 2)

        return jax.value_and_grad(ops.with_kernels(loss), range(len(inputs)))(*inputs)

    def decode_step(self, ops: Any, *inputs: jax.Array) -> Any:
        """Runs one token against a full head-major KV cache, and returns its key and value too."""

        def step(keys: jax.Array, values: jax.Array, *inputs: jax.Array) -> Any:
            appended: list[jax.Array] = []

            def attend(query: jax.Array, *new: jax.Array) -> jax.Array:
                appended.extend(new)
                return ops.dot_product_attention(query, keys.swapaxes(1, 2), values.swapaxes(1, 2))

            return self.apply(attend, *inputs), appended

        return ops.with_kernels(step)(*inputs)

    def _project(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        product = (x @ weight) * len(weight) ** -0.5  # The weights are unit normal.
        return product if self.is_decoder else product + weight[0]


def _norm(x: jax.Array) -> jax.Array:
    square = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
    return (x * jax.lax.rsqrt(square + 1e-6)).astype(x.dtype)


LLAMA = Block(batch=4, length=4096, heads=16, key_heads=4, dim=128, hidden=5632)
VIT = Block(batch=256, length=197, heads=12, key_heads=12, dim=64, hidden=3072, is_decoder=False)
DECODING = Block(batch=32, length=1, heads=32, key_heads=8, dim=128, hidden=14336)
_CACHE = array(DECODING.batch, DECODING.key_heads, 8192, DECODING.dim)


def benchmarks() -> Iterator[BenchCase]:
    timed = functools.partial(
        timed_under_auto, peers=WITH_CUDNN, reports_memory=True, most_traffic=MOST_TRAFFIC
    )
    for kind, block in ("transformer", LLAMA), ("ViT", VIT):
        name = f"{kind} block {label(block.inputs[0])}, training step"
        yield timed(name, block.training_step, *block.inputs, flops=block.training_flops)
    name = f"transformer block {label(DECODING.inputs[0])}, decode step, cache of {_CACHE.shape[2]}"
    yield timed(name, DECODING.decode_step, _CACHE, _CACHE, *DECODING.inputs)
