"""Matmul in plain JAX."""

import jax
from jax import lax

from cubek_jax._ops.matmul.problem import MatmulProblem


def reference(problem: MatmulProblem, a: jax.Array, b: jax.Array) -> jax.Array:
    lhs, rhs, out = problem.signature.arrays
    batch = [c for c in out if c in lhs and c in rhs]
    contracted = [c for c in lhs if c not in out]
    result = lax.dot_general(
        a,
        b,
        (
            ([lhs.index(c) for c in contracted], [rhs.index(c) for c in contracted]),
            ([lhs.index(c) for c in batch], [rhs.index(c) for c in batch]),
        ),
        precision=problem.precision,
        preferred_element_type=problem.out_dtype,
    )
    axes = [*batch, *(c for c in lhs if c not in rhs), *(c for c in rhs if c not in lhs)]
    return result.transpose([axes.index(c) for c in out])
