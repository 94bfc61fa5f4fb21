"""A pattern's arrays and masks, in the forms that attention takes."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax import masks
from cubek_jax._rewrite.graph import Atom, is_variable
from cubek_jax._rewrite.recognise.axes import Axes
from cubek_jax._rewrite.recognise.conditions import Condition, as_mask, as_segments
from cubek_jax._rewrite.recognise.values import Trail, Value

_WORD = 32


class Forms:
    """Which conditions are mask objects, and which one is segment ids. The others are arrays."""

    def __init__(self, trail: Trail, axes: Axes, conditions: Iterable[Condition]) -> None:
        self.masks: dict[Condition, masks.Mask] = {}
        self.segments: dict[Condition, list[Value]] = {}
        self.values: list[Value] = []  # All that they are read from.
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
    """It holds the arrays of one trace, so nothing that outlives the trace may keep it."""

    axes: Axes
    forms: Forms
    arrays: Mapping[Atom, jax.Array]

    def array(self, x: Value) -> jax.Array:
        return self.arrays[x.atom] if is_variable(x.atom) else jnp.asarray(x.atom.val, x.dtype)

    def arranged(self, x: Value, *groups: str) -> jax.Array:
        return self.axes.arranged(self.array(x), x, *groups)

    def per_logit(self, x: Value) -> jax.Array:
        return self.arranged(x, self.axes.batch, self.axes.heads, *self.axes.sides)

    def element(self, x: Value, at: Sequence[jax.Array]) -> jax.Array:
        """Reads `x` at a score function's four indices."""
        return _element(self.per_logit(x), at)

    def holds(self, conditions: Sequence[Condition], at: Sequence[jax.Array]) -> jax.Array:
        """Whether the conditions all hold at a score function's four indices."""

        def one(x: Condition) -> jax.Array:
            if x in self.forms.masks:
                return ~self.forms.masks[x].should_mask(*at[2:])
            if x in self.forms.segments:
                return jnp.equal(*(self.element(ids, at) for ids in self.forms.segments[x]))
            return _flag(self.as_array([x]), at)

        return functools.reduce(operator.and_, map(one, conditions))

    def as_array(self, conditions: Sequence[Condition]) -> Any:
        """Where the conditions all hold, or None if there are none."""
        holds = [self.per_logit(x).astype(bool) for x, _ in conditions]
        holds = [~x if each.is_negated else x for x, each in zip(holds, conditions, strict=True)]
        return functools.reduce(operator.and_, holds) if holds else None

    def hiding(self, conditions: Sequence[Condition]) -> dict[str, Any]:
        """Attention's arguments that hide a key unless the conditions all hold."""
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
    """A score function stores 32 bits for each element, so a mask of every logit is packed."""
    if 1 in flags.shape[2:]:
        return _element(flags, at)
    padded = jnp.pad(flags, [*[(0, 0)] * 3, (0, -flags.shape[3] % _WORD)])
    bits = padded.reshape(*flags.shape[:3], -1, _WORD) << jnp.arange(_WORD, dtype=jnp.int32)
    word = _element(bits.sum(-1, jnp.int32), (*at[:3], at[3] // _WORD))
    return word & (jnp.int32(1) << at[3] % _WORD) != 0
