"""This module computes the norms and their derivatives in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.norm.problem import FEATURES, NormProblem
from cubek_jax._runtime.frontend.arguments import (
    accumulator_dtype,
    broadcast_operands,
    summed_to_results,
)


def reference(problem: NormProblem, *operands: jax.Array) -> list[jax.Array]:
    axes, wide = problem.outer + problem.inner + FEATURES, accumulator_dtype(operands[0].dtype)
    arrays = broadcast_operands(problem, (x.astype(wide) for x in operands), axes)
    given = dict(zip(problem.roles, arrays, strict=False))
    x, rstd = _centred(problem, given["x"])
    normal = x * rstd
    scale, linear = given.get("scale", 1), arrays[len(given) :]

    def through_x(change: jax.Array) -> jax.Array:
        """Applies the Jacobian of `normal`, which is symmetric and so serves both directions."""
        centred = change - _mean(problem, change) if problem.centres else change
        return (centred - normal * (_mean(problem, change * x) * rstd)) * rstd

    if problem.is_gradient:
        (dy,) = linear
        every = {"x": through_x(dy * scale), "scale": dy * normal, "bias": dy}
        results = [every[role] for role in problem.moving]
    elif problem.is_tangent:
        pairs = zip(problem.moving, linear, strict=True)
        terms = [
            through_x(d) * scale if role == "x" else d * normal if role == "scale" else d
            for role, d in pairs
        ]
        results = [sum(terms[1:], terms[0])]
    else:
        results = [normal * scale + given.get("bias", 0)]
    return summed_to_results(problem, results, axes)


def _centred(problem: NormProblem, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns x (less its mean, for a layer norm) and its reciprocal standard deviation."""
    # A weight's gradient is a sum down the columns. Without a barrier after the statistics, XLA
    # would fuse all the work along the rows, and store its f32 result for that sum.
    # An exchange already parts them, and XLA shares it with the forward pass if nothing hides it.
    sums_columns = problem.is_gradient and "scale" in problem.moving and not problem.feature_axes
    apart = lax.optimization_barrier if sums_columns else lambda x: x
    if problem.centres:
        x -= lax.stop_gradient(apart(_mean(problem, x)))
        x -= apart(_mean(problem, x))  # This removes what the first mean's rounding left.
    return x, apart(lax.rsqrt(_mean(problem, x * x) + problem.epsilon))


def _mean(problem: NormProblem, x: jax.Array) -> jax.Array:
    mean = jnp.mean(x, -1, keepdims=True)
    return lax.pmean(mean, problem.feature_axes) if problem.feature_axes else mean
