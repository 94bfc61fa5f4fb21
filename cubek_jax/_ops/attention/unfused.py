"""Attention from our matmul and softmax, for f32 and dropout. It stores every logit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._core import BlueprintStrategy, Forced, Inferred, TileMatmulKind
from cubek_jax._ops.attention import definitions, reference
from cubek_jax._ops.attention.blueprint import AttentionHints
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.reference import Named
from cubek_jax._ops.matmul.blueprint import MatmulHints
from cubek_jax._ops.matmul.einsum import einsum
from cubek_jax._ops.reduce.api import logsumexp
from cubek_jax._ops.softmax.api import softmax
from cubek_jax.errors import InvalidBlueprintError

SCOPE = "cubek_unfused_attention"  # How a profile, and `explain`, know its parts.


def serves(dtype: Any, strategy: BlueprintStrategy) -> bool:
    kind = strategy.hints and strategy.hints.tile_matmul
    return dtype == jnp.float32 or kind is TileMatmulKind.REGISTER


def attend(
    problem: AttentionProblem,
    given: Named,
    precision: Any,
    strategy: BlueprintStrategy,
    adjust_weights: Callable[[jax.Array], jax.Array] | None,
    *,
    with_lse: bool,
) -> tuple[jax.Array, Any]:
    hints = strategy.hints or AttentionHints()
    if isinstance(strategy, Forced) or set(hints.constraints()) - {"tile_matmul"}:
        raise InvalidBlueprintError(
            f"strategy={strategy!r} cannot be obeyed: with f32 or REGISTER tiles attention is "
            "built from matmuls and a softmax, and takes only the hint tile_matmul"
        )
    options = {
        "precision": precision,
        "preferred_element_type": problem.result_dtypes[1],
        "strategy": Inferred(MatmulHints(tile_matmul=hints.tile_matmul)),
    }
    with jax.named_scope(SCOPE), jax.numpy_dtype_promotion("standard"):
        key, value = reference.without_tails(given)
        scores = einsum(reference.SCORING, given["query"], key, **options)
        scale, keep = definitions.scale_of(problem, given), reference.visible(problem, given)
        if problem.scores_are_logits:
            scores, scale = reference.capped_and_biased(problem, given, scores * scale), 1.0
        weights = softmax(scores, where=keep, scale=scale)
        weights = (adjust_weights(weights) if adjust_weights else weights).astype(value.dtype)
        out = einsum(reference.WEIGHING, weights, value, **options).astype(value.dtype)
        return out, logsumexp(scores * scale, -1, where=keep) if with_lse else None
