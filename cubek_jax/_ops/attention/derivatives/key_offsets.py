"""Chooses how a call keeps the queries' gradient accurate when its keys have an offset.

A row of the logits' gradient sums to zero, so an offset in the keys cancels in `dQ = dS K`. The
rounding errors of dS do not cancel, and the offset multiplies them. Most 16-bit calls correct dQ
afterwards: see `mean_keys.py`. The others round the weights to two 16-bit parts, which costs
matmuls. In f32 the weights always have parts. Where still more bits are needed, the keys' *centre*
is subtracted too: see `centring.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from cubek_jax._core import HALVES
from cubek_jax._ops.attention.arguments import Operand
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.rounding import shared_offset

# A checkpoint policy that saves `row_max` must save the centre that it belongs to.
SAVED_NAME = "cubek_attention_centre"
HIDING_ROLES = "key_lengths", "keep", "bias"  # Only these operands affect the centre.


def remedies(problem: AttentionProblem, wrt: Collection[str]) -> tuple[bool, bool]:
    """Returns whether to centre the keys, and whether to split the weights."""
    moves_scale = "scaled_query" in wrt
    # A call with a remainder is a derivative's forward pass, whose residuals must stay as they are.
    if problem.has_remainder or not (moves_scale or "query" in wrt):
        return False, False
    if problem.dtype in HALVES and not moves_scale:
        return False, not problem.has_mean_keys
    # A scale's gradient also cancels each row's largest logit, and exact f32 has no bits to spare.
    is_needed = moves_scale or problem.parts == 3 or not _may_group_keys(problem)
    return problem.is_shift_invariant and is_needed, problem.dtype in HALVES


def _may_group_keys(problem: AttentionProblem) -> bool:
    """Returns whether queries may see separate sets of keys, such as packed documents."""
    arrays = (problem.axes(role) for role in ("bias", "keep") if problem.has(role))
    is_per_logit = any({"t", "s"} <= set(axes) for axes in arrays)
    return is_per_logit or problem.has("key_segments") or problem.mask is not None


def centre_of(given: Mapping[str, Operand]) -> Operand:
    """Finds the keys' offset, ignoring padding: keys that are zero or masked for every query."""
    key, axes = given["key"]
    order = axes.replace("s", "").replace("d", "") + "sd"
    key = lax.stop_gradient(key).transpose([axes.index(c) for c in order])
    seen = (key != 0).any(-1)

    def along_keys(x: jax.Array, own: str) -> jax.Array:
        x = x.any([at for at, c in enumerate(own) if c not in order])
        return broadcast(x, "".join(c for c in own if c in order), order[:-1], seen.shape)

    lengths, keep, bias = map(given.get, HIDING_ROLES)
    if lengths:
        place = lax.broadcasted_iota(
            jnp.int32, (*lengths.value.shape, key.shape[-2]), len(lengths.axes)
        )
        seen &= along_keys(place < lengths.value[..., None], lengths.axes + "s")
    if keep:
        seen &= along_keys(*keep)
    if bias:
        seen &= along_keys(bias.value > -jnp.inf, bias.axes)
    return Operand(checkpoint_name(_centre(key, seen), SAVED_NAME), order.replace("s", ""))


@jax.custom_batching.custom_vmap
def _centre(key: jax.Array, seen: jax.Array) -> jax.Array:
    return shared_offset(key, -2, seen[..., None])


@_centre.def_vmap
def _mapped_centre(size: int, is_mapped: Sequence[bool], key: Any, seen: Any) -> tuple[Any, bool]:
    """Batches `_centre`. Examples that share keys share a centre, or each would copy the keys."""
    if not is_mapped[0]:
        return _centre(key, seen.any(0)), False
    return _centre(key, jnp.broadcast_to(seen, key.shape[:-1])), True
