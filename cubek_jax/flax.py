"""Hooks for Flax's NNX and linen layers. This module does not import Flax.

`ck.dot_general` and `ck.einsum` fit Flax's hooks of those names as they are.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.attention.api import attend

__all__ = ["attention_fn"]


# Linen passes only the keywords that this signature names. With **kwargs it would drop the mask.
def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool | None = False,
    dtype: Any = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    is_causal: bool = False,
    *,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> jax.Array:
    """Runs `ck.dot_product_attention` as the `attention_fn` of Flax's multi-head attention.

    The arguments are those of Flax's own `dot_product_attention`, with any number of batch axes.
    A mask keeps where it is not zero, and may also be a `ck.masks.Mask`. A query whose keys are
    all masked gives zeros, where Flax gives the mean of the values.

    With the same key, dropout drops what Flax's would: XLA draws that mask, at a byte for each
    element. `sow_weights` needs the weights, so it is unfused and takes memory for every logit.

    `promote_dtype((query, key, value), dtype=dtype)` casts the inputs, as in NNX. The softmax is
    always in f32, and the result has the inputs' dtype. So `force_fp32_for_softmax` only makes the
    sown weights f32.
    """
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError("attention_fn does its own matmuls; leave the layer's *_einsum_cls unset")
    rate = 0.0 if deterministic else dropout_rate
    if not 0 <= rate < 1 or (rate and dropout_rng is None):
        raise ValueError(
            f"dropout_rate={dropout_rate} must be from 0 to below 1, and needs a dropout_rng "
            "unless deterministic=True"
        )
    if promote_dtype:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
        dtype = query.dtype
    dtype, batch = dtype or jnp.result_type(query, key, value, float), query.shape[:-3]
    if hasattr(mask, "dtype"):
        mask = _one_batch_axis("mask", mask if mask.dtype == bool else mask != 0, batch)

    def sow(weights: jax.Array) -> None:
        weights = weights.reshape(*batch, query.shape[-2], *weights.shape[-2:])
        sown = weights.astype(jnp.float32 if force_fp32_for_softmax else dtype)
        module.sow(_intermediates(module), "attention_weights", sown)

    kept = None
    if dropout_rng is not None and rate:
        outer = (1,) * (len(batch) + 1) if broadcast_dropout else (*batch, query.shape[-2])
        kept = jax.random.bernoulli(dropout_rng, 1 - rate, (*outer, query.shape[-3], key.shape[-3]))
        kept = _one_batch_axis("dropout", kept, batch)

    (out,) = attend(
        *(
            x.astype(dtype).reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
            for x in (query, key, value)
        ),
        bias=None if bias is None else _one_batch_axis("bias", bias, batch),
        mask=mask,
        is_causal=is_causal,
        precision=precision,
        dropout_rate=float(rate),
        kept=kept,
        watch_weights=None if module is None else sow,
    )
    return out.reshape(*batch, *out.shape[1:])


def _one_batch_axis(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    if len(batch) == 1 or x.ndim <= 3:
        return x
    if math.prod(own := x.shape[:-3]) == 1:
        return x.reshape(x.shape[-3:])
    if len(own) > len(batch) or any(
        a not in (1, b) for a, b in zip(own[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(f"{name} of shape {x.shape} does not broadcast to the batch axes {batch}")
    return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(-1, *x.shape[-3:])


def _intermediates(module: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
