"""Whole steps of a model's block: a kernel that wins alone can lose among its neighbours."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.case import CUDNN, OURS, XLA, BenchCase, Function, array, label
from cubek_jax._cli.cases.models.snippets import MOST_TRAFFIC, under_auto


@dataclass(frozen=True, kw_only=True)
class Block:
    """A pre-norm block. A decoder's is causal and gated, and an encoder's has biases."""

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
        """Backward, a matmul takes twice its forward flops, and attention 2.5 times."""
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

    def training_step(self, attend: Function, wrap: Function) -> Function:
        """The loss, and the gradients of the input and of every weight."""

        def loss(*inputs: jax.Array) -> jax.Array:
            y = self.apply(functools.partial(attend, is_causal=self.is_decoder), *inputs)
            return jnp.mean(y.astype(jnp.float32) ** 2)

        return jax.value_and_grad(wrap(loss), range(len(self.inputs)))

    def decode_step(self, attend: Function, wrap: Function) -> Function:
        """One new token against full head-major caches. It returns its key and value too."""

        def step(key_cache: jax.Array, value_cache: jax.Array, *inputs: jax.Array) -> Any:
            appended: list[jax.Array] = []

            def with_cache(query: jax.Array, *new: jax.Array) -> jax.Array:
                appended.extend(new)
                return attend(query, key_cache.swapaxes(1, 2), value_cache.swapaxes(1, 2))

            return self.apply(with_cache, *inputs), appended

        return wrap(step)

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
    for kind, block in ("transformer", LLAMA), ("ViT", VIT):
        name = f"{kind} block {label(block.inputs[0])}, training step"
        yield _case(name, block.training_step, block.inputs, block.training_flops)
    name = f"transformer block {label(DECODING.inputs[0])}, decode step, cache of {_CACHE.shape[2]}"
    yield _case(name, DECODING.decode_step, (_CACHE, _CACHE, *DECODING.inputs), None)


def _case(name: str, step: Function, inputs: Any, flops: int | None) -> BenchCase:
    ours = functools.partial(under_auto, step(ck.dot_product_attention, ck.with_kernels))
    contenders: dict[str, list[Function]] = {OURS: [ours]}
    for peer in XLA, CUDNN:
        attend: Any = functools.partial(jax.nn.dot_product_attention, implementation=peer)
        contenders[peer] = [step(attend, lambda function: function)]
    return BenchCase(
        name, inputs, contenders, flops, reports_memory=True, most_traffic=MOST_TRAFFIC
    )
