"""This module holds the public function `ck.linear_cross_entropy`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cubek_jax._compat.tracing import resolve_precision
from cubek_jax._core import BlueprintStrategy, Signature, letters
from cubek_jax._expr.tables import saturated_int32
from cubek_jax._ops.cross_entropy.hints import taken_apart
from cubek_jax._ops.cross_entropy.primitive import cross_entropy_p
from cubek_jax._ops.cross_entropy.problem import FEATURES, VOCABULARY
from cubek_jax._ops.matmul.api import promoted
from cubek_jax._runtime.define import call
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, as_array, parse_soft_cap
from cubek_jax._runtime.frontend.dispatch import jitted

_FUNCTION = "linear_cross_entropy"


@jitted
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    logits_soft_cap: float | None = None,
    return_logsumexp: bool = False,
    precision: lax.PrecisionLike = None,
    strategy: BlueprintStrategy | None = None,
) -> Any:
    """Computes the softmax cross-entropy of the logits `z = x @ weight`, without storing them.

    The logits are not rounded to `x`'s dtype. Under `jit`, the loss and its gradients take three
    matmuls, a chunk of tokens at a time, and hold up to 4% of the GPU's memory. Where they cannot,
    a fourth computes the logits again. Second derivatives use plain XLA.

    Args:
        x: `[..., features]`. It must be finite, even where the label is negative.
        weight: `[features, vocabulary]`. Under `jit`, `embedding.T` costs no copy.
        labels: `[...]` integers. A negative one gives a loss of 0 and no gradient, and one past the
            vocabulary gives NaN, in the gradients too.
        logits_soft_cap: A constant `c`, which turns logits into `c * tanh(logits / c)`.
        return_logsumexp: Whether to return `logsumexp(z)` too. It is differentiable, for a z-loss.
        precision: As in `matmul`.
        strategy: As in `matmul`, for the forward kernel. It also takes `CrossEntropyHints`.

    Returns:
        Each token's `logsumexp(z) - z[label]`, in f32 and in the shape of `labels`. With
        `return_logsumexp`, the result is a pair of that and the logsumexp.
    """
    x, weight = promoted(_FUNCTION, x=x, weight=weight)
    labels = as_array(_FUNCTION, "labels", labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{_FUNCTION}: labels must be integers, one for each token, got {labels.dtype}"
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"{_FUNCTION}: labels must have shape {x.shape[:-1]}, one for each row of x, "
            f"got {labels.shape}"
        )
    labels, dtype = saturated_int32(labels), accumulator_dtype(x.dtype)
    tokens = letters(labels.ndim, avoid=FEATURES + VOCABULARY)
    row_sum, chosen, row_max = call(
        cross_entropy_p,
        x,
        weight,
        labels,
        signature=Signature(
            (tokens + FEATURES, FEATURES + VOCABULARY, tokens), tokens, (tokens,) * 2
        ),
        out_dtype=dtype,
        further_dtypes=(dtype.name,) * 2,
        precision=resolve_precision(precision),
        soft_cap=parse_soft_cap(logits_soft_cap),
        **taken_apart(strategy),
    )
    log_row_sum = jnp.log(row_sum)
    validity = jnp.where(labels < weight.shape[1], 1, jnp.nan).astype(dtype)
    loss = jnp.where(labels < 0, 0, ((row_max - chosen) + log_row_sum) * validity)
    return (loss, row_max + log_row_sum) if return_logsumexp else loss
