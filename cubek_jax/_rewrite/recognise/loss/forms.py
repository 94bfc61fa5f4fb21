"""Writes what a program computes from its logits as sums of a few symbols.

A log-softmax subtracts the row's maximum M from the logits Z. The log of the summed exponentials is
then L - M, for the logsumexp L, and the difference is Z - L. Its entry at the label is minus the
loss. So a shift must cancel, however it was made, and no spelling needs a pattern of its own.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
from jax import lax

from cubek_jax._rewrite.recognise.loss.head import Head
from cubek_jax._rewrite.recognise.loss.labels import Labels, Outside

LOGITS, LSE = "logits", "logsumexp"


class Move(NamedTuple):
    """Views the tokens as `shape`, and then slices or transposes them."""

    shape: tuple[int, ...]
    spans: tuple[tuple[int, int, int], ...] = ()  # Each has a start, a limit and a stride.
    order: tuple[int, ...] = ()


def moved(x: jax.Array, moves: Sequence[Move], *features: int) -> jax.Array:
    """Does to an array with a number, or a row of `features`, for each token what `moves` say."""
    for shape, spans, order in moves:
        x = x.reshape(*shape, *features)
        if spans:
            x = lax.slice(x, *zip(*spans, *((0, n, 1) for n in features), strict=True))
        else:
            x = x.transpose(*order, *range(len(shape), x.ndim))
    return x


@dataclass(frozen=True, eq=False)
class Pick:
    """Stands for `a * Z + b * L` at the label, less `(a + b) * L`. That is `-a` times the loss."""

    head: Head
    moves: tuple[Move, ...]
    labels: Labels
    factor: float  # This is `a`.
    share: float  # This is `a + b`.


@dataclass(frozen=True, eq=False)
class Shift:
    """Stands for a row's maximum, or for anything else that our call cannot give."""

    is_stopped: bool  # It has no derivative.


@dataclass(frozen=True)
class Form:
    """Describes an array that depends on the logits. Its tokens are the matmul's, after `moves`."""

    head: Head
    terms: Mapping[Hashable, float]  # Each symbol is LOGITS, LSE, a `Pick` or a `Shift`.
    axis: int | None  # This axis is the vocabulary. With none, there is a number for each token.
    moves: tuple[Move, ...] = ()
    is_exp: bool = False  # If so, the array is the exponential of the sum.
    only_at: Labels | None = None  # If set, the array is zero except at these labels.

    @property
    def is_sum(self) -> bool:
        return not (self.is_exp or self.only_at)

    @property
    def is_logits(self) -> bool:
        return self.is_sum and self.terms == {LOGITS: 1}

    @property
    def is_computable(self) -> bool:
        """Says whether our call's loss and logsumexp are enough to compute the array."""
        return self.axis is None and self.is_sum and all(map(_is_known, self.terms))

    def times(self, factor: float) -> Self:
        return replace(self, terms={x: n * factor for x, n in self.terms.items()})

    def plus(self, other: Self) -> Self | None:
        axes = {self.axis, other.axis} - {None}
        is_alike = (self.head, self.moves) == (other.head, other.moves) and len(axes) < 2
        if not (is_alike and self.is_sum and other.is_sum):
            return None
        terms = {
            x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in {**self.terms, **other.terms}
        }
        return replace(
            self, terms={x: n for x, n in terms.items() if n}, axis=next(iter(axes), None)
        )

    def summed(self) -> Self | None:
        """Sums along the vocabulary."""
        if self.only_at:
            return replace(self, only_at=None).at(self.only_at)
        if not self.is_exp or self.terms.get(LOGITS) != 1:
            return None
        return self._without_logits({LSE: self.terms.get(LSE, 0) + 1})

    def at(self, labels: Labels) -> Self | None:
        """Picks each token's entry at its label."""
        factor = self.terms.get(LOGITS, 0)
        others = set(self.terms) - {LOGITS, LSE}
        if not (factor and self.is_sum and all(_cancels(x, labels) for x in others)):
            return None
        share = factor + self.terms.get(LSE, 0)
        pick = Pick(self.head, self.moves, labels, factor, share)
        return self._without_logits({pick: 1, LSE: share})

    def _without_logits(self, changed: Mapping[Hashable, float]) -> Self:
        terms = {x: n for x, n in {**self.terms, **changed}.items() if n and x != LOGITS}
        return replace(self, terms=terms, axis=None)


def _cancels(symbol: Hashable, labels: Labels) -> bool:
    """Says whether a shift is picked along with the logit, even by a label that is out of range."""
    if labels.outside is Outside.FILL:
        return math.isnan(labels.fill)  # The loss is then NaN, whatever the shift.
    return labels.outside is Outside.NEAREST or (isinstance(symbol, Shift) and symbol.is_stopped)


def _is_known(symbol: Hashable) -> bool:
    return symbol == LSE or isinstance(symbol, Pick)
