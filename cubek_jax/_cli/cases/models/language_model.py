"""Whole steps of a language model, written once for our operations and for plain JAX's."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import cubek_jax as ck
from cubek_jax._cli.cases.case import CUDNN, OURS, XLA, BenchCase, Function, array
from cubek_jax._cli.cases.cross_entropy import linear_cross_entropy
from cubek_jax._cli.cases.gated_linear import gated_linear
from cubek_jax._cli.cases.models.snippets import under_auto
from cubek_jax._cli.cases.norm import rms_norm

_CHOSEN_EXPERTS = 2
_DECODED_BATCH = 32


def plain_jax(attention: Any = XLA) -> SimpleNamespace:
    """Its namesakes of what a model takes from `ck`."""
    return SimpleNamespace(
        dot_product_attention=functools.partial(
            jax.nn.dot_product_attention, implementation=attention
        ),
        matmul=jnp.matmul,
        ragged_dot=lax.ragged_dot,
        rms_norm=rms_norm,
        gated_linear=gated_linear,
        linear_cross_entropy=linear_cross_entropy,
    )


@dataclass(frozen=True, kw_only=True)
class Model:
    """Llama 3 8B's sizes, from the embedded tokens on. Each layer has its own arrays."""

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
        """The last norm's and the head's, then the layers'."""
        width, each = self.width, [self.experts] * bool(self.experts)
        shapes = [
            (width,),
            (width,),
            (width, width),
            *[(width, self.key_width)] * 2,
            (width, width),
        ]
        shapes += [*[(*each, width, self.hidden)] * 2, (*each, self.hidden, width)]
        shapes += [(width, self.experts)] * bool(self.experts)
        return tuple(array(*x) for x in ((width,), (width, self.vocabulary), *shapes * self.layers))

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
        """The loss, and the gradients of the input and of every weight."""

        def loss(x: jax.Array, scale: jax.Array, head: jax.Array, *weights: jax.Array) -> jax.Array:
            attend = functools.partial(ops.dot_product_attention, is_causal=True)
            x = self._norm(ops, self._layers(ops, attend, x, weights), scale)
            return ops.linear_cross_entropy(
                x, head, jnp.arange(self.length)[None] % self.vocabulary
            ).mean()

        return jax.value_and_grad(loss, range(len(self.inputs)))

    def decode_step(self, ops: Any) -> Function:
        """The next tokens, and the new keys and values. The layers read one full cache."""

        def step(keys: jax.Array, values: jax.Array, x: jax.Array, *weights: jax.Array) -> Any:
            appended: list[jax.Array] = []

            def attend(query: jax.Array, *new: jax.Array) -> jax.Array:
                appended.extend(new)
                return ops.dot_product_attention(query, keys, values)

            x = self._norm(ops, self._layers(ops, attend, x, weights[2:]), weights[0])
            return ops.matmul(x, weights[1]).argmax(-1), appended

        return step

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
        yield _case(
            f"{name}, training step", model.training_step, model.inputs, model.training_flops
        )
    cache = array(_DECODED_BATCH, single.length, single.key_width // single.dim, single.dim)
    inputs = cache, cache, array(_DECODED_BATCH, 1, single.width), *single.weights
    yield _case("a layer, decode step", single.decode_step, inputs, None)


def _case(name: str, step: Function, inputs: Any, flops: int | None) -> BenchCase:
    contenders = {OURS: [functools.partial(under_auto, step(ck))]}
    peers = {peer: [step(plain_jax(peer))] for peer in (XLA, CUDNN)}
    return BenchCase(f"language model of {name}", inputs, contenders | peers, flops)
