"""Reductions in plain JAX."""

import jax
import jax.numpy as jnp

from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._ops.reduce.problem import POSITIONS, ReduceProblem
from cubek_jax._runtime.arguments import accumulator_dtype, broadcast


def reference(problem: ReduceProblem, *operands: jax.Array) -> jax.Array:
    axes, out, dtype = problem.axes, problem.signature.output, jnp.dtype(problem.out_dtype)
    reduction, shape = REDUCTIONS[problem.reduction], problem.shape_of(tuple(axes))
    x, *keep = (
        broadcast(operand, own, axes, shape)
        for operand, own in zip(operands, problem.signature.inputs, strict=True)
    )
    x = jnp.abs(x) if problem.reduction == "max_abs" else x
    x = x if problem.reduction in POSITIONS else x.astype(accumulator_dtype(dtype))
    if keep:
        x = jnp.where(keep[0], x, jnp.asarray(reduction.identity(x.dtype), x.dtype))
    total = reduction.plain(x, tuple(i for i, c in enumerate(axes) if c not in out))
    result = reduction.finish(total, problem.count).astype(dtype)
    return result.transpose([problem.kept.index(c) for c in out])
