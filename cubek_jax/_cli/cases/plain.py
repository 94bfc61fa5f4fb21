"""Provides plain JAX under the names and signatures of our operations.

A case is written once, as a function whose first argument `ops` is either `cubek_jax` or `JAX`.
Nothing here uses our own definitions, so a mistake in those cannot hide. float64 stays float64.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cubek_jax import masks


def wide(x: Array) -> jnp.dtype:
    """Returns the dtype that sums of `x` accumulate in: f32, or f64 if `x` is f64."""
    return jnp.promote_types(x.dtype, jnp.float32)


def max_abs(x: Array, axis: Any = None, **options: Any) -> Array:
    return jnp.max(jnp.abs(x), axis, initial=0, **options)


def _visible(mask: Any, x: Array) -> Any:
    if isinstance(mask, masks.Causal):
        return jnp.tri(x.shape[-1], dtype=bool)
    if isinstance(mask, masks.Window):
        return jnp.triu(jnp.tril(jnp.ones(x.shape[-2:], bool), mask.right), -mask.left)
    return mask


def _softmax(
    function: Callable[..., Array], x: Array, axis: Any = -1, where: Any = None, scale: Any = None
) -> Array:
    return function(x if scale is None else x * scale, axis, _visible(where, x))


def scale_and_mask(x: Array, scale: Any, mask: Any = True) -> Array:
    return jnp.where(_visible(mask, x), x * scale, -jnp.inf)


def rms_norm(x: Array, scale: Array, bias: Any = 0) -> Array:
    y = x.astype(wide(x))
    return (y * lax.rsqrt(jnp.mean(y**2, -1, keepdims=True) + 1e-6) * scale + bias).astype(x.dtype)


def layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    y = x.astype(wide(x))
    return rms_norm(y - y.mean(-1, keepdims=True), scale, bias).astype(x.dtype)


def linear(x: Array, weight: Array, bias: Array, *, activation: str, precision: Any = None) -> Any:
    return getattr(jax.nn, activation)(jnp.matmul(x, weight, precision=precision) + bias)


def gated_linear(x: Array, gate: Array, up: Array) -> Array:
    return jax.nn.silu(x @ gate) * (x @ up)


def mixture_of_experts(x: Array, experts: Array, weights: Array, *matrices: Array) -> Array:
    """Sorts copies of the tokens by expert, for `lax.ragged_dot`."""
    (gate, up, down), order = matrices, jnp.argsort(experts.ravel())
    dot = functools.partial(
        lax.ragged_dot, group_sizes=jnp.bincount(experts.ravel(), length=len(up))
    )
    rows = x[order // experts.shape[1]]
    rows = dot(jax.nn.silu(dot(rows, gate)) * dot(rows, up), down)[jnp.argsort(order)]
    return jnp.einsum("tj,tjo->to", weights, rows.reshape(*experts.shape, -1))


def linear_cross_entropy(x: Array, weight: Array, labels: Any) -> Array:
    logits = jnp.matmul(x, weight, preferred_element_type=wide(x))
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits, -1) - chosen


def dot_product_attention(*arguments: Any, segment_ids: Any = None, **options: Any) -> Array:
    """`jax.nn` knows no documents, so they become a mask. cuDNN then needs any window in it too."""
    if segment_ids is not None:
        mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        if window := options.pop("local_window_size", None):
            mask = jnp.triu(jnp.tril(mask, window[1]), -window[0])
        options["mask"] = mask
    return jax.nn.dot_product_attention(*arguments, **options)


_REDUCTIONS = "sum", "prod", "mean", "max", "min", "any", "all", "argmax", "argmin"
JAX = SimpleNamespace(
    **{name: getattr(jnp, name) for name in (*_REDUCTIONS, "matmul", "einsum")},
    **{f.__name__: f for f in (max_abs, scale_and_mask, rms_norm, layer_norm)},
    **{f.__name__: f for f in (linear, gated_linear, mixture_of_experts, linear_cross_entropy)},
    logsumexp=jax.nn.logsumexp,
    softmax=functools.partial(_softmax, jax.nn.softmax),
    log_softmax=functools.partial(_softmax, jax.nn.log_softmax),
    dot_product_attention=dot_product_attention,
    ragged_dot=lax.ragged_dot,
    with_kernels=lambda function: function,
)


def jax_with(**replacements: Callable[..., Any]) -> SimpleNamespace:
    return SimpleNamespace(**vars(JAX) | replacements)
