"""Runs steps in plain JAX, on many elements at once. Any primitive is allowed here."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._compat.tracing import bind_again
from cubek_jax._expr import program
from cubek_jax._expr.gather import take
from cubek_jax._expr.program import Step, Values


def evaluator(
    steps: Sequence[Step], inputs: Mapping[Any, jax.Array], rank: int
) -> Values[jax.Array]:
    """Returns a function that gives any step's value, from inputs that are keyed by their names.

    Each value has `rank` leading axes before its own, of size 1 where it does not vary.
    """

    def compute(step: Step, value: Values[jax.Array]) -> jax.Array:
        if step.op == "input":
            return inputs[step.value]
        if step.op == "constant":
            return lax.expand_dims(jnp.asarray(step.constant), range(rank))
        operands = vary_alike(*map(value, step.inputs))
        if step.op != "read":
            return _mapped(functools.partial(apply, step), operands, rank)
        table, positions = operands
        if positions.ndim:
            return take(table.ravel(), positions)
        # Kernels have no gather, and a dynamic slice is recorded as a read again.
        return lax.dynamic_index_in_dim(table, positions, 0, False, allow_negative_indices=False)

    return program.evaluator(steps, compute)


def apply(step: Step, *inputs: jax.Array) -> jax.Array:
    return jax.tree.leaves(bind_again(step.primitive, inputs, dict(step.value)))[step.result]


def _mapped(function: Callable[..., jax.Array], inputs: Sequence[Any], rank: int) -> jax.Array:
    """Maps `function` over the leading axes, without broadcasting any input along them."""
    if not rank:
        return function(*inputs)
    axes = [None if x.shape[0] == 1 else 0 for x in inputs]
    inputs = [lax.squeeze(x, [0]) if x.shape[0] == 1 else x for x in inputs]
    if 0 not in axes:
        return _mapped(function, inputs, rank - 1)[None]
    return jax.vmap(lambda *xs: _mapped(function, xs, rank - 1), axes)(*inputs)
