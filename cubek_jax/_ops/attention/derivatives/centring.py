"""This module subtracts the keys' common offset, their *centre*, which `key_offsets.py` chooses.

Both passes subtract it. That is exact, and lowers all of a row's logits by one *shift*, which
changes no weight. The output and the logsumexp mean what they did. `row_max` is that of the centred
keys, and the derivatives' primitives hold the shift constant, so the JVP rule adds its tangent.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._core import ArrayType
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.arguments import Operand, Operands, by_role, for_binding
from cubek_jax._ops.attention.problem import (
    CENTRE,
    PER_QUERY,
    AttentionProblem,
    DerivativeProblem,
)
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.rounding import rounded

_COARSE_BITS = 4  # Terms with so few digits add up exactly, and what they leave is small.

type Run = Callable[..., list[jax.Array]]  # (problem, *operands)


def shift(problem: AttentionProblem, given: Operands) -> Operand:
    """Sums `scale * query . centre` carefully, as an error would move the keys against a sink."""
    terms, axes = _terms(problem, given[CENTRE], given["query"])
    coarse = lax.reduce_precision(terms, 8, _COARSE_BITS)
    total = Operand(coarse.sum(-1) + (terms - coarse).sum(-1), axes)
    value, axes = _scaled(problem, given, total)
    return Operand(jnp.nan_to_num(value), axes)  # A query past its length may be huge.


def shift_tangent(problem: AttentionProblem, given: Operands, tangents: Operands) -> Operand:
    """Returns the shift's tangent, from that of either the query or the query times the scale."""
    terms, axes = _terms(problem, given[CENTRE], tangents.get("query") or tangents["scaled_query"])
    product = Operand(terms.sum(-1), axes)
    return _scaled(problem, given, product) if "query" in tangents else product


def _terms(problem: AttentionProblem, *factors: Operand) -> tuple[jax.Array, str]:
    """Returns the two factors' elementwise product in f32, and its axes before the head dim."""
    axes = _per_query(*factors)
    shape = problem.shape_of((*axes, "d"))
    a, b = (broadcast(rounded(x, x.dtype), own, axes + "d", shape) for x, own in factors)
    return a * b, axes


def _scaled(problem: AttentionProblem, given: Operands, x: Operand) -> Operand:
    if problem.scale:
        return x._replace(value=x.value * problem.scale)
    return _combined(problem, lax.mul, x, given["scale"])


def _combined(
    problem: AttentionProblem, function: Callable[..., jax.Array], *both: Operand
) -> Operand:
    axes = _per_query(*both)
    return Operand(function(*(broadcast(*x, axes, problem.shape_of(axes)) for x in both)), axes)


def lowered_sinks(problem: AttentionProblem, given: Operands) -> Operand:
    """Lowers the sinks by the shift, so that they compare with the centred keys' logits."""
    if CENTRE not in given:
        return given["sinks"]
    return _combined(problem, lax.sub, given["sinks"], shift(problem, given))


def uncentred_row_max(problem: AttentionProblem, given: Operands) -> jax.Array:
    (row_max, axes), arrays = given["row_max"], {role: x.value for role, x in given.items()}
    raised_by = broadcast(*shift(problem, given), axes, row_max.shape)
    raised = row_max + raised_by / definitions.softmax_scale_per_query(problem, arrays, axes)
    return jnp.where(row_max == -jnp.inf, row_max, raised)


def on_centred_keys(run: Run, problem: AttentionProblem, *operands: jax.Array) -> list[jax.Array]:
    """Calls `run(problem, *operands)` with the keys centred and the centre operand removed."""
    if not problem.has(CENTRE):
        return run(problem, *operands)
    wholes = by_role(operands, problem.parameters)
    parts = {role: x for role, x in zip(problem.roles, problem.slices, strict=False) if x}
    given = wholes | {x: wholes[x]._replace(value=wholes[x].value[parts[x].box]) for x in parts}
    changed = {"key": _centred(given["key"], given[CENTRE])}
    if problem.has("sinks"):
        changed["sinks"] = lowered_sinks(problem, given)
    roles = tuple(role for role in problem.roles if role != CENTRE)
    kept = {role: (given | changed)[role] for role in roles}
    values, layout = for_binding(kept, problem.signature.outputs)
    plain = replace(
        problem,
        **layout,
        operands=tuple(ArrayType(x.shape, x.dtype.name) for x in values),
        slices=tuple(None if x in changed else parts.get(x) for x in roles) if parts else (),
    )
    results = run(plain, *((wholes | changed)[role].value for role in roles))
    if isinstance(problem, DerivativeProblem):
        return results
    out, _, row_max, log_row_sum, *remainder = results
    raised_by = broadcast(*shift(problem, given), problem.signature.outputs[1], row_max.shape)
    arrays = {role: x.value for role, x in given.items()}
    lse = definitions.logsumexp(problem, arrays, row_max, log_row_sum, raised_by)
    return [out, lse, row_max, log_row_sum, *remainder]


def _centred(key: Operand, centre: Operand) -> Operand:
    """Subtracts the centre, which is constant along any axis that the key lacks."""
    first = centre.value[tuple(slice(None) if c in key.axes else 0 for c in centre.axes)]
    axes, x = "".join(c for c in centre.axes if c in key.axes), key.value
    wide = rounded(x, x.dtype)
    moved = wide - broadcast(first.astype(wide.dtype), axes, key.axes, x.shape)
    # A hidden key may be as large as its dtype allows, and must stay finite.
    is_in_range = abs(moved) <= float(jnp.finfo(x.dtype).max)
    return Operand(jnp.where(is_in_range, moved, wide).astype(x.dtype), key.axes)


def _per_query(*operands: Operand) -> str:
    """Returns the letters that `vmap` gave any of the operands, followed by `PER_QUERY`."""
    letters = dict.fromkeys("".join(x.axes for x in operands))
    return "".join(c for c in letters if c not in PER_QUERY + "d") + PER_QUERY
