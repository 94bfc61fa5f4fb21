"""This module describes a call of a matmul."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from cubek_jax._core import FLOATS, HALVES, ArrayType, Problem, Signature, extent
from cubek_jax._kernels.gemm import layout
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import MatmulLayout
from cubek_jax._ops.matmul import numerics
from cubek_jax._ops.matmul.numerics import Numerics


@dataclass(frozen=True, kw_only=True)
class MatmulProblem(Problem):
    """Describes a matmul whose operands are A and B, then those of the epilogue.

    Each letter of A or B is in the other or in the result, and stays so under vmap and grad.
    """

    precision: Any  # This is a pair of `lax.Precision`s, or a dot algorithm.
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    casts: tuple[str, ...] = ()  # If casts of A and B were fused in, these are their dtypes.

    @classmethod
    def of(cls, sizes: Mapping[str, int], precision: Any, *arrays: tuple[str, str]) -> Self:
        """Describes a matmul by the (axes, dtype) of each operand, and then of the result."""
        *inputs, (output, dtype) = arrays
        operands = tuple(ArrayType(tuple(sizes[c] for c in axes), own) for axes, own in inputs)
        signature = Signature(tuple(axes for axes, _ in inputs), output)
        return cls(operands=operands, signature=signature, out_dtype=dtype, precision=precision)

    def __str__(self) -> str:
        then = f", {self.epilogue.name}" if self.epilogue.name else ""
        return f"{super().__str__()} ({self.signature}{then})"

    @property
    def epilogue_axes(self) -> tuple[str, ...]:
        return self.signature.inputs[2:]

    @cached_property
    def product(self) -> Signature:
        """Drops the epilogue's operands, and the axes that only they have."""
        a, b = self.signature.inputs[:2]
        return Signature((a, b), "".join(c for c in self.signature.output if c in a + b))

    @cached_property
    def layout(self) -> MatmulLayout:
        return layout.choose(self.product, self.sizes, self.epilogue_axes)

    @cached_property
    def numerics(self) -> Numerics:
        contracted = "".join(c for c in self.product.inputs[0] if c not in self.product.output)
        return numerics.choose(*self._dtypes, self.precision, extent(contracted, self.sizes))

    @property
    def epilogue_dtype(self) -> str:
        """Returns the dtype in which a kernel computes the epilogue."""
        is_plain = self.epilogue == Epilogue()
        return "float32" if self.out_dtype in FLOATS and not is_plain else self.numerics.accumulator

    @property
    def variant(self) -> str:
        units = "tensor" if self.numerics.allows_tensor_cores else "exact"
        return f"{self.numerics.operands[0]} {units} {self.epilogue.name or 'linear'}"

    def why_no_kernel(self) -> str | None:
        return numerics.why_unserved(*self._dtypes, self.precision) or super().why_no_kernel()

    @property
    def _dtypes(self) -> tuple[str, str, str]:
        a, b = (x.dtype for x in self.operands[:2])
        is_exact = a == b and a in HALVES and set(self.casts) == {"float32"}
        a, b = (a, b) if is_exact or not self.casts else self.casts
        return a, b, self.out_dtype


@dataclass(frozen=True, kw_only=True)
class LinearProblem(MatmulProblem):
    """Describes `linear`. A bias may widen the result's dtype, but not the gradients of A and B."""

    product_dtype: str
