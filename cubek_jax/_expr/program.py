"""A program is straight-line elementwise arithmetic. It hashes and compares by what it computes.

Programs are parameters of primitives and fields of problems, so this module imports no JAX.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Step:
    """A step is one value of a program. `op` names a JAX primitive, or one of these three:

    "input": an argument, whose name is `value`.
    "constant": a number or an array, whose bytes are `value`.
    "read": the element of the first input, flattened, at the position that the second gives.
    """

    op: str
    inputs: tuple[int, ...]  # These are the positions of earlier steps.
    dtype: Any
    shape: tuple[int, ...] = ()
    value: Any = ()  # For a primitive, this holds its parameters as (name, value) pairs.
    result: int = 0  # A primitive with several results has a step for each.
    primitive: Any = None  # XLA needs it to run an operation that kernels do not have.

    @property
    def constant(self) -> np.ndarray:
        return np.frombuffer(self.value, self.dtype).reshape(self.shape)


type Steps = tuple[Step, ...]
type Values[T] = Callable[[int], T]  # It gives the value of the step at a position.


def evaluator[T](steps: Sequence[Step], compute: Callable[[Step, Values[T]], T]) -> Values[T]:
    """Returns a function that computes a step when it is first asked for, and never again."""

    @functools.cache
    def value(number: int) -> T:
        return compute(steps[number], value)

    return value


@dataclass(frozen=True)
class Program:
    """A program is a sequence of steps. Some are results, each with its own shape and dtype.

    The label is not compared. So a compiled kernel is reused exactly when the arithmetic is the
    same, even if the user's function or mask object is mutable or defines equality loosely.
    """

    steps: Steps
    results: tuple[int, ...]
    label: str = field(default="a program", compare=False)

    def __repr__(self) -> str:
        return self.label

    def run[T](self, value: Values[T]) -> T:
        """Returns the first result. Steps run in order, so that a long program does not recurse."""
        for number, step in enumerate(self.steps):
            if step.inputs:
                value(number)
        return value(self.results[0])
