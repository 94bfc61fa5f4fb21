"""Attention's kernels and its plain JAX version share this arithmetic."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import exponentials
from cubek_jax._ops.attention.options.band import MAX_WINDOW, Band, Window
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.frontend.arguments import broadcast

type Named = Mapping[str, jax.Array]  # Operands, by their roles.

MIN_SCALE = 1e-30  # This is far above where a GPU flushes to zero.


def scale_of(problem: AttentionProblem, operands: Named) -> jax.Array | float:
    return operands["scale"] if problem.scale is None else problem.scale


def softmax_scale_of(problem: AttentionProblem, scale: jax.Array | float) -> jax.Array | float:
    """Returns the positive factor from a score to a logit, which an exponential applies free."""
    if problem.scores_are_logits:
        return 1.0
    return problem.scale or lax.max(lax.abs(scale), jnp.asarray(MIN_SCALE, jnp.result_type(scale)))


def softmax_scale_per_query(
    problem: AttentionProblem, operands: Named, axes: str
) -> jax.Array | float:
    """Returns `softmax_scale_of` outside a kernel, with a vmapped scale broadcast to `axes`."""
    return softmax_scale_of(problem, problem.scale or _along(problem, operands, "scale", axes))


def logsumexp(
    problem: AttentionProblem,
    operands: Named,
    row_max: jax.Array,
    log_row_sum: jax.Array,
    shift: jax.Array | float = 0.0,
) -> jax.Array:
    """Returns each row's logsumexp, including any sink, with the keys' logits raised by `shift`."""
    axes = problem.signature.outputs[1]
    largest = row_max * softmax_scale_per_query(problem, operands, axes)
    of_keys = jnp.where(row_max == -jnp.inf, row_max, largest + log_row_sum + shift)
    if "sinks" not in operands:
        return of_keys
    return jnp.logaddexp(of_keys, _along(problem, operands, "sinks", axes))


def sink_gap(
    problem: AttentionProblem,
    operands: Named,
    row_max: jax.Array,
    axes: str,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Returns how far a row's sink lies above its largest logit. `sinks` overrides the operand."""
    sinks = _along(problem, operands, "sinks", axes) if sinks is None else sinks
    gap = sinks - row_max * softmax_scale_per_query(problem, operands, axes)
    return jnp.where(sinks == -jnp.inf, sinks, gap)


def merged(
    problem: AttentionProblem, operands: Named, row_maxes: jax.Array, log_row_sums: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Merges the statistics of several sets of keys, which lie along axis 0.

    It returns the whole's `row_max` and `log_row_sum`, and the fraction of each row's softmax that
    falls on each set. A sink has the rest.
    """
    axes = problem.signature.outputs[1]
    scale = softmax_scale_per_query(problem, operands, axes)
    row_max, log_row_sum, log_shares = exponentials.merge_logs(row_maxes, log_row_sums, scale)
    shares = exponentials.shares(log_shares)
    if "sinks" in operands:
        gap = sink_gap(problem, operands, row_max, axes)
        shares *= jnp.where(row_max == -jnp.inf, 0, jax.nn.sigmoid(log_row_sum - gap))[None]
    return row_max, log_row_sum, shares


def _along(problem: AttentionProblem, operands: Named, role: str, axes: str) -> jax.Array:
    return broadcast(operands[role], problem.axes(role), axes, problem.shape_of(axes))


def band_of(problem: AttentionProblem, operands: Named) -> Band:
    def length(role: str, side: str) -> jax.Array | int:
        size = problem.sizes[side]
        return jnp.minimum(jnp.maximum(operands[role], 0), size) if role in operands else size

    def side(role: str, limit: int | None) -> Any:
        return jnp.clip(operands[role], -MAX_WINDOW, limit) if role in operands else limit

    window = Window(*map(side, Window._fields, problem.window))
    lengths = length("query_lengths", "t"), length("key_lengths", "s")
    return Band.of_queries(window, operands.get("offset", 0), *lengths)
