"""Extends an attention call with a score function, sinks, dropout, a mask object or paging."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax._cli.cases.attention.shapes import AttentionShape
from cubek_jax._cli.cases.case import XLA, Function

type Feature = Literal[
    "ALiBi", "table bias", "sinks", "dropout", "quarter mask", "pages", "fp8 pages"
]

_BUCKETS, _PAGE_SIZE, _RATE = 32, 16, 0.1


@dataclass(frozen=True)
class Stripes(ck.masks.Mask):
    """Divides the logits into squares of this side, and keeps a quarter of them."""

    side: int

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        return (row // self.side + col // self.side) % 4 != 0


@dataclass(frozen=True, kw_only=True)
class FeatureShape(AttentionShape):
    """The inputs are the query, the key, the value, and the sinks or the bias table if any."""

    feature: Feature

    @property
    def name(self) -> str:
        return f"{super().name}, {self.feature}"

    @property
    def is_paged(self) -> bool:
        return self.feature.endswith("pages")

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        q, k, _ = super().inputs
        if self.is_paged:
            dtype = "float8_e4m3fn" if self.feature == "fp8 pages" else k.dtype
            k = jax.ShapeDtypeStruct((self._page_table().size, _PAGE_SIZE, *k.shape[2:]), dtype)
        learned = {"sinks": (self.heads,), "table bias": (_BUCKETS, self.heads)}.get(self.feature)
        return q, k, k, *([jax.ShapeDtypeStruct(learned, q.dtype)] if learned else [])

    @property
    def flops(self) -> int:
        return super().flops // (4 if self.feature == "quarter mask" else 1)

    def ours(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: Any, **options: Any) -> Any:
        def score_mod(score: jax.Array, _: Any, head: Any, q: Any, kv: Any) -> jax.Array:
            return score + self._bias(head, kv - q, *learned)

        if self.is_paged:
            options["page_table"] = self._page_table()
        elif self.feature == "sinks":
            options["sinks"] = learned[0]
        elif self.feature == "dropout":
            options |= {"dropout_rate": _RATE, "dropout_rng": jax.random.key(0)}
        elif self.feature == "quarter mask":
            options["mask"] = self._stripes
        else:
            options["score_mod"] = score_mod
        return super().ours(q, k, v, **options)

    def without_feature(self, *inputs: jax.Array) -> jax.Array:
        return super().ours(*inputs[:3])

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: Any) -> jax.Array:
        k, v = self._in_order(q, k, v)
        scores, (bias, mask) = self.scores(q, k), self._arrays(*learned)
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        weights = self.weights(scores, 0 if bias is None else bias)
        if self.feature == "sinks":
            lse = jax.nn.logsumexp(scores, -1, keepdims=True, where=weights > 0)
            weights *= jax.nn.sigmoid(lse - learned[0][:, None, None])
        if self.feature == "dropout":
            weights *= self._dropout_factors()
        return self.weighed(weights.astype(v.dtype), v)

    def through_jax(self, peer: Any) -> Function:
        # With pages, `reference` would copy the KV cache for each head that shares it.
        return self._through_xla if peer == XLA and not self.is_paged else super().through_jax(peer)

    def _through_xla(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> Any:
        if self.feature != "dropout":
            return self.reference(q, k, v, *_widened(learned))
        weights = self.weights(self.scores(q, k))
        kept = jax.random.bernoulli(jax.random.key(0), 1 - _RATE, weights.shape)
        return self.weighed((weights * kept / (1 - _RATE)).astype(v.dtype), v)

    def peer_arguments(self, peer: str, *inputs: jax.Array) -> tuple[Any, ...]:
        bias, mask = self._arrays(*_widened(inputs[3:]))
        bias = None if bias is None else bias.astype(self.dtype)
        return inputs[0], *self._in_order(*inputs[:3]), bias, mask

    def _arrays(self, *learned: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
        _, head, row, column = jnp.indices((1, self.heads, self.queries, self.queries), sparse=True)
        has_bias, has_mask = self.feature in ("ALiBi", "table bias"), self.feature == "quarter mask"
        bias = self._bias(head, column - row, *learned) if has_bias else None
        return bias, ~self._stripes.should_mask(row, column) if has_mask else None

    def _bias(self, head: jax.Array, distance: jax.Array, *table: jax.Array) -> jax.Array:
        if table:
            return table[0][jnp.clip(distance // 4 + _BUCKETS // 2, 0, _BUCKETS - 1), head]
        return -abs(distance) * 2.0 ** (-8 * (head + 1) / self.heads)

    @property
    def _stripes(self) -> Stripes:
        return Stripes(min(256, self.queries // 8))

    def _page_table(self) -> np.ndarray:
        shape = self.batch, (self.keys or 0) // _PAGE_SIZE
        return np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype(np.int32)

    def _in_order(self, q: jax.Array, *caches: jax.Array) -> list[jax.Array]:
        if not self.is_paged:
            return list(caches)
        return [
            x[self._page_table()].reshape(len(q), -1, *x.shape[2:]).astype(q.dtype) for x in caches
        ]

    def _dropout_factors(self) -> jax.Array:
        """Finds which weights we drop, from our XLA result for equal weights and one-hot values."""
        batch, length, heads = self.batch, self.queries, self.heads
        x, eye = jnp.zeros((batch, length, heads, 1), "float32"), jnp.eye(length, dtype="float32")
        with ck.implementation("xla"):
            out = self.ours(x, x, jnp.broadcast_to(eye[:, None], (*x.shape[:3], length)))
        return (out.swapaxes(1, 2) != 0) / (1 - _RATE)


def _widened(learned: Sequence[jax.Array]) -> list[jax.Array]:
    """XLA sums a table's gradient in the table's dtype, and in bf16 that sum soon stops growing."""
    return [x.astype(jnp.float32) for x in learned]


def having(feature: Feature, shape: AttentionShape) -> FeatureShape:
    return FeatureShape(**asdict(shape), feature=feature)
