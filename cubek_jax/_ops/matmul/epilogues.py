"""The epilogues that our operations fuse into a matmul."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from cubek_jax._core import HALVES
from cubek_jax._kernels.common import activations
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._runtime.rounding import as_float16, rounded

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class BiasActivation(Epilogue):
    """`activation(A @ B + bias)`. Its one operand, if it has any, is the bias."""

    fuses_rows = False  # Or a blueprint that was forced or tuned for such a call might not fit.

    activation: str | None = None

    @property
    def name(self) -> str:
        return self.activation or ""

    def addend(self, *operands: jax.Array) -> jax.Array | None:
        return operands[0] if operands else None

    def apply(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return activations.activate(total, self.activation)

    def plain(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](total)


class Step(NamedTuple):
    """An argument is `SUM`, `operand(n)`, an earlier `step(n)` or a float in hex."""

    op: str  # A key of `_IN_KERNELS`.
    arguments: tuple[str, ...]


SUM = "sum"


def operand(number: int) -> str:
    return f"operand {number}"


def step(number: int) -> str:
    return f"step {number}"


_PLAIN: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "neg", "max", "min")},
    **{name: getattr(lax, name) for name in ("tanh", "logistic")},
    **{name: function for name, function in ACTIVATIONS.items() if name},
    "bfloat16": functools.partial(rounded, dtype="bfloat16"),
    "float16": as_float16,
}
_IN_KERNELS = _PLAIN | {
    "tanh": activations.tanh,
    "logistic": activations.sigmoid,
    **{name: functools.partial(activations.activate, name=name) for name in ACTIVATIONS if name},
    **{dtype: lambda x, dtype=dtype: x.astype(dtype).astype(x.dtype) for dtype in HALVES},
}


@dataclass(frozen=True)
class Elementwise(Epilogue):
    """Work that was found after a matmul, in f32. A step that is named for a dtype rounds to it."""

    steps: tuple[Step, ...]

    @property
    def name(self) -> str:
        return " ".join(each.op for each in self.steps) or "cast"

    def apply(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return self._evaluate(_IN_KERNELS, total, operands)

    def plain(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        return self._evaluate(_PLAIN, total, operands)

    def _evaluate(
        self, ops: Mapping[str, Any], total: jax.Array, operands: Sequence[jax.Array]
    ) -> jax.Array:
        values = {SUM: total} | {operand(number): x for number, x in enumerate(operands)}
        for number, (op, arguments) in enumerate(self.steps):
            given = (values[x] if x in values else np.float32(float.fromhex(x)) for x in arguments)
            values[step(number)] = total = ops[op](*given)
        return total
