"""Reductions in plain JAX."""

import jax
import jax.numpy as jnp

from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._ops.reduce.problem import ReduceProblem
from cubek_jax._primitive.arguments import accumulator_dtype


def reference(problem: ReduceProblem, x: jax.Array) -> jax.Array:
    (axes,), out = problem.signature.inputs, problem.signature.output
    reduction, dtype = REDUCTIONS[problem.reduction], jnp.dtype(problem.out_dtype)
    wide = accumulator_dtype(dtype)
    total = reduction.along(x.astype(wide), tuple(i for i, c in enumerate(axes) if c not in out))
    result = reduction.finish(total, problem.count).astype(dtype)
    return result.transpose([problem.kept.index(c) for c in out])
