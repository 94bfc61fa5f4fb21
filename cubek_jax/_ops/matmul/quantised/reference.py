"""This module dequantises the weight and multiplies by it, in plain JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._ops.matmul import reference as matmul
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast, summed_to


def reference(problem: QuantisedProblem, *operands: jax.Array) -> jax.Array:
    return matmul.reference(problem.scaled, *scaled(problem, *operands))


def scaled(
    problem: QuantisedProblem, x: jax.Array, weight: jax.Array, scale: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the operands of `problem.scaled`.

    With one scale per column, the weight is multiplied only by a power of two, and so is not
    rounded. With several, a power of two keeps the largest of them within the range of x's dtype.
    """
    own, kept = problem.signature.inputs[2], problem.scaled.signature.inputs[2]
    scale = scale.astype(accumulator_dtype(x.dtype))
    largest = abs(scale).max([at for at, c in enumerate(own) if c not in kept], initial=0)
    power = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)
    unit = jnp.full_like(power, _f16_headroom(weight.dtype)) if x.dtype == jnp.float16 else power
    if kept == own:
        return *widened(problem, x, weight, unit), scale / unit
    within = (
        scale / broadcast(power, kept, own, scale.shape) * broadcast(unit, kept, own, scale.shape)
    )
    return *widened(problem, x, weight, within), power / unit


def _f16_headroom(dtype: Any) -> float:
    """Returns the largest power of two by which twice any weight can be multiplied in f16."""
    info = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return 2.0 ** math.floor(math.log2(float(jnp.finfo(jnp.float16).max) / -float(info.min) / 2))


def widened(
    problem: QuantisedProblem, x: jax.Array, weight: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the operands of `problem.widened`."""
    (own, *others), (lhs, rhs) = problem.signature.inputs, problem.widened.signature.inputs
    wide, shape = accumulator_dtype(x.dtype), problem.widened.operands[1].shape
    weight, scale = (
        broadcast(y.astype(wide), axes, rhs, shape)
        for y, axes in zip((weight, scale), others, strict=True)
    )
    return summed_to(x.astype(wide), own, lhs).astype(x.dtype), (weight * scale).astype(x.dtype)
