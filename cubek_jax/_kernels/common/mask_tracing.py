"""Turns a mask object into a `MaskProgram`, and runs one, in a kernel or outside it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax._core import MaskProgram, MaskStep, View, extent
from cubek_jax._kernels.common import indexing, tile_ops
from cubek_jax.masks import Mask

_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")
_ARITHMETIC = ("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# What Mosaic can compile, by the name of the primitive.
_OPS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in (*_ARITHMETIC, *_COMPARISONS, *_SHIFTS)},
    "select_n": lambda condition, if_false, if_true: tile_ops.select(condition, if_true, if_false),
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
}


class _NotElementwiseError(Exception):
    """The mask does something that a kernel cannot do to a tile of indices."""


def resolve(
    mask: Mask, rows: int, columns: int, *, row_offset: jax.Array | None = None
) -> MaskProgram | jax.Array:
    """The mask as a program, or else as an array that keeps where True.

    The array is `[*row_offset.shape, rows, columns]`, and its rows count from `row_offset`.
    """
    try:
        hash(mask)
    except TypeError:
        raise TypeError(
            f"mask={mask!r} is not hashable; declare its class as a frozen dataclass"
        ) from None
    shape = rows, columns
    hidden = functools.partial(_hidden, mask)
    if all(isinstance(size, int) for size in shape):
        index = jax.ShapeDtypeStruct(shape, jnp.int32)
        recorder = _Recorder()
        try:
            (result,) = recorder.record(jax.make_jaxpr(hidden)(index, index), [0, 1])
            return MaskProgram(tuple(recorder.steps), result, repr(mask))
        except _NotElementwiseError:
            pass
    row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    if row_offset is None:
        return ~hidden(row, column)
    return jnp.vectorize(lambda at: ~hidden(row + at, column), signature="()->(r,c)")(row_offset)


def evaluate(
    program: MaskProgram, row: jax.Array, column: jax.Array, *, hides_divisors: bool = False
) -> jax.Array:
    """True where `program` hides. The indices have one shape, and so has the result."""
    values = [row, column]
    for step in program.steps:
        inputs = [values[number] for number in step.inputs]
        if step.op == "constant":
            values.append(lax.full(row.shape, step.constant, step.dtype))
        elif step.op == "convert_element_type":
            values.append(inputs[0] != 0 if step.dtype == "bool" else inputs[0].astype(step.dtype))
        elif hides_divisors and step.op in ("div", "rem"):
            values.append(_OPS[step.op](inputs[0], lax.optimization_barrier(inputs[1])))
        else:
            values.append(_OPS[step.op](*inputs))
    return values[program.hidden]


def evaluate_outside(program: MaskProgram, row: jax.Array, column: jax.Array) -> jax.Array:
    """For XLA, whose compiler would check each element of a constant divisor, for minutes.

    The indices need only broadcast.
    """
    return jnp.vectorize(lambda *at: evaluate(program, *at, hides_divisors=True))(row, column)


def visible(program: MaskProgram, shape: Sequence[int], axes: Iterable[int]) -> jax.Array:
    """Outside a kernel: True where `program` keeps, with its row and column along `axes`."""
    return ~evaluate_outside(
        program, *(lax.broadcasted_iota(jnp.int32, shape, axis) for axis in axes)
    )


def evaluate_on_tile(
    program: MaskProgram,
    letters: str,
    view: View,
    sizes: Mapping[str, int],
    indices: Callable[[int], jax.Array],
) -> jax.Array:
    """`letters` name the row and the column, and `indices(axis)` counts along an axis of `view`."""

    def along(letter: str) -> jax.Array:
        for axis, folded in enumerate(view):
            if letter in folded:
                outer, inner = folded.split(letter)
                index, _ = indexing.divide(indices(axis), extent(inner, sizes))
                return indexing.divide(index, sizes[letter])[1] if outer else index
        return indices(0) * 0  # The axis has size 1.

    return evaluate(program, *map(along, letters))


def _hidden(mask: Mask, row: jax.Array, column: jax.Array) -> jax.Array:
    hidden = jnp.asarray(mask.should_mask(row, column))
    if hidden.dtype != jnp.bool_:
        raise TypeError(f"should_mask of {mask!r} must return booleans, got {hidden.dtype}")
    return jnp.broadcast_to(hidden, row.shape)


class _Recorder:
    """Flattens a jaxpr into steps. A value is named by its number in the program."""

    def __init__(self) -> None:
        self.steps: list[MaskStep] = []

    def record(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        numbers = dict(zip(jaxpr.invars, arguments, strict=True))
        numbers |= dict(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom.val) if isinstance(atom, core.Literal) else numbers[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            numbers |= dict(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[int]) -> list[int]:
        name = equation.primitive.name
        if name == "jit":
            return self.record(equation.params["jaxpr"], inputs)
        if len(equation.outvars) != 1:
            raise _NotElementwiseError
        source, dtype = [v.aval for v in equation.invars], equation.outvars[0].aval.dtype.name
        if dtype == "int64" and equation.outvars[0].aval.weak_type and not any(source[0].shape):
            dtype = "int32"  # A Python int, with x64 on.
        if dtype not in ("int32", "bool"):
            raise _NotElementwiseError
        return [self._operation(name, inputs, source, dtype, equation.params)]

    def _operation(
        self, name: str, inputs: list[int], source: list[Any], dtype: str, params: dict[str, Any]
    ) -> int:
        if name == "broadcast_in_dim" and source[0].size == 1:
            return inputs[0]
        if name == "convert_element_type":
            same = (source[0].dtype == jnp.bool_) == (dtype == "bool")
            return inputs[0] if same else self._add(name, inputs, dtype)
        if name == "not":  # Mosaic cannot compile it for booleans.
            ones = self._constant(True if dtype == "bool" else -1)
            return self._add("xor", [inputs[0], ones], dtype)
        if name == "square" or (name == "integer_pow" and params["y"] == 2):
            return self._add("mul", inputs * 2, dtype)
        # Past 31 places XLA and the GPU disagree, so only a known amount is safe.
        if name in _SHIFTS and self._value_of(inputs[1]) not in range(32):
            raise _NotElementwiseError
        if name not in _OPS or (name == "select_n" and source[0].dtype != jnp.bool_):
            raise _NotElementwiseError
        return self._add(name, inputs, dtype)

    def _constant(self, value: Any) -> int:
        if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
            raise _NotElementwiseError
        scalar = np.asarray(value).item()
        if not isinstance(scalar, int) or not -(2**31) <= scalar < 2**31:
            raise _NotElementwiseError
        return self._add("constant", [], "bool" if isinstance(scalar, bool) else "int32", scalar)

    def _value_of(self, number: int) -> Any:
        return self.steps[number - 2].constant if number >= 2 else None

    def _add(self, op: str, inputs: Sequence[int], dtype: str, constant: Any = None) -> int:
        self.steps.append(MaskStep(op, tuple(inputs), dtype, constant))
        return len(self.steps) + 1
