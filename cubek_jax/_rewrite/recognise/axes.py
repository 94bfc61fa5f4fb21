"""Finds which of a pattern's axes are attention's, and arranges its arrays that way."""

import math
from collections.abc import Sequence

import jax
from jax import lax

from cubek_jax._rewrite.recognise.conditions import Condition
from cubek_jax._rewrite.recognise.matching import Match, NotFusedError
from cubek_jax._rewrite.recognise.values import Value
from cubek_jax._rewrite.views import UNIT
from cubek_jax._runtime.frontend.arguments import broadcast, conform, spec_of


class Axes:
    """Each of attention's axes is a group of the pattern's letters, and may be empty."""

    def __init__(self, match: Match, conditions: Sequence[Condition]) -> None:
        """Of several axes that could be the queries, it prefers one that a condition has."""
        query, key, self._result = match.query, match.key, match.result
        self.sizes = {
            c: n
            for x in (query, key, match.value, match.result)
            for c, n in zip(x.axes, x.atom.aval.shape, strict=True)
        }
        outer = [c for c in query.axes if c in match.result.letters]
        shared, free = ([c for c in outer if (c in key.axes) == x] for x in (True, False))
        masked = "".join(x.value.axes for x in conditions)
        self.queries = max(free, key=lambda c: (c in masked, self.sizes[c]), default="")
        self.keys, self.group = match.keys, "".join(c for c in free if c != self.queries)
        batch = len(shared) if outer[:1] == shared else len(shared) - 1
        self.batch, self.key_heads = "".join(shared[:batch]), "".join(shared[batch:])
        self.heads, self.sides = self.key_heads + self.group, (self.queries, self.keys)

    def require_mergeable(self, values: Sequence[Value]) -> None:
        """Axes that become one can keep only the first's sharding."""
        later = self.batch[1:] + self.heads[1:]
        for x in *values, self._result:
            splits = zip(x.axes, spec_of(x.atom.aval), strict=False)
            if any(entry and c in later for c, entry in splits):
                raise NotFusedError("an inner one of its batch or head axes is split over devices")

    def count(self, letters: str) -> int:
        return math.prod(self.sizes[c] for c in letters)

    def dim(self, x: Value) -> str:
        return "".join(x.letters - {*self.batch, *self.heads, *self.sides})

    def arranged(self, array: jax.Array, x: Value, *groups: str) -> jax.Array:
        """Gives `x`'s array an axis for each group of letters, of size 1 if it has none of them."""
        array = lax.squeeze(array, [at for at, c in enumerate(x.axes) if c == UNIT])
        present = [group if x.letters & set(group) else "" for group in groups]
        every = "".join(present)
        shape = tuple(self.sizes[c] for c in every)
        array = broadcast(array, x.axes.replace(UNIT, ""), every, shape)
        return array.reshape(list(map(self.count, present)))

    def as_result(self, out: jax.Array) -> jax.Array:
        """Gives attention's output the type of the pattern's result."""
        order = self.batch + self.queries + self.heads + self.dim(self._result)
        out = out.reshape([self.sizes[c] for c in order])
        out = out.transpose([order.index(c) for c in self._result.axes.replace(UNIT, "")])
        return conform(out, self._result.atom.aval)
