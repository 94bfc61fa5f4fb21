"""Checks attention's arrays and numbers, and turns them into its primitive's operands."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._core import FLOATS
from cubek_jax._ops.attention.definitions import MIN_SCALE
from cubek_jax._ops.attention.problem import LOGITS
from cubek_jax._runtime.arguments import accumulator_dtype, as_array, as_scale

FUNCTION = "dot_product_attention"

type Sizes = Mapping[str, int]  # By the letters of `LOGITS`.


class Operand(NamedTuple):
    value: Any
    axes: str


def parse_heads(
    query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[dict[str, Operand], Sizes]:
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
    grouped = Operand(query.reshape(batch, queries, heads, group, dim), "btkgd")
    operands = {"query": grouped, "key": Operand(key, "bskd"), "value": Operand(value, "bske")}
    return operands, dict(zip(LOGITS, (batch, heads, group, queries, keys), strict=True))


def parse_scale(scale: Any, query: jax.Array) -> float | Operand:
    if scale is None:
        dim = query.shape[-1]
        scale = max(dim, 1) ** -0.5 if isinstance(dim, int) else jnp.asarray(dim) ** -0.5
    if np.shape(scale) == (1,):
        scale = scale[0]
    if isinstance(scale, numbers.Real) and MIN_SCALE <= float(scale) <= 1 / MIN_SCALE:
        return float(scale)
    return Operand(as_scale(FUNCTION, scale).astype(accumulator_dtype(query.dtype)), "")


def parse_soft_cap(cap: Any) -> float:
    if isinstance(cap, jax.core.Tracer) or np.shape(cap):
        raise TypeError(f"logits_soft_cap must be a Python or NumPy number, got {cap!r}")
    if not 0 < float(cap) < math.inf:
        raise ValueError(f"logits_soft_cap must be positive and finite, or None, got {cap!r}")
    return float(cap)


def parse_bias(bias: Any, dtype: Any, sizes: Sizes) -> Operand:
    bias = as_array(FUNCTION, "bias", bias)
    if jnp.iscomplexobj(bias):
        raise ValueError(f"bias must be real, got {bias.dtype}")
    if bias.dtype.name not in FLOATS:
        bias = bias.astype(accumulator_dtype(dtype))
    return per_logit("bias", bias, sizes)


def per_logit(name: str, x: jax.Array, sizes: Sizes) -> Operand:
    batch, heads, group, queries, keys = sizes.values()
    shape, given = (batch, heads * group, queries, keys), x.shape
    x = lax.expand_dims(x, range(4 - x.ndim))
    if x.ndim != 4 or any(n not in (1, size) for n, size in zip(x.shape, shape, strict=True)):
        raise ValueError(
            f"{name} of shape {given} does not broadcast to [batch, heads, queries, keys], "
            f"which is {shape}"
        )
    grouped = (1, 1) if x.shape[1] == 1 else (heads, group)
    return squeezed(x.reshape(x.shape[0], *grouped, *x.shape[2:]), LOGITS)


def squeezed(x: jax.Array, axes: str, *, keeping: str = "") -> Operand:
    """Without its axes of size 1."""
    units = [i for i, c in enumerate(axes) if x.shape[i] == 1 and c not in keeping]
    return Operand(lax.squeeze(x, units), "".join(c for i, c in enumerate(axes) if i not in units))
