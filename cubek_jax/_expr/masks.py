"""Records a mask object as a program of a row and a column index, and runs such programs."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._expr import operations
from cubek_jax._expr.program import Program, Step
from cubek_jax._expr.recording import Recorder, UnsupportedError
from cubek_jax.masks import Mask

INDICES = "row", "column"
# Floats are left to XLA, since a kernel that rounded one differently would hide other elements.
DTYPES = "int32", "bool"
# A tuning key says whether a mask is computed or read from an array. So stored keys would stop
# matching their calls if a mask could use more operations than these.
_ARITHMETIC = "add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "select_n"
_LOGIC = "convert_element_type", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "gt", "ge"
OPS = *_ARITHMETIC, *_LOGIC
_SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"
_IN_OBJECTS = *OPS, *_SHIFTS, "square", "integer_pow", "jit"


def resolve(
    mask: Mask, rows: int, columns: int, *, row_offset: jax.Array | None = None
) -> Program | jax.Array:
    """Returns a program that is True where the mask hides, if a kernel can compute the mask.

    Otherwise it returns an array that is True where the mask keeps. The array's shape is
    `[*row_offset.shape, rows, columns]`, and its rows count from `row_offset`.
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
        if program := _recorded(jax.make_jaxpr(hidden)(index, index), repr(mask)):
            return program
    row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    if row_offset is None:
        return ~hidden(row, column)
    return jnp.vectorize(lambda at: ~hidden(row + at, column), signature="()->(r,c)")(row_offset)


def evaluate(program: Program, row: jax.Array, column: jax.Array, **rules: Any) -> jax.Array:
    """Returns True where `program` hides. The indices and the result all have one shape."""
    indices = dict(zip(INDICES, (row, column), strict=True))

    def fill(x: np.ndarray) -> jax.Array:
        return lax.full(row.shape, x.item(), x.dtype)

    return program.run(operations.evaluator(program.steps, indices.get, fill, **rules))


def evaluate_outside(program: Program, row: jax.Array, column: jax.Array) -> jax.Array:
    """Runs `evaluate` in XLA, on indices that need only broadcast against each other."""

    # XLA's compiler would spend minutes checking each element of a constant divisor.
    def hiding_divisor(name: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return operations.RULES[name](x, lax.optimization_barrier(y))

    rules = {x: functools.partial(hiding_divisor, x) for x in ("div", "rem")}
    return jnp.vectorize(lambda i, j: evaluate(program, i, j, **rules))(row, column)


def visible(program: Program, shape: Sequence[int], axes: Iterable[int]) -> jax.Array:
    """Returns, in XLA, True where `program` keeps. Its rows and columns lie along `axes`."""
    row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in axes)
    return ~evaluate_outside(program, row, column)


def _hidden(mask: Mask, row: jax.Array, column: jax.Array) -> jax.Array:
    hidden = jnp.asarray(mask.should_mask(row, column))
    if hidden.dtype != jnp.bool_:
        raise TypeError(f"should_mask of {mask!r} must return booleans, got {hidden.dtype}")
    return jnp.broadcast_to(hidden, row.shape)


def _recorded(jaxpr: Any, label: str) -> Program | None:
    recorder = _MaskRecorder()
    try:
        results = recorder.inline(jaxpr, [recorder.input(x, np.int32) for x in INDICES])
    except UnsupportedError:
        return None
    steps = tuple(recorder.steps)
    return None if operations.obstacle(steps, DTYPES) else Program(steps, tuple(results), label)


class _MaskRecorder(Recorder):
    """Records work on whole arrays of indices as work on one pair of them."""

    def add(self, step: Step, *, varies: bool = False) -> int:
        if step.primitive:  # Other parameters, such as a sharding, describe the whole array.
            step = replace(step, shape=(), value=tuple(x for x in step.value if x[0] == "y"))
        return super().add(step, varies=varies)

    def literal(self, atom: Any) -> int:
        return self.captured(atom.val, atom.aval)

    def captured(self, array: Any, aval: Any) -> int:
        is_number = aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer)
        if isinstance(array, jax.core.Tracer) or aval.size != 1 or not is_number:
            raise UnsupportedError
        return self.constant(np.asarray(array).item(), aval.dtype)

    def equation(self, equation: Any, inputs: list[Any]) -> list[Any]:
        if equation.primitive.name == "broadcast_in_dim" and equation.invars[0].aval.size == 1:
            return inputs
        if equation.primitive.name not in _IN_OBJECTS or equation.params.get("y", 2) != 2:
            raise UnsupportedError
        return super().equation(equation, inputs)
