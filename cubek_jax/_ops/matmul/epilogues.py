"""The epilogues that our operations fuse into a matmul."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from cubek_jax._kernels.common import activations
from cubek_jax._kernels.gemm.epilogue import Epilogue

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class BiasActivation(Epilogue):
    """`activation(A @ B + bias)`. Its one operand, if it has any, is the bias."""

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
