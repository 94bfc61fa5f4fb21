"""Defines the epilogues that `ck.linear` and the fusion of neighbours put into a matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from cubek_jax._expr import activations, operations
from cubek_jax._expr.program import Program, Step, Values, evaluator
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._runtime.rounding import as_float16, rounded

CAST = "convert_element_type"
WITH_A_SIGMOID = "gelu", "silu", "logistic", "tanh"  # Kernels compute each of these from one.
ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class BiasActivation(Epilogue):
    """Computes `activation(A @ B + bias)`. Its one operand, if it has any, is the bias."""

    fuses_rows = False  # Otherwise a forced or tuned blueprint for such a call might not fit.

    activation: str | None = None

    @property
    def name(self) -> str:
        return self.activation or ""

    @property
    def sigmoids(self) -> int:
        return int(self.activation in WITH_A_SIGMOID)

    def addend(self, *operands: jax.Array) -> jax.Array | None:
        return operands[0] if operands else None

    def apply(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return activations.activate(total, self.activation)

    def plain(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](total)


@dataclass(frozen=True)
class Elementwise(Epilogue):
    """Runs a program in f32. Its input 0 is the matmul's sum, and 1 onwards are the operands.

    A cast in the program rounds a value, which then stays in f32.
    """

    program: Program

    @classmethod
    def binary(cls, op: str) -> Self:
        """Returns the epilogue that computes `op(A @ B, operand)`."""
        dtype = np.dtype(np.float32)
        inputs = (Step("input", (), dtype, value=number) for number in (0, 1))
        return cls(Program((*inputs, Step(op, (0, 1), dtype)), (2,)))

    @property
    def name(self) -> str:
        names = (x.dtype.name if x.op == CAST else x.op for x in self.program.steps if x.inputs)
        return " ".join(names) or "cast"

    @property
    def only_adds(self) -> bool:
        return all(x.op in ("input", "add") for x in self.program.steps)

    @property
    def sigmoids(self) -> int:
        return sum(x.op in WITH_A_SIGMOID for x in self.program.steps)

    def apply(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        steps, inputs = self.program.steps, (total, *operands).__getitem__
        # An epilogue compares nothing, so its sigmoid need not be exactly a half at zero.
        value = operations.evaluator(steps, inputs, np.float32, logistic=activations.sigmoid)
        return self.program.run(value)

    def plain(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        def compute(step: Step, value: Values[Any]) -> Any:
            if not step.inputs:
                return (total, *operands)[step.value] if step.op == "input" else step.constant
            first, *others = map(value, step.inputs)
            if step.op == CAST:  # XLA would drop a cast there and back.
                return as_float16(first) if step.dtype == np.float16 else rounded(first, step.dtype)
            return (ACTIVATIONS.get(step.op) or getattr(lax, step.op))(first, *others)

        return self.program.run(evaluator(self.program.steps, compute))
