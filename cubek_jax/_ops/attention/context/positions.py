"""This module fits a call's positions to a part of its queries and keys."""

import jax.numpy as jnp

from cubek_jax._ops.attention.arguments import Operand, Operands
from cubek_jax._ops.attention.options.band import MAX_OFFSET, UNLIMITED, Integers
from cubek_jax._ops.attention.problem import AttentionProblem


def counted_from(
    problem: AttentionProblem, operands: Operands, first_query: Integers, first_key: Integers
) -> dict[str, Operand]:
    """Makes the lengths and the offset relative to the part's first query and key."""
    given = dict(operands)
    moved = {"query_lengths": first_query, "key_lengths": first_key}
    moved = {role: x for role, x in moved.items() if not (isinstance(x, int) and x == 0)}
    for role in (x for x in moved if x in given):
        lengths = jnp.maximum(given[role].value, 0) - moved[role]
        given[role] = given[role]._replace(value=lengths)
    if moved and (problem.window != UNLIMITED or problem.mask):
        offset, axes = given.get("offset", Operand(jnp.int32(0), ""))
        offset = jnp.clip(offset, -MAX_OFFSET, MAX_OFFSET) + first_query - first_key
        given["offset"] = Operand(offset, axes)
    return given
