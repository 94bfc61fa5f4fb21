"""Times whole steps of a language model, with our operations and with plain JAX's."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._cli.cases.attention.shapes import AttentionShape
from cubek_jax._cli.cases.case import XLA, BenchCase, Function, array
from cubek_jax._cli.cases.models.snippets import MOST_TRAFFIC, WITH_CUDNN, timed_under_auto
from cubek_jax._cli.cases.plain import JAX, jax_with

_DECODED_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class Model:
    """Describes a model, by default with Llama 3 8B's sizes, whose input is the embedded tokens."""

    layers: int
    length: int = 8192
    documents: int | None = None  # The tokens are this many documents of unequal lengths.
    windows: tuple[int | None, ...] = (None,)  # The layers take these counts of keys in turn.
    experts: int = 0
    chosen_experts: int = 2
    width: int = 4096
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    hidden: int = 14336
    vocabulary: int = 128256

    @property
    def weights(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Lists the weights: the last norm's scale and the head, and then each layer's arrays."""
        width, each = self.width, [self.experts] * bool(self.experts)
        norm, query, key = (
            (width,),
            (width, self.heads * self.dim),
            (width, self.key_heads * self.dim),
        )
        shapes = [norm, norm, query, key, key, query[::-1]]
        shapes += [*[(*each, width, self.hidden)] * 2, (*each, self.hidden, width)]
        shapes += [(width, self.experts)] * bool(self.experts)
        return tuple(array(*x) for x in (norm, (width, self.vocabulary), *shapes * self.layers))

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return array(1, self.length, self.width), *self.weights

    @property
    def attentions(self) -> list[AttentionShape]:
        """Describes each layer's attention in training."""
        sizes = 1, self.length, self.heads, self.dim
        whole = AttentionShape(*sizes, is_causal=True, documents=self.documents)
        windows = itertools.islice(itertools.cycle(self.windows), self.layers)
        return [replace(whole, window=(keys - 1, 0)) if keys else whole for keys in windows]

    @property
    def training_flops(self) -> int:
        used = (
            math.prod(x.shape[-2:]) * self.chosen_experts ** (x.ndim - 2)
            for x in self.weights
            if x.ndim > 1
        )
        return 6 * self.length * sum(used) + sum(x.flops for x in self.attentions) * 7 // 2

    def training_step(self, ops: Any) -> Function:
        """Returns a function that gives the loss, and the gradients of all of `inputs`."""

        def loss(x: jax.Array, scale: jax.Array, head: jax.Array, *weights: jax.Array) -> jax.Array:
            shapes = self.attentions
            # The barrier makes the ids unknown until the step runs, as a batch's are.
            ids = lax.optimization_barrier(shapes[0].segment_ids()) if self.documents else None
            attend = functools.partial(ops.dot_product_attention, is_causal=True, segment_ids=ids)
            attends = [functools.partial(attend, local_window_size=each.window) for each in shapes]
            x = self._norm(ops, self._layers(ops, attends, x, weights), scale)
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

        x = self._norm(ops, self._layers(ops, [attend] * self.layers, x, weights), scale)
        return ops.matmul(x, head).argmax(-1), appended

    def _layers(
        self, ops: Any, attends: Sequence[Function], x: jax.Array, weights: Any
    ) -> jax.Array:
        count = len(weights) // self.layers
        for start, attend in zip(range(0, len(weights), count), attends, strict=True):
            first, second, *to_heads, out, gate, up, down = weights[start : start + 9]
            h = self._norm(ops, x, first)
            heads = (ops.matmul(h, w).reshape(*x.shape[:2], -1, self.dim) for w in to_heads)
            x += ops.matmul(attend(*heads).reshape(*x.shape[:2], -1), out) * len(out) ** -0.5
            h = self._norm(ops, x, second)
            if self.experts:
                h = self._mixture(ops, h[0], weights[start + 9], gate, up, down)[None]
            else:
                h = ops.matmul(ops.gated_linear(h, gate, up), down)
            x += h * self.hidden**-0.5
        return x

    def _mixture(self, ops: Any, x: jax.Array, router: jax.Array, *weights: jax.Array) -> jax.Array:
        scores, chosen = lax.top_k(ops.matmul(x, router), self.chosen_experts)
        order, sizes = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=self.experts)
        gate, up = (ops.ragged_dot(x[order // self.chosen_experts], w, sizes) for w in weights[:2])
        out = ops.ragged_dot(jax.nn.silu(gate) * up, weights[2], sizes)[order.argsort()]
        return (out.reshape(*scores.shape, -1) * jax.nn.softmax(scores)[..., None]).sum(1)

    def _norm(self, ops: Any, x: jax.Array, scale: jax.Array) -> jax.Array:
        return ops.rms_norm(x, scale * self.width**-0.5)  # The weights are unit normal.


# All have grouped heads, and are small enough to train on one GPU.
TRAINED = {
    "16 layers on packed documents": Model(layers=16, documents=8, width=2048, dim=64, hidden=8192),
    "12 layers with windows": Model(
        layers=12,
        windows=(*[512] * 5, None),
        width=1152,
        heads=4,
        key_heads=1,
        dim=256,
        hidden=6912,
        vocabulary=262144,
    ),
    "4 layers of 32 experts on packed documents, with windows": Model(
        layers=4,
        documents=8,
        windows=(1024, None),
        experts=32,
        chosen_experts=4,
        width=2048,
        key_heads=4,
        hidden=768,
        vocabulary=151936,
    ),
}


def _recomputed_attention(*arrays: jax.Array, **options: Any) -> jax.Array:
    """Lets plain XLA fit on a GPU. It would keep up to 12 GiB of weights for each layer."""
    return jax.checkpoint(functools.partial(JAX.dot_product_attention, **options))(*arrays)


def _training(name: str, model: Model, **fields: Any) -> BenchCase:
    return timed_under_auto(
        f"language model of {name}, training step",
        lambda ops, *inputs: model.training_step(ops)(*inputs),
        *model.inputs,
        flops=model.training_flops,
        **{"peers": WITH_CUDNN} | fields,
    )


def whole_step(name: str, model: Model) -> BenchCase:
    """Times a training step, and counts its bytes and its memory beside XLA's."""
    peers = WITH_CUDNN | {XLA: [jax_with(dot_product_attention=_recomputed_attention)]}
    return _training(name, model, peers=peers, reports_memory=True, most_traffic=MOST_TRAFFIC)


def benchmarks() -> Iterator[BenchCase]:
    yield _training("16 dense layers", Model(layers=16))
    yield _training("a layer of 8 experts", Model(layers=1, experts=8))
    yield from itertools.starmap(whole_step, TRAINED.items())
    single = Model(layers=1)
    cache = array(_DECODED_BATCH, single.length, single.key_heads, single.dim)
    inputs = cache, cache, array(_DECODED_BATCH, 1, single.width), *single.weights
    name = "language model of a layer, decode step"
    yield timed_under_auto(name, single.decode_step, *inputs, peers=WITH_CUDNN)
