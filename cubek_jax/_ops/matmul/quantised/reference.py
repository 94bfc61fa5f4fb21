"""A quantised weight, widened by XLA."""

import jax

from cubek_jax._ops.matmul import reference as matmul
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._runtime.arguments import accumulator_dtype, broadcast, summed_to


def reference(problem: QuantisedProblem, *operands: jax.Array) -> jax.Array:
    return matmul.reference(problem.widened, *widened(problem, *operands))


def widened(
    problem: QuantisedProblem, x: jax.Array, weight: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The operands of `problem.widened`."""
    (own, *others), (lhs, rhs) = problem.signature.inputs, problem.widened.signature.inputs
    wide, shape = accumulator_dtype(x.dtype), problem.widened.operands[1].shape
    weight, scale = (
        broadcast(y.astype(wide), axes, rhs, shape)
        for y, axes in zip((weight, scale), others, strict=True)
    )
    return summed_to(x.astype(wide), own, lhs).astype(x.dtype), (weight * scale).astype(x.dtype)
