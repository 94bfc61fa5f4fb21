"""Flattens a jaxpr into the steps of a program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from cubek_jax._expr.program import Step

# Each kind of call keeps its body in the parameter that is named here.
CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
CUSTOM_CALLS = dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
RESHAPES = "squeeze", "reshape", "broadcast_in_dim"
_NO_ARITHMETIC = "pvary", "pcast", "reshard", "mesh_cast", "copy", "name"


class UnsupportedError(Exception):
    """Signals that a traced function uses something that this kind of program does not allow."""


class Recorder:
    """Collects steps, and names each by its position.

    A subclass decides what may be recorded by overriding `equation`, `literal` and `captured`.
    These may also return objects of its own, for values that need no step yet.
    """

    def __init__(self, *, opens_custom_calls: bool = False) -> None:
        """`opens_custom_calls` inlines `custom_jvp` and `custom_vjp`, which loses their rules."""
        self.steps: list[Step] = []
        self.closed_over: dict[int, Any] = {}  # These arrays are inputs, named by their positions.
        self.varying: set[int] = set()  # These steps depend on a scalar input.
        self.calls = CALLS | (CUSTOM_CALLS if opens_custom_calls else {})

    def add(self, step: Step, *, varies: bool = False) -> int:
        self.steps.append(step)
        if varies or self.varying.intersection(step.inputs):
            self.varying.add(len(self.steps) - 1)
        return len(self.steps) - 1

    def input(self, name: str | int, dtype: Any, shape: tuple[int, ...] = ()) -> int:
        return self.add(Step("input", (), np.dtype(dtype), shape, name), varies=not shape)

    def constant(self, value: Any, dtype: Any) -> int:
        x = np.asarray(value, dtype)
        return self.add(Step("constant", (), x.dtype, x.shape, x.tobytes()))

    def inline(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """Records a jaxpr of these values, and returns its results."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[variable] = self.captured(array, variable.aval)

        def value_of(atom: Any) -> Any:
            return self.literal(atom) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.equation(equation, list(map(value_of, equation.invars)))
            values |= dict(zip(equation.outvars, results, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def literal(self, atom: Any) -> Any:
        return self.constant(atom.val, atom.aval.dtype)

    def captured(self, array: Any, aval: Any) -> Any:
        """Records an array that the function closes over."""
        number = self.add(Step("input", (), aval.dtype, aval.shape, len(self.steps)))
        self.closed_over[number] = array
        return number

    def equation(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in self.calls:
            return self.inline(equation.params[self.calls[name]], inputs)
        is_scalar = not any(x.aval.shape for x in (*equation.invars, *equation.outvars))
        # Under a mesh, JAX's derivative rules sum and reshape even scalars.
        if name in _NO_ARITHMETIC or (is_scalar and name in ("reduce_sum", *RESHAPES)):
            return inputs
        return self.operation(equation, inputs)

    def operation(self, equation: Any, inputs: list[Any]) -> list[Any]:
        """Records an equation that computes something. A cast of a constant is folded."""
        name, avals = equation.primitive.name, [x.aval for x in equation.outvars]
        if name == "convert_element_type":
            source, dtype = self.steps[inputs[0]], avals[0].dtype
            if source.dtype == dtype:
                return inputs
            if source.op == "constant":
                return [self.constant(source.constant.astype(dtype), dtype)]
        pairs = tuple(equation.params.items())
        return [
            self.add(Step(name, tuple(inputs), x.dtype, x.shape, pairs, at, equation.primitive))
            for at, x in enumerate(avals)
        ]
