"""Recognises the ways in which a program picks one logit for each token."""

import enum
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._expr.tables import saturated_int32
from cubek_jax._rewrite.graph import Equation
from cubek_jax._rewrite.recognise.conditions import counted_along, two_valued
from cubek_jax._rewrite.recognise.values import CAST, Group, Trail, Value, labelled
from cubek_jax._rewrite.views import UNIT
from cubek_jax._runtime.frontend.arguments import broadcast


class Outside(enum.Enum):
    """Says what a label outside the vocabulary picks."""

    FILL = enum.auto()
    NEAREST = enum.auto()
    NEAREST_WITHOUT_GRADIENT = enum.auto()  # Indexing clamps, and its gradient drops the update.


_MODES = {
    lax.GatherScatterMode.FILL_OR_DROP: Outside.FILL,
    lax.GatherScatterMode.CLIP: Outside.NEAREST,
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: Outside.NEAREST_WITHOUT_GRADIENT,
}


@dataclass(frozen=True)
class Labels:
    """Holds the indices as they are used, so after `jnp` has wrapped the negative ones around."""

    indices: Value
    tokens: Group  # These are the letters and sizes of the tokens' axes.
    outside: Outside
    fill: float = math.nan

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n for _, n in self.tokens)

    def arranged(self, indices: jax.Array) -> jax.Array:
        """Turns the array of `self.indices` into one int32 for each token."""
        indices = saturated_int32(indices).reshape([n for n in self.indices.shape if n != 1])
        letters = "".join(c for c, _ in self.tokens)
        return broadcast(indices, self.indices.axes.replace(UNIT, ""), letters, self.shape)


def gathered(trail: Trail, equation: Equation, logits: Value, axis: int) -> Labels | None:
    """Describes a `gather` or `dynamic_slice`, if it reads one logit of every token, in order."""
    params = equation.params
    if set(params["slice_sizes"]) != {1}:
        return None
    if equation.primitive.name == "dynamic_slice":
        is_one_row = math.prod(logits.shape) == logits.shape[axis]
        index = labelled(equation.invars[1 + axis], "")
        return Labels(index, (), Outside.NEAREST) if is_one_row else None
    numbers, indices = params["dimension_numbers"], equation.invars[1]
    *sizes, _ = indices.aval.shape
    tokens = [at for at, n in enumerate(logits.shape) if at != axis and n != 1]
    if [n for n in sizes if n != 1] != [logits.shape[at] for at in tokens]:
        return None
    unused = (logits.axes[at] for at in tokens)
    axes = "".join(UNIT if n == 1 else next(unused) for n in sizes) + UNIT
    parts = _coordinates(trail, labelled(indices, axes), len(numbers.start_index_map))
    named = dict(zip(numbers.start_index_map, parts, strict=False))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    own = {at for at, other in pairs if logits.axes[at] == axes[other]}
    own |= {at for at, x in named.items() if _counts(trail, x, logits.axes[at])}
    if axis not in named or {*tokens, *named} - {axis} - own or params["mode"] not in _MODES:
        return None
    outside, fill = _MODES[params["mode"]], params["fill_value"]
    fill = float(fill) if fill is not None else math.nan
    return Labels(named[axis], _tokens(logits, axis), outside, fill)


def _tokens(logits: Value, axis: int) -> Group:
    pairs = enumerate(zip(logits.axes, logits.shape, strict=True))
    return tuple(x for at, x in pairs if at != axis and x[1] != 1)


def _coordinates(trail: Trail, indices: Value, count: int) -> list[Value]:
    """Returns the index for each axis that a gather looks up, or nothing if they are not known."""
    join = trail.graph.producer(indices.atom)
    if count == 1:
        return [indices]
    is_joined = join and join.primitive is lax.concatenate_p and len(join.invars) == count
    if not (join and is_joined and join.params["dimension"] == len(indices.axes) - 1):
        return []
    return [labelled(x, indices.axes) for x in join.invars]


def _counts(trail: Trail, index: Value, letter: str) -> bool:
    """Says whether `index` is each token's own position along `letter`."""
    name, operands = trail.step(index)
    if name == CAST and index.dtype.name in ("int32", "int64"):
        return _counts(trail, operands[0], letter)
    if name == "select_n" and _wraps_none(trail, operands[0], letter):
        return _counts(trail, operands[1], letter)
    if letter == UNIT and trail.constant(index) == 0:
        return True
    return _is_position(trail, index, letter)


def _wraps_none(trail: Trail, is_negative: Value, letter: str) -> bool:
    """Says whether `jnp`'s test for a negative index, which it would wrap around, always fails."""
    name, operands = trail.step(is_negative)
    if name == "lt":
        return trail.constant(operands[1]) == 0 and _counts(trail, operands[0], letter)
    known = trail.known(trail.source(is_negative).atom)
    return known is not None and not known.any()


def _is_position(trail: Trail, x: Value, letter: str) -> bool:
    """Says whether `x` counts along `letter`, in integers that are wide enough not to wrap."""
    is_wide = jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).max >= max(x.shape or [0])
    return is_wide and counted_along(trail, x) == letter


def one_hot(trail: Trail, x: Value, logits: Value, axis: int) -> tuple[Labels, float] | None:
    """Returns the labels, and the number that `x` holds at each, if it is zero elsewhere."""
    if not (found := two_valued(trail, x)) or found.off != 0 or not math.isfinite(found.on):
        return None
    name, operands = trail.step(found.flag)
    for columns, indices in (operands, operands[::-1]) if name == "eq" else ():
        indices, letter = trail.source(indices), logits.axes[axis]
        if _is_position(trail, columns, letter) and letter not in indices.letters:
            return Labels(indices, _tokens(logits, axis), Outside.FILL, 0.0), found.on
    return None
