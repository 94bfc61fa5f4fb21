"""Flattens a traced score function into steps, with its indexing as reads at flat positions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax._ops.attention.score_mod.program import Step
from cubek_jax._runtime.frontend.arguments import saturated_int32

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
_CUSTOM_CALLS = dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
_NO_ARITHMETIC = "pvary", "pcast", "reshard", "mesh_cast", "copy", "name"
_RESHAPES = "squeeze", "reshape", "broadcast_in_dim"


class Part(NamedTuple):
    """A box in an array that depends on no index, before anything has read it."""

    table: int
    start: int  # The step that gives its first flat position.
    strides: tuple[int, ...]
    shape: tuple[int, ...]


type Value = int | Part


class Recorder:
    """`opens_custom_calls` loses their rules, so it is for what is differentiated already."""

    def __init__(self, *, opens_custom_calls: bool = False) -> None:
        self.steps: list[Step] = []
        self.closed_over: dict[int, Any] = {}  # By the number of the step.
        self.varying: set[int] = set()  # The steps that depend on the score or on an index.
        self._calls = _CALLS | (_CUSTOM_CALLS if opens_custom_calls else {})

    def add(self, step: Step, *, varies: bool = False) -> int:
        self.steps.append(step)
        if varies or self.varying.intersection(step.inputs):
            self.varying.add(len(self.steps) - 1)
        return len(self.steps) - 1

    def input(self, name: str, dtype: Any, shape: tuple[int, ...] = ()) -> int:
        return self.add(Step("input", (), np.dtype(dtype), shape, name), varies=not shape)

    def constant(self, value: Any, dtype: Any) -> int:
        x = np.asarray(value, dtype)
        return self.add(Step("constant", (), x.dtype, x.shape, x.tobytes()))

    def trace(self, function: Callable[..., Any], *inputs: int) -> list[int]:
        types = (jax.ShapeDtypeStruct(self.steps[x].shape, self.steps[x].dtype) for x in inputs)
        with jax.numpy_dtype_promotion("standard"):
            return self.record(jax.make_jaxpr(function)(*types), inputs)

    def record(self, jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        return list(map(self._read, self._record(jaxpr, inputs)))

    def _record(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        values: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            aval = variable.aval
            values[variable] = number = self.add(Step("input", (), aval.dtype, aval.shape))
            self.closed_over[number] = array

        def value_of(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(value_of, equation.invars)))
            values |= dict(zip(equation.outvars, results, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _equation(self, equation: Any, values: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in self._calls:
            return self._record(params[self._calls[name]], values)
        is_scalar = not any(x.aval.shape for x in (*equation.invars, *equation.outvars))
        # Under a mesh, JAX's derivative rules sum and reshape even scalars.
        if name in _NO_ARITHMETIC or (is_scalar and name in ("reduce_sum", *_RESHAPES)):
            return values
        if (part := self._indexed(equation, values)) is not None:
            return [part]
        inputs, avals = tuple(map(self._read, values)), [x.aval for x in equation.outvars]
        if name == "convert_element_type":
            source = self.steps[inputs[0]]
            if source.dtype == avals[0].dtype:
                return [*inputs]
            if source.op == "constant":
                return [self.constant(constant_of(source).astype(avals[0].dtype), avals[0].dtype)]
        pairs = tuple(params.items())
        return [
            self.add(Step(name, inputs, x.dtype, x.shape, pairs, number, equation.primitive))
            for number, x in enumerate(avals)
        ]

    def _indexed(self, equation: Any, values: list[Value]) -> Value | None:
        """The result of an equation that only picks elements of an array, if it is one."""
        name, params = equation.primitive.name, equation.params
        if name not in ("dynamic_slice", "gather", "slice", *_RESHAPES):
            return None
        source, *indices = values
        shape = equation.outvars[0].aval.shape
        if not isinstance(source, Part):
            if source in self.varying or not indices:
                return None
            whole = self.steps[source].shape
            strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
            source = Part(source, self.constant(0, np.int32), strides, whole)
        if name == "gather":
            return self._gathered(source, self._read(indices[0]), params, shape)
        if name == "dynamic_slice":
            return self._box(source, list(map(self._read, indices)), shape)
        if name == "slice" and not params["strides"]:
            starts = [self.constant(x, np.int32) for x in params["start_indices"]]
            return self._box(source, starts, shape)
        return _reshaped(source, shape) if name != "slice" and not params.get("strides") else None

    def _box(self, part: Part, starts: Sequence[int], shape: Sequence[int]) -> Part:
        """Starts are clamped, as XLA's are."""

        def position(first: jax.Array, *starts: jax.Array) -> jax.Array:
            for start, stride, whole, size in zip(starts, *part[2:], shape, strict=True):
                first += jnp.clip(saturated_int32(start), 0, whole - size) * stride
            return first

        (start,) = self.trace(position, part.start, *starts)
        return Part(part.table, start, part.strides, (*shape,))

    def _gathered(self, part: Part, indices: int, params: Any, shape: Any) -> Value | None:
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        given = self._elements(indices)
        if given is None or len(given) != len(axes):
            return None
        zero, at = self.constant(0, np.int32), dict(zip(axes, given, strict=True))
        box = _reshaped(self._box(part, [at.get(x, zero) for x in range(len(sizes))], sizes), shape)
        if box is None or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return box

        def filled(x: jax.Array, *starts: jax.Array) -> jax.Array:
            limits = (part.shape[axis] - sizes[axis] for axis in axes)
            pairs = zip(map(saturated_int32, starts), limits, strict=True)
            inside = ((i >= 0) & (i <= limit) for i, limit in pairs)
            return jnp.where(functools.reduce(jnp.logical_and, inside), x, params["fill_value"])

        return self.trace(filled, self._read(box), *given)[0]

    def _elements(self, number: int) -> list[int] | None:
        """The scalars that a vector of indices was put together from."""
        step = self.steps[number]
        if not step.shape:
            return [number]
        if step.op in _RESHAPES and math.prod(step.shape) == 1:
            return self._elements(step.inputs[0])
        if step.op == "concatenate" and len(step.shape) == 1:
            parts = list(map(self._elements, step.inputs))
            return None if None in parts else [x for each in parts for x in each or ()]
        return None

    def _read(self, value: Value) -> int:
        if not isinstance(value, Part):
            return value
        positions = value.start
        if value.shape:
            steps = np.tensordot(value.strides, np.indices(value.shape), 1)
            (positions,) = self.trace(jnp.add, positions, self.constant(steps, np.int32))
        dtype = self.steps[value.table].dtype
        return self.add(Step("read", (value.table, positions), dtype, value.shape))


def constant_of(step: Step) -> np.ndarray:
    return np.frombuffer(step.value, step.dtype).reshape(step.shape)


def _reshaped(part: Part, shape: tuple[int, ...]) -> Part | None:
    """None unless only axes of size 1 come or go."""
    if [n for n in part.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    strides = (stride for stride, size in zip(part.strides, part.shape, strict=True) if size != 1)
    return part._replace(strides=tuple(0 if n == 1 else next(strides) for n in shape), shape=shape)
