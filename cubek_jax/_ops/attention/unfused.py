"""Computes attention with every logit stored, for callers who need the weights or `REGISTER`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._core import BlueprintStrategy, Inferred, TileMatmulKind
from cubek_jax._ops.attention import definitions, reference
from cubek_jax._ops.attention.blueprint import AttentionHints
from cubek_jax._ops.attention.logits import Logits
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.matmul.blueprint import MatmulHints
from cubek_jax._ops.matmul.einsum import einsum
from cubek_jax._ops.reduce.api import logsumexp
from cubek_jax._ops.softmax.api import softmax
from cubek_jax.errors import InvalidBlueprintError

SCOPE = "cubek_unfused_attention"  # This scope labels its calls in a profile and in `explain`.


def serves(strategy: BlueprintStrategy) -> bool:
    return bool(strategy.hints and strategy.hints.tile_matmul is TileMatmulKind.REGISTER)


def attend(
    problem: AttentionProblem,
    operands: Sequence[jax.Array],
    precision: Any,
    strategy: BlueprintStrategy,
    watch_weights: Callable[[jax.Array], None] | None,
    *,
    with_lse: bool,
) -> list[jax.Array]:
    hints = strategy.hints or AttentionHints()
    if set(hints.constraints()) - {"tile_matmul"}:
        raise InvalidBlueprintError(
            f"strategy={strategy!r} cannot be obeyed: with REGISTER tiles attention is "
            "built from matmuls and a softmax, and takes only the hint tile_matmul"
        )
    options = {
        "precision": precision,
        "preferred_element_type": problem.result_dtypes[1],
        "strategy": Inferred(MatmulHints(tile_matmul=hints.tile_matmul)),
    }
    given = dict(zip(problem.roles, operands, strict=True))
    with jax.named_scope(SCOPE), jax.numpy_dtype_promotion("standard"):
        rows = Logits(problem, given, 0, problem.sizes["t"])
        key, value = reference.keys_and_values(given)
        scores = einsum(reference.SCORING, given["query"], key, **options)
        scale, keep = definitions.scale_of(problem, given), rows.visible
        if problem.scores_are_logits or problem.has("sinks"):
            scores, scale = rows.modified(scores * scale), 1.0
        if problem.has("sinks"):
            scores = scores if keep is None else jnp.where(keep, scores, -jnp.inf)
            scores, keep = rows.with_sinks(scores), None
        weights = softmax(scores, where=keep, scale=scale)[..., : key.shape[1]]
        if watch_weights:
            watch_weights(weights)
        weights = rows.dropped(weights).astype(value.dtype)
        out = einsum(reference.WEIGHING, weights, value, **options).astype(value.dtype)
        return [out, logsumexp(scores * scale, -1, where=keep)] if with_lse else [out]
