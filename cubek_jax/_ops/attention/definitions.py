"""Arithmetic that the kernels and plain JAX share."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.attention.band import Band
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.arguments import broadcast

MIN_SCALE = 1e-30  # Far from where a GPU flushes to zero.


def scale_of(problem: AttentionProblem, operands: Mapping[str, jax.Array]) -> jax.Array | float:
    return operands["scale"] if problem.scale is None else problem.scale


def softmax_scale_of(problem: AttentionProblem, scale: jax.Array | float) -> jax.Array | float:
    """The positive factor from a score to a logit. It costs nothing inside an exponential."""
    if problem.scores_are_logits:
        return 1.0
    return problem.scale or lax.max(lax.abs(scale), jnp.asarray(MIN_SCALE, jnp.result_type(scale)))


def softmax_scale_per_query(
    problem: AttentionProblem, operands: Mapping[str, jax.Array]
) -> jax.Array | float:
    """Outside a kernel, where a mapped scale has axes."""
    if problem.scale:
        return softmax_scale_of(problem, problem.scale)
    axes, shape = problem.signature.outputs[1], problem.results[1].shape
    return softmax_scale_of(
        problem, broadcast(operands["scale"], problem.axes("scale"), axes, shape)
    )


def band_of(problem: AttentionProblem, operands: Mapping[str, jax.Array]) -> Band:
    def length(role: str, side: str) -> jax.Array | int:
        size = problem.sizes[side]
        return jnp.minimum(jnp.maximum(operands[role], 0), size) if role in operands else size

    return Band.of_queries(
        problem.window,
        offset=operands.get("offset", 0),
        queries=length("query_lengths", "t"),
        keys=length("key_lengths", "s"),
        xp=Extremes,
    )


class Extremes:
    """`jnp.minimum` and `jnp.maximum`, but ints stay ints, which a kernel need not compute."""

    @staticmethod
    def minimum(a: jax.Array | int, b: jax.Array | int) -> jax.Array | int:
        return min(a, b) if type(a) is type(b) is int else jnp.minimum(a, b)

    @staticmethod
    def maximum(a: jax.Array | int, b: jax.Array | int) -> jax.Array | int:
        return max(a, b) if type(a) is type(b) is int else jnp.maximum(a, b)
