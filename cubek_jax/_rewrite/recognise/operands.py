"""Arranges the arrays and masks of a match in the forms that attention takes."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax import masks
from cubek_jax._core import extent
from cubek_jax._rewrite.graph import Atom, is_variable
from cubek_jax._rewrite.recognise.conditions import Condition, as_mask, as_segments
from cubek_jax._rewrite.recognise.logits import arrays_in
from cubek_jax._rewrite.recognise.matching import Match
from cubek_jax._rewrite.recognise.reasons import NotFusedError
from cubek_jax._rewrite.recognise.values import Trail, Value
from cubek_jax._rewrite.views import UNIT
from cubek_jax._runtime.frontend.arguments import broadcast, conform, spec_of

_WORD = 32


class Axes:
    """Each of attention's axes is a group of the pattern's letters, and may be empty."""

    def __init__(self, match: Match, conditions: Sequence[Condition]) -> None:
        """If several axes could be the queries, one that a condition varies along is chosen.

        Attention takes a sink for each head, so every axis that the sinks vary along is a head's.
        """
        query, key, self._result = match.query, match.key, match.result
        self.sizes = {
            c: n
            for x in (query, key, match.value, match.result)
            for c, n in zip(x.axes, x.shape, strict=True)
        }
        outer = [c for c in query.axes if c in match.result.letters]
        shared, free = ([c for c in outer if (c in key.axes) == x] for x in (True, False))
        masked = "".join(x.value.axes for x in conditions)
        of_sinks = "".join(x.axes for x in arrays_in(match.softmax.sinks))
        rows = (c for c in free if c not in of_sinks)
        self.queries = max(rows, key=lambda c: (c in masked, self.sizes[c]), default="")
        self.keys, self.group = match.keys, "".join(c for c in free if c != self.queries)
        batch = len(shared) if outer[:1] == shared else len(shared) - 1
        self.batch = "".join(itertools.takewhile(lambda c: c not in of_sinks, shared[:batch]))
        self.key_heads = "".join(shared[len(self.batch) :])
        self.heads, self.sides = self.key_heads + self.group, (self.queries, self.keys)

    def require_mergeable(self, values: Sequence[Value]) -> None:
        """Axes that are merged into one can keep only the sharding of the first."""
        later = self.batch[1:] + self.heads[1:]
        for x in *values, self._result:
            splits = zip(x.groups, spec_of(x.atom.aval), strict=False)
            if any(entry and group[0][0] in later for group, entry in splits):
                raise NotFusedError("an inner one of its batch or head axes is split over devices")

    def count(self, letters: str) -> int:
        return extent(letters, self.sizes)

    def dim(self, x: Value) -> str:
        return "".join(x.letters - {*self.batch, *self.heads, *self.sides})

    def as_result(self, out: jax.Array) -> jax.Array:
        """Gives attention's output the type of the pattern's result."""
        order = self.batch + self.queries + self.heads + self.dim(self._result)
        out = out.reshape([self.sizes[c] for c in order])
        out = out.transpose([order.index(c) for c in self._result.axes.replace(UNIT, "")])
        return conform(out, self._result.atom.aval)


class Forms:
    """Sorts conditions into mask objects, at most one pair of segment ids, and plain arrays."""

    def __init__(self, trail: Trail, axes: Axes, conditions: Iterable[Condition]) -> None:
        self.masks: dict[Condition, masks.Mask] = {}
        self.segments: dict[Condition, list[Value]] = {}
        self.values: list[Value] = []  # The conditions are computed from these.
        for x in dict.fromkeys(conditions):
            ids = not self.segments and as_segments(trail, x, axes.sides)
            if mask := as_mask(trail, x, axes.sides):
                self.masks[x] = mask
            elif ids and all(each.letters <= {*axes.batch, *axes.sides} for each in ids):
                self.segments[x] = ids
                self.values += ids
            else:
                self.values.append(x.value)


@dataclass(frozen=True)
class Operands:
    """Holds the arrays of one trace, so nothing that outlives the trace may keep this object."""

    axes: Axes
    forms: Forms
    arrays: Mapping[Atom, jax.Array]

    def array(self, x: Value) -> jax.Array:
        return self.arrays[x.atom] if is_variable(x.atom) else jnp.asarray(x.atom.val, x.dtype)

    def arranged(self, x: Value, *groups: str) -> jax.Array:
        """Gives `x`'s array an axis for each group of letters, of size 1 if it has none of them."""
        array = self.array(x).reshape(x.shape)
        array = lax.squeeze(array, [at for at, c in enumerate(x.axes) if c == UNIT])
        present = [group if x.letters & set(group) else "" for group in groups]
        every = "".join(present)
        shape = tuple(self.axes.sizes[c] for c in every)
        array = broadcast(array, x.axes.replace(UNIT, ""), every, shape)
        return array.reshape(list(map(self.axes.count, present)))

    def per_logit(self, x: Value) -> jax.Array:
        return self.arranged(x, self.axes.batch, self.axes.heads, *self.axes.sides)

    def element(self, x: Value, at: Sequence[jax.Array]) -> jax.Array:
        """Reads `x` at a score function's four indices."""
        return _element(self.per_logit(x), at)

    def holds(self, conditions: Sequence[Condition], at: Sequence[jax.Array]) -> jax.Array:
        """Says whether the conditions all hold at a score function's four indices."""

        def one(x: Condition) -> jax.Array:
            if x in self.forms.masks:
                return ~self.forms.masks[x].should_mask(*at[2:])
            if x in self.forms.segments:
                return jnp.equal(*(self.element(ids, at) for ids in self.forms.segments[x]))
            return _flag(self.as_array([x]), at)

        return functools.reduce(operator.and_, map(one, conditions))

    def as_array(self, conditions: Sequence[Condition]) -> Any:
        """Returns an array of where the conditions all hold, or None if there are none."""
        holds = [self.per_logit(x).astype(bool) for x, _ in conditions]
        holds = [~x if each.is_negated else x for x, each in zip(holds, conditions, strict=True)]
        return functools.reduce(operator.and_, holds) if holds else None

    def hiding(self, conditions: Sequence[Condition]) -> dict[str, Any]:
        """Returns the arguments that make attention hide a key unless the conditions all hold."""
        axes, forms = self.axes, self.forms
        objects = [forms.masks[x] for x in conditions if x in forms.masks]
        dense = [x for x in conditions if x not in forms.masks and x not in forms.segments]
        ids = [
            self.arranged(each, axes.batch, side)
            for x in conditions
            for each, side in zip(forms.segments.get(x, ()), axes.sides, strict=False)
        ]
        along = [[x for x in dense if x.value.letters <= {*axes.batch, y}] for y in axes.sides]
        # Padding along both sides becomes segment ids, and not their outer product.
        if not ids and all(along) and not set(along[0]) & set(along[1]):
            of_queries, of_keys = (self.as_array(x).astype(jnp.int32) for x in along)
            ids = [of_queries[:, 0, :, 0], 2 - of_keys[:, 0, 0]]
            dense = [x for x in dense if x not in (*along[0], *along[1])]
        pairs = zip(ids, map(axes.count, axes.sides), strict=False)
        return {
            "mask": functools.reduce(operator.and_, objects) if objects else None,
            "keep": self.as_array(dense),
            "segment_ids": tuple(jnp.broadcast_to(x, (len(x), n)) for x, n in pairs) or None,
        }


def _element(array: jax.Array, at: Sequence[jax.Array]) -> jax.Array:
    return array[tuple(i if n > 1 else 0 for i, n in zip(at, array.shape, strict=True))]


def _flag(flags: jax.Array, at: Sequence[jax.Array]) -> jax.Array:
    """Reads a mask. A score function stores 32 bits an element, so a full mask is bit-packed."""
    if 1 in flags.shape[2:]:
        return _element(flags, at)
    padded = jnp.pad(flags, [*[(0, 0)] * 3, (0, -flags.shape[3] % _WORD)])
    bits = padded.reshape(*flags.shape[:3], -1, _WORD) << jnp.arange(_WORD, dtype=jnp.int32)
    word = _element(bits.sum(-1, jnp.int32), (*at[:3], at[3] // _WORD))
    return word & (jnp.int32(1) << at[3] % _WORD) != 0
