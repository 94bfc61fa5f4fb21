"""This module computes softmax and its derivatives in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from cubek_jax._expr import masks
from cubek_jax._ops.softmax.problem import SoftmaxProblem, SoftmaxTangentProblem
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.rounding import rounded


def reference(problem: SoftmaxProblem, *operands: jax.Array) -> jax.Array:
    x, scale, *_ = widened(problem, operands)
    keep = visible(problem, operands)
    logits = jnp.where(keep, x * scale, -jnp.inf)
    if isinstance(problem, SoftmaxTangentProblem):
        return apply_jacobian(problem, _normalised(problem, logits, is_log=False), operands)
    result = _normalised(problem, logits, is_log=problem.is_log)
    return jnp.where(keep, result, -jnp.inf if problem.is_log else 0).astype(problem.out_dtype)


def apply_jacobian(
    problem: SoftmaxTangentProblem,
    probabilities: jax.Array,
    operands: Sequence[jax.Array],
    total: jax.Array | None = None,
) -> jax.Array:
    """Applies softmax's Jacobian. For sharded rows, pass each whole row's sum as `total`."""
    _, scale, tangent = widened(problem, operands)
    is_live = live(problem, operands)
    tangent = jnp.where(is_live, tangent, 0)
    terms = probabilities * tangent if problem.weighs_tangent else tangent
    total = terms.sum(_axis(problem), keepdims=True) if total is None else total
    result = tangent - (total if problem.weighs_tangent else probabilities * total)
    result = result if problem.is_log else probabilities * result
    result = jnp.where(is_live, result, 0)
    return (result * scale if problem.is_scaled else result).astype(problem.out_dtype)


def widened(problem: SoftmaxProblem, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Broadcasts the float operands to the result's shape, in f32 or wider."""
    floats = range(problem.float_operands)
    wide = jnp.result_type(*(accumulator_dtype(operands[i].dtype) for i in floats))
    x, *others = (in_result_shape(problem, operands, i) for i in floats)
    # Shards weight a kernel's results by the row maximum, so x must be rounded as it saw it.
    return [each.astype(wide) for each in (rounded(x, x.dtype), *others)]


def visible(problem: SoftmaxProblem, operands: Sequence[jax.Array]) -> jax.Array:
    shape, out = problem.result.shape, problem.signature.output
    if problem.mask:
        return masks.visible(problem.mask, shape, map(out.index, problem.mask_axes))
    is_masked = len(operands) > problem.float_operands
    return in_result_shape(problem, operands, -1) if is_masked else jnp.ones(shape, bool)


def live(problem: SoftmaxProblem, operands: Sequence[jax.Array]) -> jax.Array:
    """Marks where a derivative can be nonzero. A logit of -inf counts as masked."""
    x, scale, *_ = widened(problem, operands)
    return visible(problem, operands) & (x * scale != -jnp.inf)


def _normalised(problem: SoftmaxProblem, logits: jax.Array, *, is_log: bool) -> jax.Array:
    """Computes softmax as one XLA fusion. An all -inf row gives zeros, and one with +inf NaN."""
    axis, lowest = _axis(problem), jnp.finfo(logits.dtype).min
    if isinstance(problem, SoftmaxTangentProblem):
        # If this were written as below, XLA might share and store the f32 exponentials.
        row_max = -(-logits).min(axis, keepdims=True, initial=-lowest)
    else:
        row_max = logits.max(axis, keepdims=True, initial=lowest)
    gaps = jnp.where((logits == row_max) & (logits < jnp.inf), 0, logits - row_max)
    total = jnp.maximum(jnp.exp(gaps).sum(axis, keepdims=True), 1)
    return gaps - jnp.log(total) if is_log else jnp.exp(gaps) / total


def in_result_shape(problem: SoftmaxProblem, operands: Sequence[jax.Array], at: int) -> jax.Array:
    signature = problem.signature
    return broadcast(operands[at], signature.inputs[at], signature.output, problem.result.shape)


def _axis(problem: SoftmaxProblem) -> int:
    return problem.signature.output.index(problem.axis)
