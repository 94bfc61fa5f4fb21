"""This module describes a call of `gated_linear`, or of its gate's derivatives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cubek_jax._core import ArrayType, DifferentiableProblem, Problem, Signature
from cubek_jax._ops.matmul.problem import MatmulProblem


@dataclass(frozen=True, kw_only=True)
class GatedProblem(Problem):
    """The operands are x and the two weights. The two products may follow the result."""

    precision: Any
    activation: str | None

    def __str__(self) -> str:
        saves = ", saving both products" * bool(self.signature.further_outputs)
        return f"{super().__str__()} ({self.matmul.signature}, {self.activation}{saves})"

    @property
    def variant(self) -> str:
        return f"{self.matmul.variant} {self.activation}"

    @cached_property
    def matmul(self) -> MatmulProblem:
        """This describes either product, once both weights are broadcast to the same axes."""
        (x, gate, up), signature = self.signature.inputs, self.signature
        weight = "".join(c for c in up if c not in gate) + gate
        return MatmulProblem(
            operands=(
                self.operands[0],
                ArrayType(self.shape_of(weight), self.operands[1].dtype),
            ),
            signature=Signature((x, weight), signature.output, signature.further_outputs),
            out_dtype=self.out_dtype,
            precision=self.precision,
        )

    def why_no_kernel(self) -> str | None:
        return super().why_no_kernel() or self.matmul.why_no_kernel()


@dataclass(frozen=True, kw_only=True)
class GateProblem(DifferentiableProblem):
    """This describes a derivative of `activation(gate) * up`, which is elementwise."""

    activation: str | None
