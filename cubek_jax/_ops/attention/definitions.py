"""Arithmetic that the kernels and plain JAX share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.attention.band import MAX_WINDOW, Band, Window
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


def with_sinks(
    problem: AttentionProblem,
    operands: Mapping[str, jax.Array],
    row_max: jax.Array,
    log_row_sum: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From the keys' own: the logsumexp, `log_row_sum`, and the keys' share of the weight."""
    largest = row_max * softmax_scale_per_query(problem, operands)
    if "sinks" not in operands:
        return largest + log_row_sum, log_row_sum, jnp.ones_like(largest)
    axes = problem.signature.outputs[1]
    sinks = broadcast(operands["sinks"], problem.axes("sinks"), axes, row_max.shape)
    gap = jnp.where(row_max == -jnp.inf, -jnp.inf, sinks - largest)
    lse = jnp.logaddexp(largest + log_row_sum, sinks)
    return lse, jnp.logaddexp(log_row_sum, gap), jax.nn.sigmoid(log_row_sum - gap)


def band_of(problem: AttentionProblem, operands: Mapping[str, jax.Array]) -> Band:
    def length(role: str, side: str) -> jax.Array | int:
        size = problem.sizes[side]
        return jnp.minimum(jnp.maximum(operands[role], 0), size) if role in operands else size

    def side(role: str, limit: int | None) -> Any:
        return jnp.clip(operands[role], -MAX_WINDOW, limit) if role in operands else limit

    return Band.of_queries(
        Window(*map(side, Window._fields, problem.window)),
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
