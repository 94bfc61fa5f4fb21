"""Records indexing, such as `table[head, bucket]`, as one read at a flat position."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._expr.program import Step
from cubek_jax._expr.recording import RESHAPES, Recorder


class Box(NamedTuple):
    """Describes an unread slice of a table, which is an array that depends on no scalar input."""

    table: int
    start: int  # This step gives the flat position of the first element.
    strides: tuple[int, ...]
    shape: tuple[int, ...]


type Value = int | Box


class TableRecorder(Recorder):
    """Follows slices and gathers as boxes, and adds a "read" step where an element is used."""

    def trace(self, function: Callable[..., Any], *inputs: int) -> list[int]:
        """Records a function of these steps, and returns its results."""
        types = (jax.ShapeDtypeStruct(self.steps[x].shape, self.steps[x].dtype) for x in inputs)
        with jax.numpy_dtype_promotion("standard"):
            return self.record(jax.make_jaxpr(function)(*types), inputs)

    def record(self, jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        return list(map(self._read, self.inline(jaxpr, inputs)))

    def operation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        if (picked := self._indexed(equation, inputs)) is not None:
            return [picked]
        return super().operation(equation, list(map(self._read, inputs)))

    def _indexed(self, equation: Any, values: list[Value]) -> Value | None:
        """Returns the result of an equation that only picks from a table, or else None."""
        name, params = equation.primitive.name, equation.params
        if name not in ("dynamic_slice", "gather", "slice", *RESHAPES):
            return None
        source, *indices = values
        shape = equation.outvars[0].aval.shape
        if not isinstance(source, Box):
            if source in self.varying or not indices:
                return None
            whole = self.steps[source].shape
            strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
            source = Box(source, self.constant(0, np.int32), strides, whole)
        if name == "gather":
            return self._gathered(source, self._read(indices[0]), params, shape)
        if name == "dynamic_slice":
            return self._sliced(source, list(map(self._read, indices)), shape)
        if name == "slice" and not params["strides"]:
            starts = [self.constant(x, np.int32) for x in params["start_indices"]]
            return self._sliced(source, starts, shape)
        return _reshaped(source, shape) if name != "slice" and not params.get("strides") else None

    def _sliced(self, box: Box, starts: Sequence[int], shape: Sequence[int]) -> Box:
        """Slices `box`, and clamps the starts to keep the slice in bounds, as XLA does."""

        def position(first: jax.Array, *starts: jax.Array) -> jax.Array:
            for start, stride, whole, size in zip(starts, *box[2:], shape, strict=True):
                first += jnp.clip(saturated_int32(start), 0, whole - size) * stride
            return first

        (start,) = self.trace(position, box.start, *starts)
        return Box(box.table, start, box.strides, (*shape,))

    def _gathered(self, box: Box, indices: int, params: Any, shape: Any) -> Value | None:
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
        given = self._elements(indices)
        if given is None or len(given) != len(axes):
            return None
        zero, at = self.constant(0, np.int32), dict(zip(axes, given, strict=True))
        starts = [at.get(x, zero) for x in range(len(sizes))]
        picked = _reshaped(self._sliced(box, starts, sizes), shape)
        if picked is None or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return picked

        def filled(x: jax.Array, *starts: jax.Array) -> jax.Array:
            limits = (box.shape[axis] - sizes[axis] for axis in axes)
            pairs = zip(map(saturated_int32, starts), limits, strict=True)
            inside = ((i >= 0) & (i <= limit) for i, limit in pairs)
            return jnp.where(functools.reduce(jnp.logical_and, inside), x, params["fill_value"])

        return self.trace(filled, self._read(picked), *given)[0]

    def _elements(self, number: int) -> list[int] | None:
        """Returns the scalars that a vector of indices was built from, if they can be found."""
        step = self.steps[number]
        if not step.shape:
            return [number]
        if step.op in RESHAPES and math.prod(step.shape) == 1:
            return self._elements(step.inputs[0])
        if step.op == "concatenate" and len(step.shape) == 1:
            parts = list(map(self._elements, step.inputs))
            return None if None in parts else [x for each in parts for x in each or ()]
        return None

    def _read(self, value: Value) -> int:
        if not isinstance(value, Box):
            return value
        positions = value.start
        if value.shape:
            steps = np.tensordot(value.strides, np.indices(value.shape), 1)
            (positions,) = self.trace(jnp.add, positions, self.constant(steps, np.int32))
        dtype = self.steps[value.table].dtype
        return self.add(Step("read", (value.table, positions), dtype, value.shape))


def saturated_int32(x: jax.Array) -> jax.Array:
    """Casts integers to int32, and clips those that would wrap."""
    own, limits = jnp.iinfo(x.dtype), jnp.iinfo(jnp.int32)
    if own.max > limits.max:
        x = jnp.clip(x, max(own.min, limits.min), limits.max)
    return x.astype(jnp.int32)


def _reshaped(box: Box, shape: tuple[int, ...]) -> Box | None:
    """Reshapes `box`, or returns None if that does more than add or remove axes of size 1."""
    if [n for n in box.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    strides = (stride for stride, size in zip(box.strides, box.shape, strict=True) if size != 1)
    return box._replace(strides=tuple(0 if n == 1 else next(strides) for n in shape), shape=shape)
