"""This module holds the public functions `ck.rms_norm` and `ck.layer_norm`."""

import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cubek_jax._core import FLOATS, BlueprintStrategy, Signature, letters
from cubek_jax._ops.norm.primitive import norm_p
from cubek_jax._ops.norm.problem import FEATURES
from cubek_jax._runtime.define import call
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, as_floats
from cubek_jax._runtime.frontend.dispatch import jitted


@jitted
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `x / sqrt(mean(x**2) + epsilon) * scale` over the last axis.

    It computes in f32 and rounds once. The result has `x`'s shape and dtype, where Flax would
    promote it to the scale's dtype.

    Args:
        x: `[..., features]`. The kernel takes bf16, f16 and f32.
        scale: `[features]`, or None for no scale.
        epsilon: A constant, which cannot be traced.
        strategy: `ck.Forced` with a `ReduceBlueprint`, or `ck.Inferred` with `ReduceHints`.
    """
    return _normalise("rms_norm", x, epsilon, strategy, scale=scale)


@jitted
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """Computes `(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias` over the last axis.

    The variance is accurate even if the mean is far larger than the spread. `bias` is `[features]`
    or None. The other arguments and the result are as in `rms_norm`.
    """
    return _normalise("layer_norm", x, epsilon, strategy, scale=scale, bias=bias)


def _normalise(name: str, x: Any, epsilon: Any, strategy: Any, **weights: Any) -> jax.Array:
    weights = {role: w for role, w in weights.items() if w is not None}
    x, *arrays = as_floats(name, x=x, **weights)
    if not x.ndim:
        raise ValueError(f"{name}: x must have an axis to normalise over, got a scalar")
    for role, w in zip(weights, arrays, strict=True):
        if w.shape != x.shape[-1:]:
            raise ValueError(
                f"{name}: {role} must have shape {x.shape[-1:]}, which is the last axis of x, "
                f"got {w.shape}"
            )
    if isinstance(epsilon, jax.core.Tracer | str | None) or np.shape(epsilon):
        raise TypeError(f"{name}: epsilon must be a Python or NumPy number, got {epsilon!r}")
    if not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"{name}: epsilon must be finite and not negative, got {epsilon!r}")
    axes = letters(x.ndim - 1, avoid=FEATURES) + FEATURES
    (result,) = call(
        norm_p,
        x,
        *(w if w.dtype.name in FLOATS else w.astype(accumulator_dtype(x.dtype)) for w in arrays),
        signature=Signature((axes, *[FEATURES] * len(arrays)), axes),
        out_dtype=x.dtype,
        strategy=strategy,
        roles=("x", *weights),
        centres=name == "layer_norm",
        epsilon=float(epsilon),
    )
    return result
