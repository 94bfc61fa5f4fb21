"""Follows a jaxpr's arrays back through views, with a letter for each axis."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax._core import FLOATS
from cubek_jax._rewrite.graph import VIEWS, Atom, Equation, Graph, has_fixed_shape, is_variable
from cubek_jax._rewrite.views import UNIT, Strided

CAST = "convert_element_type"
# Derivatives are still to be taken, so `stop_gradient` counts as work. Shardings are ignored.
_VIEWS = VIEWS - {CAST, "slice", "split", "stop_gradient"}
_VIEWS |= {"sharding_constraint", "pvary", "reshard"}
_FOLDED: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"neg": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "log": np.log},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "not": lambda x: x == 0,
    "select_n": lambda which, *cases: cases[int(np.clip(which, 0, len(cases) - 1))],
    **dict.fromkeys([CAST, "stop_gradient"], np.asarray),
}
_UNNAMED = "?"
_WHOLE = 2**31  # An integer under this size is folded, since a float then holds it exactly.


type Group = tuple[tuple[str, int], ...]  # It lists the letters and sizes that one axis merges.


class Value(NamedTuple):
    """A value is `atom` reshaped to `shape`, with a letter for each axis, or `UNIT` for size 1.

    That reshape only splits axes, such as heads that are elsewhere key heads and their groups.
    """

    atom: Atom
    axes: str = ""
    shape: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return hash((id(self.atom), self.axes))  # A literal has no hash.

    @property
    def letters(self) -> set[str]:
        return set(self.axes) - {UNIT}

    @property
    def dtype(self) -> np.dtype:
        return self.atom.aval.dtype

    @property
    def groups(self) -> list[Group]:
        """Lists what each of `atom`'s own axes is split into."""
        groups = _regrouped(zip(self.axes, self.shape, strict=True), self.atom.aval.shape)
        assert groups is not None
        return groups

    def letters_of(self, axis: int) -> str:
        return "".join(c for c, _ in self.groups[axis])


def grouped(atom: Atom, groups: Iterable[Group]) -> Value:
    """Names `atom`'s axes from the groups of a result that it broadcasts to."""
    pairs = zip(groups, atom.aval.shape, strict=False)
    parts = [x for group, size in pairs for x in _resized(group, size)]
    return Value(atom, "".join(c for c, _ in parts), tuple(n for _, n in parts))


def labelled(atom: Atom, axes: Iterable[str]) -> Value:
    """Names `atom`'s axes from those of a result that it broadcasts to, with a letter each."""
    return grouped(atom, (((c, 0),) for c in axes))


def _resized(group: Group, size: int) -> Group:
    """Fits a group to an axis. An axis of merged letters whose size differs is named by none."""
    if size == 1:
        return ((UNIT, 1),)
    if math.prod(n for _, n in group) == size:
        return group
    return ((group[0][0] if len(group) == 1 else _UNNAMED, size),)


def _regrouped(parts: Iterable[tuple[str, int]], shape: Iterable[int]) -> list[Group] | None:
    """Shares letters out among the axes of `shape`, in order, if none has to be split for that."""
    left, groups = [x for x in parts if x[1] != 1], []
    for size in shape:
        group: Group = ((UNIT, 1),) if size == 1 else ()
        while math.prod(n for _, n in group) != size:
            if not left:
                return None
            group += (left.pop(0),)
        groups.append(group)
    return groups


def _before(view: Equation, value: Value) -> Value | None:
    """Returns the operand of the view that made `value`, unless it splits one of the letters."""
    operand = view.invars[0]
    if not (has_fixed_shape(operand) and has_fixed_shape(value.atom) and operand.aval.size):
        return None
    strided = Strided.whole(operand.aval.shape).after(view, value.atom)
    if not (strided := strided and strided.reshaped(value.shape)):
        return None
    parts = sorted(zip(strided.strides, value.axes, value.shape, strict=True), reverse=True)
    groups = _regrouped(((c, n) for stride, c, n in parts if stride), operand.aval.shape)
    return None if groups is None else grouped(operand, groups)


class Trail:
    """Answers questions about where a graph's values come from."""

    def __init__(self, graph: Graph, constants: Mapping[Any, Any]) -> None:
        self.graph, self._constants = graph, constants
        self._numbers: dict[Atom, float] = {}  # Folding in order avoids a deep recursion.
        for equation in graph.equations:
            if (number := self._folded(equation)) is not None:
                self._numbers[equation.outvars[0]] = number

    def source(self, value: Value, *, casts: bool = False) -> Value:
        """Returns what `value` is a view of. With `casts`, that may have another float dtype."""
        while (equation := self.graph.producer(value.atom)) and _is_view(equation, casts):
            if not (before := _before(equation, value)):
                break
            value = before
        return value

    def step(self, value: Value, *, casts: bool = False) -> tuple[str, list[Value]]:
        """Returns the primitive that made `value`, and its operands if they all broadcast to it."""
        value = self.source(value, casts=casts)
        if not (equation := self.graph.producer(value.atom)):
            return "", []
        fits = all(_broadcasts(x.aval.shape, value.atom.aval.shape) for x in equation.invars)
        operands = [grouped(x, value.groups) for x in equation.invars] if fits else []
        return equation.primitive.name, operands

    def producer(self, value: Value) -> Equation:
        return self.graph.producer(self.source(value).atom)

    def constant(self, value: Value) -> float | None:
        """Returns the one number that fills `value`, if that is known."""
        atom = value.atom
        if is_variable(atom) and atom in self._numbers:
            return self._numbers[atom]
        array = self.known(atom) if all(n == 1 for n in atom.aval.shape) else None
        return None if array is None else _as_number(array.item(), atom.aval.dtype)

    def _folded(self, equation: Equation) -> float | None:
        numbers = (self.constant(Value(x)) for x in equation.invars)
        return next(numbers) if equation.primitive.name in _VIEWS else fold(equation, numbers)

    def known(self, atom: Atom) -> np.ndarray | None:
        """Returns the array itself, if the function closed over it and it is not traced."""
        array = self._constants.get(atom) if is_variable(atom) else atom.val
        if array is None or isinstance(array, jax.core.Tracer):
            return None
        is_plain = jnp.issubdtype(atom.aval.dtype, np.number) or atom.aval.dtype == bool
        is_here = getattr(array, "is_fully_addressable", True)
        return np.asarray(jax.device_get(array)) if is_plain and is_here else None


def fold(equation: Equation, operands: Iterable[float | None]) -> float | None:
    """Computes an elementwise equation on these numbers, if XLA is sure to get the same."""
    if (name := equation.primitive.name) not in _FOLDED or None in (numbers := list(operands)):
        return None
    dtype = equation.outvars[0].aval.dtype
    if name in ("div", "pow") and not jnp.issubdtype(dtype, jnp.floating):
        return None
    if name == "not" and dtype != np.bool_:
        return None
    with np.errstate(all="ignore"):
        return _as_number(_FOLDED[name](*np.array(numbers)), dtype)


def _as_number(x: Any, dtype: Any) -> float | None:
    """Rounds `x` to `dtype`. It gives None for a complex number, or an integer that may wrap."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        if not max(limits.min, -_WHOLE) <= x <= min(limits.max, _WHOLE):
            return None
    elif not (jnp.issubdtype(dtype, jnp.floating) or dtype == np.bool_):
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(x).astype(dtype))


def _broadcasts(shape: tuple[Any, ...], to: tuple[Any, ...]) -> bool:
    return len(shape) in (0, len(to)) and all(n in (1, m) for n, m in zip(shape, to, strict=False))


def _is_view(equation: Equation, casts: bool) -> bool:
    if equation.primitive.name == "reduce_precision":  # To an array's own format, it does nothing.
        own, bits = jnp.finfo(equation.invars[0].aval.dtype), equation.params
        return bits["exponent_bits"] >= own.nexp and bits["mantissa_bits"] >= own.nmant
    if equation.primitive.name != CAST:
        return equation.primitive.name in _VIEWS
    dtypes = {x.aval.dtype.name for x in (*equation.invars, *equation.outvars)}
    return len(dtypes) == 1 or (casts and dtypes <= set(FLOATS))
