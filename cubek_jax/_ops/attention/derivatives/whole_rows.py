"""Two tangents need no kernel: that of a sink, and that of a shift of all a row's logits.

Neither changes the keys' weights among themselves. They only move weight to or from the sink.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._core import HALVES
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.arguments import Operand
from cubek_jax._ops.attention.derivatives import centring, remainder
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.rounding import rounded


def tangents(
    problem: AttentionProblem,
    given: Mapping[str, Operand],
    lse: jax.Array,
    shifts: Sequence[Operand],
    d_sinks: Operand | None,
) -> tuple[jax.Array | None, jax.Array]:
    """Returns the tangents of the output (None if zero) and logsumexp. `given` has residuals."""
    row_max, axes = given["row_max"]

    def per_query(x: Operand) -> jax.Array:
        return broadcast(x.value.astype(lse.dtype), x.axes, axes, lse.shape)

    if "sinks" not in given:
        return None, jnp.where(row_max == -jnp.inf, 0, _sum(map(per_query, shifts)))
    of_sink, of_keys = _shares(problem, given, lse)
    # Each change grows the output by a fraction, and raises the logsumexp by an amount.
    effects = [(of_sink * x, of_keys * x) for x in map(per_query, shifts)]
    if d_sinks:
        rise = of_sink * per_query(d_sinks)
        effects.append((-rise, rise))
    growth, d_lse = map(_sum, zip(*effects, strict=True))
    out, rest = (rounded(given[x].value, problem.dtype) for x in ("out", "remainder"))
    out = remainder.precise_output(out, rest) if problem.dtype in HALVES else out
    d_out = broadcast(growth, axes, given["out"].axes, out.shape) * out
    return d_out.astype(problem.out_dtype), d_lse


def _sum(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, terms)


def _shares(
    problem: AttentionProblem, given: Mapping[str, Operand], lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the fractions of each row's softmax that fall on the sink and on the keys."""
    (row_max, axes), arrays = given["row_max"], {role: x.value for role, x in given.items()}
    sinks = broadcast(*centring.lowered_sinks(problem, given), axes, lse.shape)
    gap = definitions.sink_gap(problem, arrays, row_max, axes, sinks)
    log_odds = lax.stop_gradient(gap - arrays["log_row_sum"])
    of_sink, of_keys = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
    # The residuals have no derivatives. `change` is zero, but gives the shares their derivative.
    log_share = broadcast(*given["sinks"], axes, lse.shape) - lse
    log_share = jnp.where(jnp.isfinite(log_share), log_share, 0)
    change = of_sink * jnp.expm1(log_share - lax.stop_gradient(log_share))
    return of_sink + change, jnp.where(row_max == -jnp.inf, 0, of_keys - change)
