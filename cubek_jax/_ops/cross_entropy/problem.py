"""The problem of a cross-entropy, and of its derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cubek_jax._core import ArrayType, DifferentiableProblem, Signature
from cubek_jax._ops.matmul.problem import MatmulProblem

FEATURES, VOCABULARY = "d", "v"
CHUNK = 4096  # The logits of a token that are in memory at once, where any are.


@dataclass(frozen=True, kw_only=True)
class CrossEntropyProblem(DifferentiableProblem):
    """From x, the weight and the labels, to each token's logsumexp and its label's logit.

    That logit is 0 for a label out of range. A derivative has the logsumexp as a fourth operand.
    """

    precision: Any
    soft_cap: float | None

    def __str__(self) -> str:
        cap = f", cap {self.soft_cap}" if self.soft_cap else ""
        x, weight, *_ = self.signature.inputs
        return f"{self.operands[0]}, {self.operands[1]} ({x},{weight}{cap})"

    @property
    def typical_scales(self) -> dict[int, float]:
        """Under a unit weight, a gradient's exponentials would overflow."""
        return {1: self.sizes[FEATURES] ** -0.5}

    @property
    def whole(self) -> str:
        return FEATURES

    @property
    def variant(self) -> str:
        return self.logits(CHUNK).variant + " cap" * bool(self.soft_cap) + f" {self.wrt}"

    @property
    def typical_values(self) -> dict[int, Any]:
        return {2: 0}

    @cached_property
    def tokens(self) -> str:
        """Their letters, with any that `vmap` added."""
        every = self.signature.inputs[-1] if self.is_gradient else self.signature.output
        return "".join(c for c in self.sizes if c not in every + FEATURES + VOCABULARY) + every

    @property
    def dtype(self) -> str:
        return self.operands[0].dtype

    def matmul(
        self, columns: int, inputs: Sequence[tuple[str, str]], output: tuple[str, str]
    ) -> MatmulProblem:
        """One on so many `columns` of the vocabulary. Each array is its axes and its dtype."""
        sizes = self.sizes | {VOCABULARY: columns}
        return MatmulProblem(
            operands=tuple(ArrayType(tuple(map(sizes.__getitem__, x)), y) for x, y in inputs),
            signature=Signature(tuple(axes for axes, _ in inputs), output[0]),
            out_dtype=output[1],
            precision=self.precision,
        )

    def logits(
        self,
        columns: int,
        *others: str,
        dtype: str | None = None,
        numbers: tuple[int, int] = (0, 1),
    ) -> MatmulProblem:
        """The product of two operands. `others` are the axes of an epilogue's."""
        wide = "float64" if self.dtype == "float64" else "float32"
        x, weight = (self.signature.inputs[at] for at in numbers)
        inputs = [(x, self.dtype), (weight, self.dtype), *((axes, wide) for axes in others)]
        tokens = "".join(c for c in self.tokens if c in x + weight + "".join(others))
        return self.matmul(columns, inputs, (tokens + VOCABULARY, dtype or wide))

    def first_matmul(self, columns: int) -> MatmulProblem:
        """The one of a chunk that the blueprint is for. A gradient's gives the logits' gradient."""
        if not self.is_gradient:
            return self.logits(columns)
        return self.logits(columns, *[self.tokens] * 4, VOCABULARY, dtype=self.dtype)

    def why_no_kernel(self) -> str | None:
        return super().why_no_kernel() or self.logits(CHUNK).why_no_kernel()
