"""Attention and its derivatives in plain JAX."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import mask_tracing
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.band import UNLIMITED
from cubek_jax._ops.attention.problem import (
    LETTERS,
    LOGITS,
    OUT,
    AttentionProblem,
    DerivativeProblem,
)
from cubek_jax._runtime.arguments import accumulator_dtype

type Named = Mapping[str, jax.Array]

SCORING, WEIGHING = f"btkgd,bskd->{LOGITS}", f"{LOGITS},bske->{OUT}"


def reference(problem: AttentionProblem, *operands: jax.Array) -> list[jax.Array]:
    return _mapped(problem, functools.partial(_attend, problem), operands)


def tangent_reference(problem: DerivativeProblem, *operands: jax.Array) -> list[jax.Array]:
    """Like the gradients, it reads no residual, so it can be differentiated again."""

    def push(given: Named) -> Sequence[jax.Array]:
        function, primals = _function_of(problem, given)
        return jax.jvp(function, primals, [given[f"d_{name}"] for name in problem.wrt])[1]

    return _mapped(problem, push, operands)


def gradient_reference(problem: DerivativeProblem, *operands: jax.Array) -> list[jax.Array]:
    def pull(given: Named) -> Sequence[jax.Array]:
        function, primals = _function_of(problem, given)
        return jax.vjp(function, *primals)[1]([given["cotangent"], given["lse_cotangent"]])

    return _mapped(problem, pull, operands)


def aligned(problem: AttentionProblem, given: Named) -> dict[str, jax.Array]:
    """The operands that act on the logits, with an axis for each of theirs."""
    roles = "bias", "keep", "offset", "query_lengths", "key_lengths"
    return {
        role: lax.expand_dims(x, [i for i, c in enumerate(LOGITS) if c not in problem.axes(role)])
        for role, x in given.items()
        if role in (*roles, "query_segments", "key_segments")
    }


def visible(problem: AttentionProblem, given: Named) -> jax.Array | None:
    """True where a logit is visible, in a shape that broadcasts to theirs; or None if all are."""
    arrays = aligned(problem, given)
    row, column = (
        lax.broadcasted_iota(jnp.int32, [problem.sizes[c] if c == side else 1 for c in LOGITS], at)
        for at, side in ((3, "t"), (4, "s"))
    )
    keeps = [arrays["keep"]] if "keep" in arrays else []
    if problem.window != UNLIMITED or {"query_lengths", "key_lengths"} & set(arrays):
        band = definitions.band_of(problem, arrays)
        keeps.append(~band.hides(row, column, clips_rows="query_lengths" in arrays))
    if problem.mask:
        indices = jnp.broadcast_arrays(row + arrays.get("offset", 0), column)
        keeps.append(~mask_tracing.evaluate(problem.mask, *indices))
    if "key_segments" in arrays:
        keeps.append(arrays["query_segments"] == arrays["key_segments"])
    return functools.reduce(jnp.logical_and, keeps) if keeps else None


def without_tails(given: Named) -> tuple[jax.Array, jax.Array]:
    """The keys and values, with zeros past their lengths."""
    key, value = given["key"], given["value"]
    if "key_lengths" not in given:
        return key, value
    place = lax.broadcasted_iota(jnp.int32, (1, key.shape[1], 1, 1), 1)
    is_filled = place < given["key_lengths"].reshape(-1, 1, 1, 1)
    return jnp.where(is_filled, key, 0), jnp.where(is_filled, value, 0)


def capped_and_biased(problem: AttentionProblem, given: Named, logits: jax.Array) -> jax.Array:
    if cap := problem.soft_cap:
        logits = cap * jnp.tanh(logits / cap)
    bias = aligned(problem, given).get("bias")
    return logits if bias is None else logits + bias.astype(logits.dtype)


def _attend(problem: AttentionProblem, given: Named) -> list[jax.Array]:
    query, (key, value) = given["query"], without_tails(given)
    wide, scale = accumulator_dtype(query.dtype), definitions.scale_of(problem, given)
    einsum = functools.partial(_einsum, wide)
    logits = einsum(SCORING, query, key) * scale
    if "scaled_query" in given:
        logits += einsum(SCORING, given["scaled_query"], key)
    logits = capped_and_biased(problem, given, logits)
    if (keep := visible(problem, given)) is not None:
        logits = jnp.where(keep, logits, -jnp.inf)
    row_max = lax.stop_gradient(logits.max(-1, initial=-jnp.inf))
    is_empty = row_max == -jnp.inf
    gaps = logits - jnp.where(is_empty, 0, row_max)[..., None]
    # Zero at the maximum even if XLA fuses the scale in, and with a derivative all the same.
    gaps -= lax.stop_gradient(
        jnp.where((logits == row_max[..., None]) & ~is_empty[..., None], gaps, 0)
    )
    weights = jnp.exp(gaps)
    total = jnp.where(is_empty, 1, weights.sum(-1))
    out = einsum(WEIGHING, (weights / total[..., None]).astype(value.dtype), value)
    out, score = out.astype(query.dtype), row_max / definitions.softmax_scale_of(problem, scale)
    unread = [jnp.zeros_like(out)] * problem.has_remainder
    return [out, row_max + jnp.log(total), score, jnp.log(total), *unread]


def _einsum(dtype: Any, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA's CPU backend has no widening bf16 matmul for some layouts, so there it widens first."""
    product = functools.partial(jnp.einsum, subscripts, preferred_element_type=dtype)
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: product(a.astype(dtype), b.astype(dtype)), default=product
    )


def _function_of(
    problem: DerivativeProblem, given: Named
) -> tuple[Callable[..., list[jax.Array]], list[jax.Array]]:
    """The output and the logsumexp as a function of what moves, and where that is now."""

    def function(*moved: jax.Array) -> list[jax.Array]:
        return _attend(problem, {**given, **dict(zip(problem.wrt, moved, strict=True))})[:2]

    unchanged = jnp.zeros_like(given["query"], accumulator_dtype(given["query"].dtype))
    return function, [given.get(name, unchanged) for name in problem.wrt]


def _mapped(
    problem: AttentionProblem,
    function: Callable[[Named], Sequence[jax.Array]],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """Maps over the letters that `vmap` added, and sums over those that a result lacks."""
    inputs = dict(zip(problem.roles, problem.signature.inputs, strict=True))
    added = [c for c in problem.sizes if c not in LETTERS]
    for number, letter in reversed(list(enumerate(added))):
        left = {r: [c for c in axes if c not in added[:number]] for r, axes in inputs.items()}
        at = {role: axes.index(letter) if letter in axes else None for role, axes in left.items()}
        function = jax.vmap(function, [at])
    with jax.numpy_rank_promotion("allow"):
        results = function(dict(zip(problem.roles, operands, strict=True)))

    def arranged(x: jax.Array, axes: str) -> jax.Array:
        own = "".join([*added, *(c for c in axes if c in LETTERS)])
        return jnp.einsum(f"{own}->{axes}", x, preferred_element_type=x.dtype)

    return list(map(arranged, results, problem.signature.outputs))
