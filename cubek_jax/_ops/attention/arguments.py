"""Checks attention's arguments, and turns them into its primitive's operands and parameters."""

import functools
import math
import numbers
import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax import masks
from cubek_jax._core.dtypes import FLOATS
from cubek_jax._core.mask_program import MaskProgram
from cubek_jax._core.signature import Signature
from cubek_jax._kernels.common import mask_tracing
from cubek_jax._ops.attention import band
from cubek_jax._ops.attention.band import Window
from cubek_jax._ops.attention.definitions import MIN_SCALE
from cubek_jax._ops.attention.problem import LOGITS, OUT, PER_QUERY
from cubek_jax._runtime.arguments import accumulator_dtype, as_array, as_scale
from cubek_jax._runtime.mask_arguments import as_keep

_FUNCTION = "dot_product_attention"


@dataclass
class Arguments:
    """Each `take_*` method checks one argument and adds what it means."""

    sizes: dict[str, int] = field(default_factory=dict)
    arrays: dict[str, jax.Array] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=dict)
    scale: float | None = None
    soft_cap: float | None = None
    window: Window = (None, None)
    mask: MaskProgram | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        return {
            "signature": Signature(tuple(self.axes.values()), OUT, (PER_QUERY,) * 3),
            "roles": tuple(self.arrays),
            "out_dtype": self.arrays["query"].dtype.name,
            **{name: getattr(self, name) for name in ("scale", "soft_cap", "window", "mask")},
        }

    def take_heads(self, query: jax.Array, key: jax.Array, value: jax.Array) -> None:
        for name, x in ("query", query), ("key", key), ("value", value):
            if x.ndim not in (3, 4):
                raise ValueError(
                    f"{name} must be [batch, length, heads, dim] or [length, heads, dim], "
                    f"got shape {x.shape}"
                )
            if x.dtype != key.dtype or not jnp.issubdtype(x.dtype, jnp.floating):
                raise ValueError(
                    f"query, key and value must share one floating dtype, but {name} is {x.dtype}"
                    + (f" and key is {key.dtype}" if x.dtype != key.dtype else "")
                    + "; cast with astype"
                )
        query, key, value = (x if x.ndim == 4 else x[None] for x in (query, key, value))
        (batch, keys, heads, dim), (_, queries, query_heads, _) = key.shape, query.shape
        if value.shape[:3] != key.shape[:3]:
            raise ValueError(
                f"value of shape {value.shape} must have the batch, length and heads of key, "
                f"of shape {key.shape}"
            )
        if (query.shape[0], query.shape[3]) != (batch, dim):
            raise ValueError(
                f"query of shape {query.shape} must have the batch and the dim of key, "
                f"of shape {key.shape}"
            )
        group = query_heads // heads if heads else 1
        if group * heads != query_heads:
            raise ValueError(
                f"query has {query_heads} heads, which must be a multiple of the {heads} heads of "
                "key and value"
            )
        self.sizes = dict(zip(LOGITS, (batch, heads, group, queries, keys), strict=True))
        self._add("query", query.reshape(batch, queries, heads, group, dim), "btkgd")
        self._add("key", key, "bskd")
        self._add("value", value, "bske")

    def take_scale(self, scale: Any) -> None:
        query = self.arrays["query"]
        if scale is None:
            dim = query.shape[-1]
            scale = max(dim, 1) ** -0.5 if isinstance(dim, int) else jnp.asarray(dim) ** -0.5
        if np.shape(scale) == (1,):
            scale = scale[0]
        if isinstance(scale, numbers.Real) and MIN_SCALE <= float(scale) <= 1 / MIN_SCALE:
            self.scale = float(scale)
        else:
            self._add(
                "scale", as_scale(_FUNCTION, scale).astype(accumulator_dtype(query.dtype)), ""
            )

    def take_soft_cap(self, cap: Any) -> None:
        if isinstance(cap, jax.core.Tracer) or np.shape(cap):
            raise TypeError(f"logits_soft_cap must be a Python or NumPy number, got {cap!r}")
        if not 0 < float(cap) < math.inf:
            raise ValueError(f"logits_soft_cap must be positive and finite, or None, got {cap!r}")
        self.soft_cap = float(cap)

    def take_window(self, window: Any) -> None:
        sides = window if isinstance(window, tuple | list) else (window, window)
        try:
            left, right = map(operator.index, sides)
        except (TypeError, ValueError):
            raise TypeError(
                f"local_window_size must be a Python int or a (left, right) pair, got {window!r}"
            ) from None
        self.narrow((left, right))

    def narrow(self, window: Window) -> None:
        self.window = band.narrowed(self.window, window)

    def take_bias(self, bias: Any) -> None:
        bias, dtype = as_array(_FUNCTION, "bias", bias), self.arrays["query"].dtype
        if jnp.iscomplexobj(bias):
            raise ValueError(f"bias must be real, got {bias.dtype}")
        if bias.dtype.name not in FLOATS:
            bias = bias.astype(accumulator_dtype(dtype))
        self._add_per_logit("bias", "bias", bias)

    def take_mask(self, mask: Any) -> None:
        """It needs the offset. `Causal` and `Window` join the band, so that blocks are skipped."""
        if not isinstance(mask, masks.Mask):
            self._add_per_logit("keep", "mask", as_keep(_FUNCTION, "mask", mask, ValueError))
            return
        rest = []
        for part in masks._conjuncts(mask):
            if type(part) is masks.Causal:
                self.narrow((None, 0))
            elif type(part) is masks.Window:
                self.narrow((part.left, part.right))
            else:
                rest.append(part)
        if rest:
            self._take_mask_object(functools.reduce(operator.and_, rest))

    def take_query_lengths(self, lengths: Any) -> None:
        self._take_lengths("query_lengths", "query_seq_lengths", lengths)

    def take_key_lengths(self, lengths: Any) -> None:
        self._take_lengths("key_lengths", "key_value_seq_lengths", lengths)

    def _take_lengths(self, role: str, name: str, lengths: Any) -> None:
        lengths, batch = _integers(name, lengths), self.sizes["b"]
        if lengths.shape != (batch,) and not (lengths.ndim == 0 and batch == 1):
            raise ValueError(
                f"{name} must have one length for each example, shape ({batch},), "
                f"got shape {lengths.shape}"
            )
        self._add(role, _saturated(lengths).reshape(batch), "b")

    def take_offset(self, offset: Any) -> None:
        if offset is None or (isinstance(offset, int | np.integer) and offset == 0):
            return
        offset = _saturated(_integers("query_offset", offset))
        if offset.shape not in ((), (self.sizes["b"],)):
            raise ValueError(
                f"query_offset must be a scalar or have shape ({self.sizes['b']},), one for each "
                f"example, got shape {offset.shape}"
            )
        self._add("offset", offset, "b" * offset.ndim)

    def take_segments(self, ids: Any) -> None:
        pair = ids if isinstance(ids, tuple) and len(ids) == 2 else (ids, ids)
        for role, side, x in zip(("query_segments", "key_segments"), "ts", pair, strict=True):
            x = as_array(_FUNCTION, "segment_ids", x)  # Two nested rows would pass for a pair.
            x, shape = _integers("segment_ids", x), (self.sizes["b"], self.sizes[side])
            if x.shape not in (shape, (1, shape[1]), shape[1:]):
                raise ValueError(
                    f"segment_ids of shape {x.shape} must be [batch, length], {shape} for the "
                    f"{role.split('_')[0]}; pass a tuple of two if queries and keys differ"
                )
            self._add_varying(role, x.astype(jnp.int32), f"b{side}"[-x.ndim :], always=side)

    def _take_mask_object(self, mask: masks.Mask) -> None:
        offset = self.arrays.get("offset")
        resolved = mask_tracing.resolve(mask, self.sizes["t"], self.sizes["s"], row_offset=offset)
        if isinstance(resolved, MaskProgram):
            self.mask = resolved
        else:
            self._add_varying("keep", resolved, "bts"[-resolved.ndim :])

    def _add_per_logit(self, role: str, name: str, x: jax.Array) -> None:
        batch, heads, group, queries, keys = map(self.sizes.__getitem__, LOGITS)
        shape, given = (batch, heads * group, queries, keys), x.shape
        x = lax.expand_dims(x, range(4 - x.ndim))
        if x.ndim != 4 or any(n not in (1, size) for n, size in zip(x.shape, shape, strict=True)):
            raise ValueError(
                f"{name} of shape {given} does not broadcast to [batch, heads, queries, keys], "
                f"which is {shape}"
            )
        grouped = (1, 1) if x.shape[1] == 1 else (heads, group)
        self._add_varying(role, x.reshape(x.shape[0], *grouped, *x.shape[2:]), LOGITS)

    def _add_varying(self, role: str, x: jax.Array, axes: str, *, always: str = "") -> None:
        """Without its axes of size 1."""
        units = [i for i, c in enumerate(axes) if x.shape[i] == 1 and c not in always]
        kept = "".join(c for i, c in enumerate(axes) if i not in units)
        self._add(role, lax.squeeze(x, units), kept)

    def _add(self, role: str, x: jax.Array, axes: str) -> None:
        self.arrays[role], self.axes[role] = x, axes


def _integers(name: str, value: Any) -> jax.Array:
    x = jnp.asarray(value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, got {x.dtype}; cast with astype(jnp.int32)")
    return x


def _saturated(x: jax.Array) -> jax.Array:
    own, limits = jnp.iinfo(x.dtype), jnp.iinfo(jnp.int32)
    if own.max > limits.max:
        x = jnp.clip(x, max(own.min, limits.min), limits.max)
    return x.astype(jnp.int32)
