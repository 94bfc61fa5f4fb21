"""Cases for score functions, sinks, dropout, irregular masks, caches and tangents."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax._cli.cases.attention.shapes import AttentionShape

type Feature = Literal[
    "ALiBi", "table bias", "sinks", "dropout", "quarter mask", "pages", "fp8 pages"
]

_BUCKETS, _PAGE_SIZE, _RATE = 32, 16, 0.1


@dataclass(frozen=True)
class Stripes(ck.masks.Mask):
    """Keeps a quarter of the squares of this side."""

    side: int

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        return (row // self.side + col // self.side) % 4 != 0


@dataclass(frozen=True)
class FeatureCase:
    """Its inputs are the query, the key, the value and anything that is learned."""

    feature: Feature
    shape: AttentionShape

    @property
    def name(self) -> str:
        return f"{self.shape.name}, {self.feature}"

    @property
    def is_paged(self) -> bool:
        return self.feature.endswith("pages")

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        (q, k, _), heads = self.shape.inputs, self.shape.heads
        if self.is_paged:
            dtype = "float8_e4m3fn" if self.feature == "fp8 pages" else k.dtype
            k = jax.ShapeDtypeStruct((self._page_table().size, _PAGE_SIZE, *k.shape[2:]), dtype)
        learned = {"sinks": (heads,), "table bias": (_BUCKETS, heads)}.get(self.feature)
        return q, k, k, *([jax.ShapeDtypeStruct(learned, q.dtype)] if learned else [])

    @property
    def flops(self) -> int:
        return self.shape.flops // (4 if self.feature == "quarter mask" else 1)

    @property
    def filled_bytes(self) -> int:
        return replace(self.shape, dtype=self.inputs[1].dtype.name).filled_bytes

    def ours(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> jax.Array:
        def score_mod(score: jax.Array, _: Any, head: Any, q: Any, kv: Any) -> jax.Array:
            return score + self._bias(head, kv - q, *learned)

        options: dict[str, Any] = {"score_mod": score_mod}
        if self.is_paged:
            options = {"page_table": self._page_table()}
        elif self.feature == "sinks":
            options = {"sinks": learned[0]}
        elif self.feature == "dropout":
            options = {"dropout_rate": _RATE, "dropout_rng": jax.random.key(0)}
        elif self.feature == "quarter mask":
            options = {"mask": self._stripes}
        options |= self.shape.shared_options()
        return ck.dot_product_attention(q, k, v, strategy=self.shape.strategy, **options)

    def plain(self, q: jax.Array, k: jax.Array, v: jax.Array, *_: jax.Array) -> jax.Array:
        """Ours, without the feature."""
        return self.shape.ours(q, k, v)

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> jax.Array:
        shape, (k, v) = self.shape, self._in_order(q, k, v)
        scores, (bias, mask) = shape.scores(q, k), self._arrays(*learned)
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        weights = shape.weights(scores, 0 if bias is None else bias)
        if self.feature == "sinks":
            lse = jax.nn.logsumexp(scores, -1, keepdims=True, where=weights > 0)
            weights *= jax.nn.sigmoid(lse - learned[0][:, None, None])
        if self.feature == "dropout":
            weights *= self._dropout_factors()
        return shape.weighed(weights.astype(v.dtype), v)

    def through_xla(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> Any:
        if self.is_paged:  # `reference` would copy the cache for each head that shares it.
            return self._through(jax.nn.dot_product_attention, q, k, v, implementation="xla")
        if self.feature != "dropout":
            return self.reference(q, k, v, *_widened(learned))
        weights = self.shape.weights(self.shape.scores(q, k))
        kept = jax.random.bernoulli(jax.random.key(0), 1 - _RATE, weights.shape)
        return self.shape.weighed((weights * kept / (1 - _RATE)).astype(v.dtype), v)

    def through_cudnn(self, *inputs: jax.Array) -> Any:
        return self._through(jax.nn.dot_product_attention, *inputs, implementation="cudnn")

    def through_tokamax(self, *inputs: jax.Array) -> Any:
        return self._through(importlib.import_module("tokamax").dot_product_attention, *inputs)

    def _through(
        self, attend: Callable[..., Any], q: Any, k: Any, v: Any, *learned: Any, **options: Any
    ) -> Any:
        """For a peer that takes a whole bias, a whole mask and a cache in order."""
        bias, mask = self._arrays(*_widened(learned))
        bias = None if bias is None else bias.astype(q.dtype)
        return attend(
            q, *self._in_order(q, k, v), bias, mask, **self.shape.shared_options(), **options
        )

    def _arrays(self, *learned: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
        _, head, row, column = jnp.indices(
            (1, self.shape.heads, *[self.shape.queries] * 2), sparse=True
        )
        has_bias, has_mask = self.feature in ("ALiBi", "table bias"), self.feature == "quarter mask"
        bias = self._bias(head, column - row, *learned) if has_bias else None
        return bias, ~self._stripes.should_mask(row, column) if has_mask else None

    def _bias(self, head: jax.Array, distance: jax.Array, *table: jax.Array) -> jax.Array:
        if table:
            return table[0][jnp.clip(distance // 4 + _BUCKETS // 2, 0, _BUCKETS - 1), head]
        return -abs(distance) * 2.0 ** (-8 * (head + 1) / self.shape.heads)

    @property
    def _stripes(self) -> Stripes:
        return Stripes(min(256, self.shape.queries // 8))

    def _page_table(self) -> np.ndarray:
        shape = self.shape.batch, (self.shape.keys or 0) // _PAGE_SIZE
        return np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.int32)

    def _in_order(self, q: jax.Array, *caches: jax.Array) -> list[jax.Array]:
        if not self.is_paged:
            return list(caches)
        return [
            x[self._page_table()].reshape(len(q), -1, *x.shape[2:]).astype(q.dtype) for x in caches
        ]

    def _dropout_factors(self) -> jax.Array:
        """Read off XLA's result for equal weights, with a value for each key that shows its own."""
        batch, length, heads = self.shape.batch, self.shape.queries, self.shape.heads
        x, eye = jnp.zeros((batch, length, heads, 1), "float32"), jnp.eye(length, dtype="float32")
        with ck.implementation("xla"):
            out = self.ours(x, x, jnp.broadcast_to(eye[:, None], (*x.shape[:3], length)))
        return (out.swapaxes(1, 2) != 0) / (1 - _RATE)


def _widened(learned: Sequence[jax.Array]) -> list[jax.Array]:
    """XLA sums a table's gradient in the table's dtype, and in bf16 that sum soon stops growing."""
    return [x.astype(jnp.float32) for x in learned]


def tangent_of(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A function of the three inputs and their three tangents."""
    return lambda *inputs: jax.jvp(function, inputs[:3], inputs[3:])[1]
