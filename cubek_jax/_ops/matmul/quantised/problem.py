"""This module describes a call of a matmul with a quantised weight."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cubek_jax._core import FP8, HALVES, ArrayType, Problem, Signature, extent
from cubek_jax._kernels.gemm.epilogue import Epilogue, Tile
from cubek_jax._ops.matmul.problem import MatmulProblem

GROUPS = "G"  # This axis counts the groups that each have a scale, and "k" runs within one.
BITS = {"int8": 8, "int4": 4} | dict.fromkeys(FP8, 8)
WORD_BITS = 16
_LEAST_SIDE, _LEAST_GROUP = 8, 16


@dataclass(frozen=True)
class Scaling(Epilogue):
    def apply(self, total: Tile, *operands: Tile) -> Tile:
        return total * operands[0]


@dataclass(frozen=True, kw_only=True)
class QuantisedProblem(Problem):
    """Describes a call on x, a weight and its scale. In x's gradient, the cotangent replaces x."""

    precision: Any

    def __str__(self) -> str:
        why = self.why_not_packed
        widened = f"; XLA widens the weight, since the kernel that unpacks it {why}" if why else ""
        return f"{super().__str__()} ({self.signature}{widened})"

    @property
    def variant(self) -> str:
        return self.widened.variant

    @property
    def nbytes(self) -> int:
        x, weight, scale = self.operands
        packed = math.prod(weight.shape) * BITS[weight.dtype] // 8
        return x.nbytes + packed + scale.nbytes + self.result.nbytes

    @cached_property
    def widened(self) -> MatmulProblem:
        """Returns the matmul with the weight dequantised. Axes that only x has are summed first."""
        (x, weight, scale), out = self.signature.inputs, self.signature.output
        weight = "".join(c for c in scale if c not in weight) + weight
        inputs = "".join(c for c in x if c in weight + out), weight
        factors = ((axes, self.operands[0].dtype) for axes in inputs)
        return MatmulProblem.of(self.sizes, self.precision, *factors, (out, self.out_dtype))

    @cached_property
    def scaled(self) -> MatmulProblem:
        """Returns `widened` with the scale moved to an epilogue, where it rounds no weight."""
        plain, out = self.widened, self.signature.output
        axes = "".join(c for c in self.signature.inputs[2] if c in out and c != GROUPS)
        dtype = "float64" if plain.operands[0].dtype == "float64" else "float32"
        return replace(
            plain,
            operands=(*plain.operands, ArrayType(self.shape_of(axes), dtype)),
            signature=Signature((*plain.signature.inputs, axes), out),
            epilogue=Scaling(),
        )

    @property
    def planes(self) -> int:
        """Counts the weights that each 16-bit word packs, which are neighbours along n."""
        return WORD_BITS // BITS[self.operands[1].dtype]

    @property
    def summed(self) -> str:
        return GROUPS * (GROUPS in self.signature.inputs[2]) + "k"

    @cached_property
    def tokens(self) -> str:
        return "".join(c for c in self.signature.inputs[0] if c not in self.summed)

    @property
    def token_count(self) -> int:
        return extent(self.tokens, self.sizes)

    @cached_property
    def why_not_packed(self) -> str | None:
        """Explains why the kernel cannot read the weight as packed words, or returns None."""
        (x, weight, scale), dtype = self.signature.inputs, self.operands[0].dtype
        if Problem.why_no_kernel(self):
            return "needs fixed shapes under 2^31"
        if dtype not in HALVES or self.widened.numerics.operands[0] != dtype:
            return f"needs an x of {' or '.join(HALVES)}, at its own precision"
        if weight != self.summed + "n" or set(scale) - set(weight) or "n" in x:
            return "serves no gradient, and no weight that vmap maps"
        if GROUPS in self.summed and self.sizes["k"] % _LEAST_GROUP:
            return f"needs groups of a multiple of {_LEAST_GROUP}"
        words, rest = divmod(self.sizes["n"], self.planes)
        if rest:
            return f"needs a multiple of {self.planes} columns"
        return "needs a larger weight" if min(words, self.sizes["k"]) < _LEAST_SIDE else None

    @cached_property
    def packed(self) -> MatmulProblem:
        """Returns the matmul whose left operand is the weight's packed words, typed as floats."""
        depth, dtype = extent(self.summed, self.sizes), self.operands[0].dtype
        tokens = max(self.token_count, _LEAST_SIDE)
        sizes = {"k": depth, "w": self.sizes["n"] // self.planes, "t": tokens}
        arrays = ("kw", dtype), ("tk", dtype), ("wt", "float32")
        return MatmulProblem.of(sizes, self.precision, *arrays)

    def why_no_kernel(self) -> str | None:
        return super().why_no_kernel() or self.widened.why_no_kernel()
