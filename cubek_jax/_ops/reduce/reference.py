"""This module computes the reductions in plain JAX."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._ops.reduce.problem import POSITIONS, ReduceProblem
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast


@dataclass(frozen=True)
class Elements:
    """Broadcasts, masks and reduces one call's arrays, in steps that XLA can fuse."""

    problem: ReduceProblem
    masks: tuple[jax.Array, ...]

    def broadcast(self, x: jax.Array, axes: str) -> jax.Array:
        return broadcast(x, axes, self.problem.axes, self.problem.shape_of(self.problem.axes))

    def from_result(self, result: jax.Array) -> jax.Array:
        return self.broadcast(result, self.problem.signature.output)

    def from_input(self, x: jax.Array, hidden: float) -> jax.Array:
        x = self.broadcast(x, self.problem.signature.inputs[0])
        return self.select(x.astype(accumulator_dtype(x.dtype)), hidden)

    def select(self, x: jax.Array, hidden: float) -> jax.Array:
        for keep in self.masks:
            x = jnp.where(
                self.broadcast(keep, self.problem.signature.inputs[1]), x, x.dtype.type(hidden)
            )
        return x

    def reduce(self, op: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        problem, out = self.problem, self.problem.signature.output
        total = op(x, tuple(i for i, c in enumerate(problem.axes) if c not in out))
        return total.transpose([problem.kept.index(c) for c in out])


def reference(problem: ReduceProblem, x: jax.Array, *masks: jax.Array) -> jax.Array:
    reduction, elements = REDUCTIONS[problem.reduction], Elements(problem, masks)
    x, dtype = elements.broadcast(x, problem.signature.inputs[0]), jnp.dtype(problem.out_dtype)
    x = jnp.abs(x) if problem.reduction == "max_abs" else x
    x = x if problem.reduction in POSITIONS else x.astype(accumulator_dtype(dtype))
    x = elements.select(x, reduction.identity(x.dtype)) if masks else x
    return reduction.finish(elements.reduce(reduction.plain, x), problem.count).astype(dtype)
