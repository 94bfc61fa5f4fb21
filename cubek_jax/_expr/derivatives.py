"""Differentiates a program with JAX, and records the derivatives as more steps."""

from collections.abc import Sequence
from typing import Any

import jax

from cubek_jax._expr import xla
from cubek_jax._expr.program import Program, Steps
from cubek_jax._expr.tables import TableRecorder


def with_derivatives(steps: Steps, wrt: Sequence[str]) -> Program:
    """Returns a program of the last step's value, and then its derivative by each named input.

    Custom derivative rules are obeyed, and the result has no calls left in it.
    """
    inputs = [x for x in steps if x.op == "input"]

    def last(moved: dict[str, jax.Array], given: dict[str, jax.Array]) -> jax.Array:
        return xla.evaluator(steps, given | moved, 0)(len(steps) - 1)

    def function(*arrays: jax.Array) -> Any:
        given = dict(zip((x.value for x in inputs), arrays, strict=True))
        if not wrt:
            return last({}, given)
        value, slopes = jax.value_and_grad(last)({x: given[x] for x in wrt}, given)
        return value, *(slopes[x] for x in wrt)

    recorder = TableRecorder(opens_custom_calls=True)
    results = recorder.trace(function, *(recorder.input(x.value, x.dtype, x.shape) for x in inputs))
    return Program(tuple(recorder.steps), tuple(results))
