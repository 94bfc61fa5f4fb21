"""The problems of a matmul, and of a matmul with a bias and an activation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cubek_jax._core.problem import Problem
from cubek_jax._core.signature import Signature, extent
from cubek_jax._kernels.gemm import layout
from cubek_jax._kernels.gemm.layout import MatmulLayout
from cubek_jax._ops.matmul import numerics
from cubek_jax._ops.matmul.numerics import Numerics


@dataclass(frozen=True, kw_only=True)
class MatmulProblem(Problem):
    """Two factors, perhaps a bias, and a result.

    Each letter of a factor is in the other factor or the result, and stays so under vmap and grad.
    """

    precision: Any  # A pair of `lax.Precision`s, or a dot algorithm.
    activation: str | None = None

    def __str__(self) -> str:
        then = f", {self.activation}" if self.activation else ""
        return f"{super().__str__()} ({self.signature}{then})"

    @property
    def bias_axes(self) -> str | None:
        return self.signature.inputs[2] if len(self.operands) > 2 else None

    @cached_property
    def product(self) -> Signature:
        return product_signature(self.signature)

    @cached_property
    def layout(self) -> MatmulLayout:
        return layout.choose(self.product, self.sizes, self.bias_axes or "")

    @cached_property
    def numerics(self) -> Numerics:
        contracted = "".join(c for c in self.product.inputs[0] if c not in self.product.output)
        return numerics.choose(*self._dtypes, self.precision, extent(contracted, self.sizes))

    @property
    def variant(self) -> str:
        units = "tensor" if self.numerics.allows_tensor_cores else "exact"
        return f"{self.numerics.operands[0]} {units} {self.activation or 'linear'}"

    def why_no_kernel(self) -> str | None:
        return numerics.why_unserved(*self._dtypes, self.precision) or super().why_no_kernel()

    @property
    def _dtypes(self) -> tuple[str, str, str]:
        return self.operands[0].dtype, self.operands[1].dtype, self.out_dtype


@dataclass(frozen=True, kw_only=True)
class LinearProblem(MatmulProblem):
    """A bias may widen the result. The gradients of the factors are not widened with it."""

    product_dtype: str


def product_signature(signature: Signature) -> Signature:
    """Without the bias, and without the axes that only the bias has."""
    a, b = signature.inputs[:2]
    return Signature((a, b), "".join(c for c in signature.output if c in a + b))
