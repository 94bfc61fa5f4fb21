"""Describes one attention call, and makes it with our function, with a peer's, or in plain JAX."""

import functools
import importlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax._cli.cases.case import CUDNN, MMA, TOKAMAX, XLA, Function, array
from cubek_jax._cli.cases.plain import wide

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


@dataclass(frozen=True)
class AttentionShape:
    """The inputs are the query, the key and the value, and then any bias, bias table or sinks."""

    batch: int
    queries: int
    heads: int
    dim: int
    keys: int | None = None  # Each example fills from half to all of a KV cache of this length.
    key_heads: int | None = None
    dtype: str = "bfloat16"
    is_causal: bool = False
    window: tuple[int, int] | None = None
    documents: int | None = None  # Each example packs this many documents of unequal lengths.
    has_bias: bool = False  # The examples share a bias, and each has a padding mask.
    soft_cap: float | None = None
    offset: int = 0  # This is added to the keys and values, as a projection's bias would be.
    sharpness: int = 1  # This multiplies the queries. A large factor saturates the softmax.
    on_mma: bool = False  # The call is hinted to use mma.sync.
    feature: Feature | None = None  # This is an option of ours that `jax.nn` lacks.

    @property
    def name(self) -> str:
        notes = {
            f"{self.key_heads} key heads": self.key_heads,
            f"cache of {self.keys}": self.keys,
            "causal": self.is_causal,
            f"window {self.window}": self.window,
            f"{self.documents} documents": self.documents,
            "bias and padding": self.has_bias,
            "soft cap": self.soft_cap,
            f"offset {self.offset}": self.offset,
            f"queries times {self.sharpness}": self.sharpness != 1,
            MMA: self.on_mma,
            str(self.feature): self.feature,
        }
        size = f"{self.batch}x{self.queries}x{self.heads}x{self.dim}"
        words = [f"attention {self.dtype.replace('float', 'f')} {size}"]
        return ", ".join(words + [note for note, applies in notes.items() if applies])

    @property
    def is_paged(self) -> bool:
        return self.feature in ("pages", "fp8 pages")

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        query = array(self.batch, self.queries, self.heads, self.dim, dtype=self.dtype)
        rows = (self._page_table().size, _PAGE_SIZE) if self.is_paged else (self.batch, self._keys)
        stored = "float8_e4m3fn" if self.feature == "fp8 pages" else self.dtype
        key = array(*rows, self.key_heads or self.heads, self.dim, dtype=stored)
        learned = {
            (1, self.heads, self.queries, self._keys): self.has_bias,
            (_BUCKETS, self.heads): self.feature == "table bias",
            (self.heads,): self.feature == "sinks",
        }
        return query, key, key, *(array(*x, dtype=self.dtype) for x in learned if learned[x])

    @property
    def flops(self) -> int:
        """Counts the forward pass's flops, for the visible logits only."""
        row = np.arange(self.queries)
        ids = self.segment_ids()[0] if self.documents else np.zeros(self._keys, int)
        start, stop = (
            np.searchsorted(ids, ids[: self.queries], side) for side in ("left", "right")
        )
        if self.window:
            start = np.maximum(start, row - self.window[0])
            stop = np.minimum(stop, row + self.window[1] + 1)
        stop = np.minimum(stop, row + 1) if self.is_causal else stop
        visible = int((stop - start).sum()) // (4 if self.feature == "quarter mask" else 1)
        return 4 * self.batch * self.heads * self.dim * visible

    @property
    def filled_bytes(self) -> int:
        """Counts the bytes of the KV cache that decoding must read."""
        per_key = (self.key_heads or self.heads) * self.dim * self.inputs[1].dtype.itemsize
        return 2 * per_key * int(self._lengths().sum())

    def ours(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: Any, **options: Any) -> Any:
        def score_mod(score: jax.Array, _: Any, head: Any, q: Any, kv: Any) -> jax.Array:
            return score + self._relative_bias(head, kv - q, *learned)

        if self.on_mma:
            options["strategy"] = ck.Inferred(ck.AttentionHints(tile_matmul=ck.TileMatmulKind.MMA))
        if self.has_bias:
            options |= {"bias": learned[0], "mask": self._padding()}
        if self.documents:
            options["segment_ids"] = self.segment_ids()
        match self.feature:
            case "ALiBi" | "table bias":
                options["score_mod"] = score_mod
            case "sinks":
                options["sinks"] = learned[0]
            case "dropout":
                options |= {"dropout_rate": _RATE, "dropout_rng": jax.random.key(0)}
            case "quarter mask":
                options["mask"] = self._stripes
            case "pages" | "fp8 pages":
                options["page_table"] = self._page_table()
        options |= self._shared_options()
        return ck.dot_product_attention(q, k, v, logits_soft_cap=self.soft_cap, **options)

    def without_feature(self, *inputs: jax.Array) -> jax.Array:
        return replace(self, feature=None).ours(*inputs[:3])

    def through_jax(self, peer: Any) -> Function:
        """Returns the call of `jax.nn` with this implementation, or of tokamax. It has no cap."""

        def call(q: jax.Array, k: jax.Array, v: jax.Array, *learned: jax.Array) -> jax.Array:
            if self.feature:  # XLA would sum a table's gradient in bf16, which soon stops growing.
                learned = tuple(x.astype(jnp.float32) for x in learned)
            # With pages, `reference` would copy the KV cache for each head that shares it.
            if peer == XLA and self.feature and not self.is_paged:
                return self.reference(q, k, v, *learned, drops_as_we_do=False)
            bias, mask = self._array_bias(*learned), self._array_mask()
            bias = None if bias is None else bias.astype(self.dtype)
            if peer == CUDNN and (self.has_bias or self.documents):
                mask = jnp.broadcast_to(mask, (self.batch, 1, self.queries, self._keys))
            (k, v), options = self._in_order(q, k, v), self._shared_options()
            if peer == TOKAMAX:
                tokamax = importlib.import_module(peer)
                return tokamax.dot_product_attention(q, k, v, bias, mask, **options)
            return jax.nn.dot_product_attention(q, k, v, bias, mask, **options, implementation=peer)

        return call

    def reference(self, q: jax.Array, *inputs: jax.Array, drops_as_we_do: bool = True) -> jax.Array:
        """Rounds as `jax.nn.dot_product_attention` does, except that float64 stays float64."""
        k, v = (jnp.repeat(x, self.heads // x.shape[2], 2) for x in self._in_order(q, *inputs[:2]))
        logits = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=wide(q))
        logits *= self.dim**-0.5
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        if (bias := self._array_bias(*inputs[2:])) is not None:
            logits += bias
        weights = jax.nn.softmax(logits, where=self._visible())
        if self.feature == "sinks":
            lse = jax.nn.logsumexp(logits, -1, keepdims=True, where=weights > 0)
            weights *= jax.nn.sigmoid(lse - inputs[2][:, None, None])
        if self.feature == "dropout":
            drawn = functools.partial(jax.random.bernoulli, jax.random.key(0), 1 - _RATE)
            kept = self._kept_by_our_dropout() if drops_as_we_do else drawn(weights.shape)
            weights = weights * kept / (1 - _RATE)
        return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)

    def adjusted(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, *bias: np.ndarray) -> list[Any]:
        """Applies the sharpness and the offset to inputs of about unit size."""
        if self.sharpness != 1:  # With whole numbers, huge logits do not depend on a sum's order.
            q = np.round(q.astype(np.float32) * self.sharpness)
        moved = q, k + self.offset, v + self.offset
        return [*(x.astype(self.dtype) for x in moved), *bias]

    def _visible(self) -> jax.Array:
        ahead = jnp.arange(self._keys) - jnp.arange(self.queries)[:, None]
        left, right = self.window or (self.queries, self._keys)
        keep = (ahead >= -left) & (ahead <= (0 if self.is_causal else right))
        mask = self._padding() if self.keys else self._array_mask()
        return keep if mask is None else keep & mask

    @property
    def _keys(self) -> int:
        return self.keys or self.queries

    def _shared_options(self) -> dict[str, Any]:
        return {
            # cuDNN is given only a window's left side, so the right one must come as causality.
            "is_causal": self.is_causal or bool(self.window and self.window[1] == 0),
            "local_window_size": self.window,
            "key_value_seq_lengths": self._lengths() if self.keys else None,
        }

    def _lengths(self) -> np.ndarray:
        return np.linspace(self._keys // 2 + 1, self._keys, self.batch).astype(np.int32)

    def _padding(self) -> jax.Array:
        return jnp.arange(self._keys) < self._lengths()[:, None, None, None]

    def segment_ids(self) -> np.ndarray:
        ids = np.sqrt(np.arange(self.queries) / self.queries) * (self.documents or 1)
        return np.tile(ids.astype(np.int32) + 1, (self.batch, 1))

    @property
    def _stripes(self) -> Stripes:
        return Stripes(min(256, self.queries // 8))

    def _indices(self) -> tuple[jax.Array, ...]:
        """Returns the head, the query and the key of each logit."""
        return jnp.indices((1, self.heads, self.queries, self._keys), sparse=True)[1:]

    def _array_mask(self) -> Any:
        if self.documents:
            ids = jnp.asarray(self.segment_ids())
            return ids[:, None, :, None] == ids[:, None, None, :]
        if self.feature == "quarter mask":
            return ~self._stripes.should_mask(*self._indices()[1:])
        return self._padding() if self.has_bias else None

    def _array_bias(self, *learned: jax.Array) -> jax.Array | None:
        if self.feature in ("ALiBi", "table bias"):
            head, row, column = self._indices()
            return self._relative_bias(head, column - row, *learned)
        return learned[0] if self.has_bias else None

    def _relative_bias(self, head: jax.Array, distance: jax.Array, *table: jax.Array) -> jax.Array:
        if table:
            return table[0][jnp.clip(distance // 4 + _BUCKETS // 2, 0, _BUCKETS - 1), head]
        return -abs(distance) * 2.0 ** (-8 * (head + 1) / self.heads)

    def _page_table(self) -> np.ndarray:
        pages = np.random.default_rng(0).permutation(self.batch * self._keys // _PAGE_SIZE)
        return pages.reshape(self.batch, -1).astype(np.int32)

    def _in_order(self, q: jax.Array, *caches: jax.Array) -> list[jax.Array]:
        if not self.is_paged:
            return list(caches)
        return [
            x[self._page_table()].reshape(len(q), -1, *x.shape[2:]).astype(q.dtype) for x in caches
        ]

    def _kept_by_our_dropout(self) -> jax.Array:
        """Finds which weights we keep, from our XLA result for equal weights and one-hot values."""
        batch, length, heads = self.batch, self.queries, self.heads
        x, eye = jnp.zeros((batch, length, heads, 1), "float32"), jnp.eye(length, dtype="float32")
        with ck.implementation("xla"):
            out = self.ours(x, x, jnp.broadcast_to(eye[:, None], (*x.shape[:3], length)))
        return out.swapaxes(1, 2) != 0
