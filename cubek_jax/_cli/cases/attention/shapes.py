"""Describes one attention call, and makes it with our function, with a peer's, or in plain JAX."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from cubek_jax._cli.cases.case import CUDNN, MMA, TOKAMAX, Function
from cubek_jax._cli.cases.plain import wide


@dataclass(frozen=True)
class AttentionShape:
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
        }
        size = f"{self.batch}x{self.queries}x{self.heads}x{self.dim}"
        words = [f"attention {self.dtype.replace('float', 'f')} {size}"]
        return ", ".join(words + [note for note, applies in notes.items() if applies])

    @property
    def inputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        key = self.batch, self._keys, self.key_heads or self.heads, self.dim
        shapes = [(self.batch, self.queries, self.heads, self.dim), key, key]
        shapes += [(1, self.heads, self.queries, self._keys)] * self.has_bias
        return tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in shapes)

    @property
    def flops(self) -> int:
        """The forward pass takes this many flops, counting only the visible logits."""
        row = np.arange(self.queries)
        ids = self._segment_ids()[0] if self.documents else np.zeros(self._keys, int)
        start, stop = (
            np.searchsorted(ids, ids[: self.queries], side) for side in ("left", "right")
        )
        if self.window:
            start = np.maximum(start, row - self.window[0])
            stop = np.minimum(stop, row + self.window[1] + 1)
        stop = np.minimum(stop, row + 1) if self.is_causal else stop
        return 4 * self.batch * self.heads * self.dim * int((stop - start).sum())

    @property
    def filled_bytes(self) -> int:
        """Decoding must read this many bytes of the KV cache."""
        per_key = (self.key_heads or self.heads) * self.dim * self.inputs[1].dtype.itemsize
        return 2 * per_key * int(self._lengths().sum())

    def ours(self, q: jax.Array, k: jax.Array, v: jax.Array, *learned: Any, **options: Any) -> Any:
        hints = ck.AttentionHints(tile_matmul=ck.TileMatmulKind.MMA)
        options = (
            self._shared_options()
            | {
                "mask": self._padding() if self.has_bias else None,
                "segment_ids": self._segment_ids() if self.documents else None,
                "logits_soft_cap": self.soft_cap,
                "strategy": ck.Inferred(hints) if self.on_mma else None,
            }
            | options
        )
        return ck.dot_product_attention(q, k, v, *learned, **options)

    def through_jax(self, peer: Any) -> Function:
        """Returns the call of `jax.nn` with this implementation, or of tokamax. It has no cap."""
        attend = functools.partial(jax.nn.dot_product_attention, implementation=peer)

        def call(*inputs: jax.Array) -> jax.Array:
            f = importlib.import_module(peer).dot_product_attention if peer == TOKAMAX else attend
            return f(*self.peer_arguments(peer, *inputs), **self._shared_options())

        return call

    def peer_arguments(self, peer: str, *inputs: jax.Array) -> tuple[Any, ...]:
        """Returns the query, key, value, bias and mask for a peer that takes only whole arrays."""
        mask = self._array_mask()
        if mask is not None and peer == CUDNN:
            mask = jnp.broadcast_to(mask, (self.batch, 1, self.queries, self._keys))
        return *inputs[:3], inputs[3] if self.has_bias else None, mask

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *bias: Any) -> jax.Array:
        """Rounds as `jax.nn.dot_product_attention` does, except that float64 stays float64."""
        return self.weighed(self.weights(self.scores(q, k), *bias).astype(v.dtype), v)

    def adjusted(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, *bias: np.ndarray) -> list[Any]:
        """Applies the sharpness and the offset to inputs of about unit size."""
        if self.sharpness != 1:  # With whole numbers, huge logits do not depend on a sum's order.
            q = np.round(q.astype(np.float32) * self.sharpness)
        moved = q, k + self.offset, v + self.offset
        return [*(x.astype(self.dtype) for x in moved), *bias]

    def scores(self, q: jax.Array, k: jax.Array) -> jax.Array:
        k = self._for_each_head(k)
        return jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=wide(q)) * self.dim**-0.5

    def weighed(self, weights: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.einsum("bhts,bshd->bthd", weights, self._for_each_head(v))

    def _for_each_head(self, x: jax.Array) -> jax.Array:
        return jnp.repeat(x, self.heads // x.shape[2], 2)

    def weights(self, logits: jax.Array, bias: Any = 0) -> jax.Array:
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        ahead = jnp.arange(self._keys) - jnp.arange(self.queries)[:, None]
        left, right = self.window or (self.queries, self._keys)
        keep = (ahead >= -left) & (ahead <= (0 if self.is_causal else right))
        if (mask := self._padding() if self.keys else self._array_mask()) is not None:
            keep = keep & mask
        return jax.nn.softmax(logits + bias, where=keep)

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

    def _segment_ids(self) -> np.ndarray:
        ids = np.sqrt(np.arange(self.queries) / self.queries) * (self.documents or 1)
        return np.tile(ids.astype(np.int32) + 1, (self.batch, 1))

    def _array_mask(self) -> jax.Array | None:
        if self.documents:
            ids = jnp.asarray(self._segment_ids())
            return ids[:, None, :, None] == ids[:, None, None, :]
        return self._padding() if self.has_bias else None
