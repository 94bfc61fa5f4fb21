"""Splits a boolean array into masks and segment ids, which need no entry for each logit."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax import masks
from cubek_jax._expr import xla
from cubek_jax._expr.masks import DTYPES, INDICES, OPS
from cubek_jax._expr.program import Step, Steps, Values, evaluator
from cubek_jax._expr.recording import Recorder, UnsupportedError
from cubek_jax._ops.attention.options.band import MAX_WINDOW
from cubek_jax._rewrite.recognise.values import Trail, Value, fold, grouped
from cubek_jax._rewrite.views import UNIT

_MAX_FORMULA = 200  # A formula may have this many steps, counting a shared one each time.
_DEEPEST = 12  # A mask is followed this many steps back.


class Condition(NamedTuple):
    """A condition holds where `value` is not zero, or with `is_negated` where it is."""

    value: Value
    is_negated: bool = False


type Visible = tuple[Condition, ...]  # A key is visible where all of these hold.


class TwoValued(NamedTuple):
    """Describes an array that is `on` where `flag` is 1, and `off` where it is 0."""

    flag: Value
    on: float
    off: float


def two_valued(trail: Trail, value: Value, room: int = _DEEPEST) -> TwoValued | None:
    """Reads `where(keep, 0, -1e9)`, `(1 - keep) * -1e9` and the like, with their roundings."""
    value = trail.source(value)
    operands = trail.step(value)[1]
    numbers = list(map(trail.constant, operands))
    unknown = [x for x, number in zip(operands, numbers, strict=True) if number is None]
    if room and len(unknown) == 1 and (inner := two_valued(trail, unknown[0], room - 1)):
        cases = ([x if y is None else y for y in numbers] for x in (inner.on, inner.off))
        on, off = (fold(trail.producer(value), x) for x in cases)
        if on is not None and off is not None:
            return TwoValued(inner.flag, on, off)
    return TwoValued(value, 1.0, 0.0) if _is_flag(trail, value) else None


def conjuncts(trail: Trail, value: Value, is_negated: bool, room: int = _DEEPEST) -> Visible:
    """Splits a condition into simpler ones, which all hold exactly where it does."""
    value = trail.source(value)
    name, operands = trail.step(value)
    if (number := trail.constant(value)) is not None and bool(number) != is_negated:
        return ()
    found, parts = two_valued(trail, value), list[Condition]()
    if found and found.flag != value and bool(found.on) != bool(found.off):
        parts = [Condition(found.flag, is_negated != bool(found.off))]
    elif name in (("or",) if is_negated else ("and", "mul")) and _is_flag(trail, value):
        parts = [Condition(x, is_negated) for x in dict.fromkeys(operands)]
    elif name in ("ne", "eq") and trail.constant(operands[1]) == 0:
        parts = [Condition(operands[0], is_negated != (name == "eq"))]
    elif name == "convert_element_type" and value.dtype == bool:
        parts = [Condition(operands[0], is_negated)]
    if not (parts and room):
        return (Condition(value, is_negated),)
    return tuple(x for part in parts for x in conjuncts(trail, *part, room - 1))


def _is_flag(trail: Trail, value: Value, room: int = _DEEPEST) -> bool:
    """Says whether `value` holds only zeros and ones."""
    if value.dtype == bool or trail.constant(value) in (0, 1):
        return True
    name, operands = trail.step(value)
    operands = operands[1:] if name == "select_n" else operands
    if name == "slice":
        operands = [_sliced(trail, value)]
    keeps_flags = name in ("convert_element_type", "mul", "and", "or", "select_n", "slice")
    return keeps_flags and room > 0 and all(_is_flag(trail, x, room - 1) for x in set(operands))


def _sliced(trail: Trail, value: Value) -> Value:
    """Returns the array that `value` is a slice of."""
    return grouped(trail.producer(value).invars[0], trail.source(value).groups)


@dataclass(frozen=True, repr=False)
class _Formula(masks.Mask):
    """Keeps the elements where the last of the steps is not zero, or if negated where it is."""

    steps: Steps
    is_negated: bool

    def __repr__(self) -> str:
        return "a mask from indices"

    def should_mask(self, row: jax.Array, col: jax.Array) -> jax.Array:
        indices = dict(zip(INDICES, (row, col), strict=True))

        def compute(step: Step, value: Values[jax.Array]) -> jax.Array:
            if step.inputs:
                return xla.apply(step, *map(value, step.inputs))
            return indices[step.value] if step.op == "input" else jnp.full(row.shape, step.constant)

        return evaluator(self.steps, compute)(len(self.steps) - 1).astype(bool) == self.is_negated


def as_mask(trail: Trail, condition: Condition, sides: tuple[str, str]) -> masks.Mask | None:
    """Returns a mask object, if the condition depends only on the indices along `sides`."""
    value, is_negated = condition
    if trail.step(value)[0] == "slice" and _is_corner(**trail.producer(value).params):
        whole = conjuncts(trail, _sliced(trail, value), is_negated)
        parts: list[Any] = [as_mask(trail, x, sides) for x in whole]
        return functools.reduce(operator.and_, parts) if parts and all(parts) else None
    try:
        _record(recorder := Recorder(), trail, value, sides, _MAX_FORMULA)
    except UnsupportedError:
        return None
    steps = tuple(recorder.steps)
    return _as_window(steps, is_negated) or _Formula(steps, is_negated)


def _is_corner(start_indices: Any, strides: Any, **_: Any) -> bool:
    """Says whether a slice keeps its elements' indices, as when a long mask is cut to length."""
    return not any(start_indices) and set(strides or ()) <= {1}


def as_segments(trail: Trail, condition: Condition, sides: tuple[str, str]) -> list[Value] | None:
    """Returns the queries' segment ids and the keys', if the condition is that they are equal."""
    name, operands = trail.step(condition.value)
    if name != ("ne" if condition.is_negated else "eq") or operands[0].dtype != np.int32:
        return None
    ids = sorted(map(trail.source, operands), key=lambda x: sides[1] in x.letters)
    is_pair = all(x.letters & {*sides} == {side} for x, side in zip(ids, sides, strict=True))
    return ids if is_pair else None


def _record(rec: Recorder, trail: Trail, value: Value, sides: tuple[str, str], room: int) -> int:
    """Adds the steps that compute `value` from the two indices, up to a total of `room` steps."""
    value = trail.source(value)
    if value.dtype.name not in DTYPES or len(rec.steps) >= room:
        raise UnsupportedError
    if (number := trail.constant(value)) is not None:
        return rec.constant(number, value.dtype)
    name, operands = trail.step(value)
    if (letter := counted_along(trail, value)) in sides:
        return rec.input(INDICES[sides.index(letter)], np.int32)
    if name not in OPS or not operands:
        raise UnsupportedError
    inputs = [_record(rec, trail, x, sides, room - 1) for x in operands]
    equation = trail.producer(value)
    params = tuple(equation.params.items())
    return rec.add(Step(name, tuple(inputs), value.dtype, (), params, 0, equation.primitive))


def counted_along(trail: Trail, value: Value) -> str | None:
    """Returns the letter of the axis along which `value` counts 0, 1, 2 and so on, if any."""
    value = trail.source(value)
    if trail.step(value)[0] == "iota":
        return value.letters_of(trail.producer(value).params["dimension"])
    letter = value.axes.replace(UNIT, "")
    array = (
        trail.known(value.atom) if len(letter) == 1 == sum(n != 1 for n in value.shape) else None
    )
    return letter if array is not None and (array.ravel() == np.arange(array.size)).all() else None


def _linear(step: Step, form: Values[Any]) -> np.ndarray | None:
    """Returns a step's coefficients on the row, on the column and on 1, if it is such a sum."""
    if step.op == "input":
        return np.array([step.value == x for x in (*INDICES, None)], np.int64)
    if step.op == "constant":
        return np.array([0, 0, step.constant], np.int64)
    if step.op not in ("add", "sub") or any(form(x) is None for x in step.inputs):
        return None
    first, second = map(form, step.inputs)
    return first + second if step.op == "add" else first - second


def _as_window(steps: Steps, is_negated: bool) -> masks.Window | None:
    """Returns a window, if the steps compare `column - row` with a constant."""
    name, forms = steps[-1].op, list(map(evaluator(steps, _linear), steps[-1].inputs))
    if name not in ("lt", "le", "gt", "ge") or forms[0] is None or forms[1] is None:
        return None
    if max(abs(forms[0][2]), abs(forms[1][2])) >= MAX_WINDOW // 4:  # A side might wrap in int32.
        return None
    # The comparison becomes `on_row * row + on_column * column + slack >= 0`.
    form = (forms[0] - forms[1]) * (1 if name in ("gt", "ge") else -1)
    form -= np.array([0, 0, name in ("lt", "gt")])
    on_row, on_column, slack = map(int, -form - np.array([0, 0, 1]) if is_negated else form)
    if {on_row, on_column} != {1, -1}:
        return None
    return masks.Window(MAX_WINDOW, slack) if on_row == 1 else masks.Window(slack, MAX_WINDOW)
