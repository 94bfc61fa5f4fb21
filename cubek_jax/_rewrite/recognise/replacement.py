"""Builds the call of fused attention that computes what a user's equations did.

A mask lowers a logit, where attention's masks remove the key. The two agree in a row whose
logsumexp is far above every lowered logit. Where that cannot be shown beforehand, the program
checks it, and otherwise runs a second call that computes the logit of every key.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax import masks
from cubek_jax._compat.sharding import vary_alike
from cubek_jax._core import HALVES
from cubek_jax._ops.attention.api import attend
from cubek_jax._ops.attention.arguments import parse_parts
from cubek_jax._rewrite.graph import is_variable
from cubek_jax._rewrite.recognise import logits
from cubek_jax._rewrite.recognise.conditions import Visible
from cubek_jax._rewrite.recognise.logits import Interval, Node, Scores
from cubek_jax._rewrite.recognise.matching import Match
from cubek_jax._rewrite.recognise.operands import Axes, Forms, Operands
from cubek_jax._rewrite.recognise.reasons import NotFusedError
from cubek_jax._rewrite.recognise.values import CAST, Trail, Value
from cubek_jax._runtime.notes import noted

_HIGHEST_FILL = -1000  # A mask that leaves more of an ordinary logit is not worth the check.
_NO_WEIGHT = 128  # A logit this far under its row's logsumexp has a weight of zero in f32.
_SHORT_OF_OVERFLOW = 1 - 2**-8  # A score is assumed to keep to this share of its dtype's range.
_MOST_DROPOUT = 2.0**24  # Dropout may scale the weights that it keeps by at most this.


class Replacement:
    """Runs attention on the arrays of `atoms`. If it cannot, making one raises `NotFusedError`."""

    def __init__(self, trail: Trail, match: Match) -> None:
        self.match, self.heads = match, _unwidened(trail, match)
        every = logits.masks_in(match.logits)
        self.masks = [x for x in every if _hides(match.logits, x)]
        self.visible = list(dict.fromkeys(x for each in self.masks for x in each))
        self.shown = logits.without(match.logits, self.masks)
        # After the softmax a mask may zero its keys' weights, and dropout any others.
        self.zeroing = [x for x in match.softmax.kept if x in self.visible]
        self.kept = [x for x in match.softmax.kept if x not in self.visible]
        factor = match.softmax.factor
        if not (1 < factor <= _MOST_DROPOUT if self.kept else factor == 1):
            raise NotFusedError("its weights are changed after the softmax, and not by dropout")
        conditions = [*self.visible, *(x for each in every for x in each)]
        self.axes = Axes(match, conditions)
        self.forms = Forms(trail, self.axes, conditions)
        read = [*self.heads, *logits.arrays_in(match.logits), *self.forms.values]
        read += [*(x.value for x in self.kept), *logits.arrays_in(match.softmax.sinks)]
        self.axes.require_mergeable(read)
        self.atoms = list(dict.fromkeys(x.atom for x in read if is_variable(x.atom)))

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        # Shards may take different branches, so a gradient's sums over them must lie outside.
        named = dict(zip(self.atoms, vary_alike(*arrays), strict=True))
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return self.axes.as_result(self._attend(Operands(self.axes, self.forms, named)))

    def _attend(self, given: Operands) -> jax.Array:
        heads = self._arranged_heads(given)
        out, lse = self._call(given, heads, self.shown, **given.hiding(self.visible))
        lowest, _ = logits.bounds(self.shown, _any_value)
        low, high = self._hidden(_any_value, np)
        # If no visible logit can be -inf, a row with that logsumexp is one that the masks empty.
        is_finite, is_empty = lowest > -math.inf, lse == -jnp.inf
        has_a_key = is_finite and self._always_sees_a_key
        if high == -math.inf:
            return out if has_a_key else self._as_softmax_does(given, out, lse)
        knows_empty_rows = has_a_key or (is_finite and set(self.zeroing) == set(self.visible))
        if not knows_empty_rows and is_finite and low == high and self._weighs_only_fills:
            out, knows_empty_rows = jnp.where(is_empty, self._mean(heads[2]), out), True
        if knows_empty_rows and float(lowest) - float(high) > _NO_WEIGHT:
            return out
        _, high = self._hidden(functools.partial(_measured, given, heads), jnp)
        is_right = (lax.stop_gradient(lse) - high > _NO_WEIGHT) | (is_empty & knows_empty_rows)
        with_every_key = jax.checkpoint(functools.partial(self._with_every_key, given, heads))
        return lax.cond(_all(is_right), lambda: out, with_every_key)

    def _hidden(self, leaf: Callable[[Any], Interval], xp: Any) -> Interval:
        """Bounds the logits of the keys that the masks hide."""
        ends = [logits.bounds(self.match.logits, leaf, x, xp) for x in self.masks]
        lows, highs = zip(*ends or [(-math.inf, -math.inf)], strict=True)
        return functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)

    @property
    def _always_sees_a_key(self) -> bool:
        has_diagonal = self.axes.count(self.axes.queries) <= self.axes.count(self.axes.keys)
        return all(
            isinstance(x, masks.Window) and min(x.left, x.right) >= 0 and has_diagonal
            for x in map(self.forms.masks.get, self.visible)
        )

    @property
    def _weighs_only_fills(self) -> bool:
        """Says whether a row that sees nothing is free of scores, biases, dropout and sinks."""
        parts = (x for mask in self.masks for x in logits.nodes(self.match.logits, mask))
        is_plain = not self.match.softmax.kept and self.match.softmax.sinks is None
        return is_plain and not any(isinstance(x, Scores | Value) for x in parts)

    def _mean(self, value: jax.Array) -> jax.Array:
        mean = (value.astype(jnp.float32) / value.shape[1]).sum(1, keepdims=True)
        return mean.astype(value.dtype).repeat(self.axes.count(self.axes.group), 2)

    def _as_softmax_does(self, given: Operands, out: jax.Array, lse: jax.Array) -> jax.Array:
        """Gives NaN in a row whose logits are all -inf, unless its weights are then zeroed."""
        if self.zeroing:
            return out
        is_nan = lse == -jnp.inf
        if self.kept:
            is_nan &= given.as_array(self.kept).any(-1, keepdims=True).swapaxes(1, 2)
        return out / (~is_nan).astype(out.dtype)

    def _with_every_key(self, given: Operands, heads: Sequence[jax.Array]) -> jax.Array:
        with jax.named_scope(noted("runs only if a masked key has weight")):
            results = self._call(given, heads, self.match.logits, bool(self.zeroing), mask=None)
            return self._as_softmax_does(given, *results)

    def _call(
        self,
        given: Operands,
        heads: Sequence[jax.Array],
        node: Node,
        zeroes: bool = False,
        **hiding: Any,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the output and the logsumexp of attention with these logits.

        With `zeroes`, each key has a twin whose value is zero. A query sees the twin in place of a
        key whose weight is zeroed, since that key still counts in the softmax's sum.
        """
        node, (query, key, value) = logits.as_arguments(node), heads
        scores = next(x for x in logits.nodes(node) if isinstance(x, Scores))
        count, scale, kept = key.shape[1], scores.scale, given.as_array(self.kept)
        bias: Any = scores.bias and logits.evaluate(scores.bias, given.per_logit, given.as_array)
        if zeroes:
            key = jnp.concatenate([key, key], 1)
            value = jnp.concatenate([value, jnp.zeros_like(value)], 1)
            bias, kept = (
                x if x is None or x.shape[-1] == 1 else jnp.tile(x, 2) for x in (bias, kept)
            )

        def replayed(score: jax.Array, *indices: jax.Array) -> jax.Array:
            at = (*indices[:3], indices[3] % count) if zeroes else indices
            logit = logits.evaluate(
                node,
                lambda x: score if isinstance(x, Scores) else given.element(x, at),
                lambda conditions: given.holds(conditions, at),
            )
            if not zeroes:
                return logit
            return jnp.where(given.holds(self.zeroing, at) == (indices[3] < count), logit, -jnp.inf)

        precise = any(parse_parts(x or "default", query.dtype) > 2 for x in self.match.precisions)
        out, lse = attend(
            query,
            key,
            value,
            scale=given.arranged(scale) if isinstance(scale, Value) else scale,
            soft_cap=scores.cap,
            bias=bias,
            sinks=self._sinks(given),
            score_mod=None if node is scores else replayed,
            precision="highest" if precise else "default",
            kept=kept,
            dropout_rate=1 - 1 / self.match.softmax.factor,
            is_causal=False,
            statistics=1,
            **hiding,
        )
        return out, lse[..., None]

    def _sinks(self, given: Operands) -> jax.Array | None:
        if (node := self.match.softmax.sinks) is None:
            return None
        heads = self.axes.heads
        sinks = logits.evaluate(node, lambda x: given.arranged(x, heads), given.as_array)
        return jnp.broadcast_to(sinks, (self.axes.count(heads),))

    def _arranged_heads(self, given: Operands) -> list[jax.Array]:
        axes = self.axes
        dtype = jnp.result_type(*(x.dtype for x in (*self.heads, self.match.result)))
        groups = (axes.queries, axes.heads), *[(axes.keys, axes.key_heads)] * 2
        return [
            given.arranged(x, axes.batch, *own, axes.dim(x)).astype(dtype)
            for x, own in zip(self.heads, groups, strict=True)
        ]


def _unwidened(trail: Trail, match: Match) -> Sequence[Value]:
    """Returns the query, key and value before any cast, if all had the result's 16-bit dtype."""
    given = match.query, match.key, match.value
    narrow = [
        y[0] if name == CAST and x.dtype == jnp.float32 else x
        for x, (name, y) in zip(given, map(trail.step, given), strict=True)
    ]
    is_narrow = all(
        x.dtype == match.result.dtype and x.letters == y.letters
        for x, y in zip(narrow, given, strict=True)
    )
    return narrow if is_narrow and narrow[0].dtype.name in HALVES else given


def _hides(node: Node, mask: Visible) -> bool:
    """Says whether the mask alone would hide its keys, if the scores and every array held ones."""
    alone = logits.without(node, [x for x in logits.masks_in(node) if x != mask])
    return logits.bounds(alone, lambda _: (1, 1), mask)[1] <= _HIGHEST_FILL


def _any_value(leaf: Scores | Value) -> Interval:
    """Bounds the scores or an array before the program runs."""
    is_scores = isinstance(leaf, Scores)
    most = float(jnp.finfo(leaf.dtype).max) * _SHORT_OF_OVERFLOW if is_scores else math.inf
    return -most, most


def _measured(given: Operands, heads: Sequence[jax.Array], leaf: Scores | Value) -> Interval:
    """Bounds an array by its extremes, and the scores by the longest query and key."""
    if isinstance(leaf, Value):
        array = lax.stop_gradient(given.array(leaf))
        return array.min(), array.max()
    squares = (jnp.square(lax.stop_gradient(x).astype(jnp.float32)) for x in heads[:2])
    # The small number covers squares that underflow, and the factor every rounding of the scores.
    of_query, of_key = (jnp.sqrt(x.sum(-1).max() + 2.0**-100) for x in squares)
    most = of_query * of_key * 1.0625
    return -most, most


@jax.custom_batching.custom_vmap
def _all(x: jax.Array) -> jax.Array:
    """Gives one answer for all of a `vmap`'s examples, or `cond` would run both branches."""
    return x.all()


_all.def_vmap(lambda size, is_mapped, x: (_all(x), False))
