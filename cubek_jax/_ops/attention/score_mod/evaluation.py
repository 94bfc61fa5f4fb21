"""Runs a score function's steps in plain JAX, for many logits at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._compat.tracing import bind_again
from cubek_jax._ops.attention.score_mod.program import Step
from cubek_jax._ops.attention.score_mod.recording import constant_of
from cubek_jax._runtime.gather import take


def evaluator(
    steps: Sequence[Step], given: Mapping[Any, jax.Array], rank: int
) -> Callable[[int], jax.Array]:
    """Gives any step's value. `given` has the inputs, by their names or by their numbers.

    Each value has `rank` axes before its own, of size 1 where it does not vary.
    """

    @functools.cache
    def value(number: int) -> jax.Array:
        step = steps[number]
        if step.op == "input":
            return given[step.value or number]
        if step.op == "constant":
            return lax.expand_dims(jnp.asarray(constant_of(step)), range(rank))
        inputs = vary_alike(*map(value, step.inputs))
        if step.op == "read":
            table, positions = inputs
            if not positions.ndim:  # A kernel has no gather, and takes this as a read again.
                return lax.dynamic_index_in_dim(
                    table, positions, 0, False, allow_negative_indices=False
                )
            return take(table.ravel(), positions)
        return _mapped(functools.partial(_apply, step), inputs, rank)

    return value


def _apply(step: Step, *inputs: jax.Array) -> jax.Array:
    return jax.tree.leaves(bind_again(step.primitive, inputs, dict(step.value)))[step.result]


def _mapped(function: Callable[..., jax.Array], inputs: Sequence[Any], rank: int) -> jax.Array:
    """`vmap` over the leading axes, which broadcasts nothing."""
    if not rank:
        return function(*inputs)
    axes = [None if x.shape[0] == 1 else 0 for x in inputs]
    inputs = [lax.squeeze(x, [0]) if x.shape[0] == 1 else x for x in inputs]
    if 0 not in axes:
        return _mapped(function, inputs, rank - 1)[None]
    return jax.vmap(lambda *xs: _mapped(function, xs, rank - 1), axes)(*inputs)
