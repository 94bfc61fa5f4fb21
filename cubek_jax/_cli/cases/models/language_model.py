"""Times whole steps of a language model, with our operations and with plain JAX's."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._cli.cases.case import BenchCase, Function, array
from cubek_jax._cli.cases.models.snippets import WITH_CUDNN, timed_under_auto

_CHOSEN_EXPERTS = 2
_DECODED_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class Model:
    """Describes a model with Llama 3 8B's sizes, whose input is the embedded tokens."""

    layers: int
    length: int = 8192
    experts: int = 0
    width: int = 4096
    key_width: int = 1024
    dim: int = 128
    hidden: int = 14336
    vocabulary: int = 128256

    @property
    def weights(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Lists the weights: the last norm's scale and the head, and then each layer's arrays."""
        width, each = self.width, [self.experts] * bool(self.experts)
        norm, square, key = (width,), (width, width), (width, self.key_width)
        shapes = [norm, norm, square, key, key, square]
        shapes += [*[(*each, width, self.hidden)] * 2, (*each, self.hidden, width)]
        shapes += [(width, self.experts)] * bool(self.experts)
        return tuple(array(*x) for x in (norm, (width, self.vocabulary), *shapes * self.layers))

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return array(1, self.length, self.width), *self.weights

    @property
    def training_flops(self) -> int:
        used = (
            math.prod(x.shape[-2:]) * _CHOSEN_EXPERTS ** (x.ndim - 2)
            for x in self.weights
            if x.ndim > 1
        )
        return self.length * (6 * sum(used) + 7 * self.layers * self.width * self.length)

    def training_step(self, ops: Any) -> Function:
        """Returns a function that gives the loss, and the gradients of all of `inputs`."""

        def loss(x: jax.Array, scale: jax.Array, head: jax.Array, *weights: jax.Array) -> jax.Array:
            attend = functools.partial(ops.dot_product_attention, is_causal=True)
            x = self._norm(ops, self._layers(ops, attend, x, weights), scale)
            labels = jnp.arange(self.length)[None] % self.vocabulary
            return ops.linear_cross_entropy(x, head, labels).mean()

        return jax.value_and_grad(loss, range(len(self.inputs)))

    def decode_step(self, ops: Any, keys: jax.Array, values: jax.Array, *inputs: jax.Array) -> Any:
        """Returns the next tokens, and the new keys and values. All layers read one KV cache."""
        x, scale, head, *weights = inputs
        appended: list[jax.Array] = []

        def attend(query: jax.Array, *new: jax.Array) -> jax.Array:
            appended.extend(new)
            return ops.dot_product_attention(query, keys, values)

        x = self._norm(ops, self._layers(ops, attend, x, weights), scale)
        return ops.matmul(x, head).argmax(-1), appended

    def _layers(self, ops: Any, attend: Function, x: jax.Array, weights: Any) -> jax.Array:
        count = len(weights) // self.layers
        for start in range(0, len(weights), count):
            first, second, *to_heads, out, gate, up, down = weights[start : start + 9]
            h = self._norm(ops, x, first)
            heads = (ops.matmul(h, w).reshape(*x.shape[:2], -1, self.dim) for w in to_heads)
            x += ops.matmul(attend(*heads).reshape(x.shape), out) * self.width**-0.5
            h = self._norm(ops, x, second)
            if self.experts:
                h = self._mixture(ops, h[0], weights[start + 9], gate, up, down)[None]
            else:
                h = ops.matmul(ops.gated_linear(h, gate, up), down)
            x += h * self.hidden**-0.5
        return x

    def _mixture(self, ops: Any, x: jax.Array, router: jax.Array, *weights: jax.Array) -> jax.Array:
        scores, chosen = lax.top_k(ops.matmul(x, router), _CHOSEN_EXPERTS)
        order, sizes = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=self.experts)
        gate, up = (ops.ragged_dot(x[order // _CHOSEN_EXPERTS], w, sizes) for w in weights[:2])
        out = ops.ragged_dot(jax.nn.silu(gate) * up, weights[2], sizes)[order.argsort()]
        return (out.reshape(*scores.shape, -1) * jax.nn.softmax(scores)[..., None]).sum(1)

    def _norm(self, ops: Any, x: jax.Array, scale: jax.Array) -> jax.Array:
        return ops.rms_norm(x, scale * self.width**-0.5)  # The weights are unit normal.


def benchmarks() -> Iterator[BenchCase]:
    dense, mixture, single = Model(layers=16), Model(layers=1, experts=8), Model(layers=1)
    for name, model in ("16 dense layers", dense), ("a layer of 8 experts", mixture):
        yield timed_under_auto(
            f"language model of {name}, training step",
            lambda ops, *inputs, model=model: model.training_step(ops)(*inputs),
            *model.inputs,
            peers=WITH_CUDNN,
            flops=model.training_flops,
        )
    cache = array(_DECODED_BATCH, single.length, single.key_width // single.dim, single.dim)
    inputs = cache, cache, array(_DECODED_BATCH, 1, single.width), *single.weights
    name = "language model of a layer, decode step"
    yield timed_under_auto(name, single.decode_step, *inputs, peers=WITH_CUDNN)
