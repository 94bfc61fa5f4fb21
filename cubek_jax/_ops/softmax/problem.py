"""This module describes a call of softmax, or of one of its derivatives."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

from cubek_jax._core import ITEMSIZE, ArrayType, MaskedProblem, Signature, why_unsupported
from cubek_jax._kernels.rows.geometry import Rows


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem(MaskedProblem):
    """Describes a softmax. Its operands are x, the scale, any tangent, and any boolean mask."""

    axis: str  # Rows run along the axis with this letter.
    is_log: bool

    float_operands: ClassVar[int] = 2  # This many operands come before any boolean mask.

    def __str__(self) -> str:
        kind = "log_softmax" if self.is_log else "softmax"
        under = f" under {self.mask}" if self.mask else ""
        return f"{super().__str__()} ({kind} along {self.axis} of {self.signature}){under}"

    @cached_property
    def axes(self) -> str:
        """Returns x's letters, preceded by any that only the result has."""
        own = self.signature.inputs[0]
        return "".join(c for c in self.signature.output if c not in own) + own

    @cached_property
    def rows(self) -> Rows:
        arrays = self.operands[0], *self.operands[2 : self.float_operands], self.result
        itemsize = max(ITEMSIZE[array.dtype] for array in arrays)
        return Rows.along(self.axis, self.axes, self.signature.inputs, self.sizes, itemsize)

    @property
    def variant(self) -> str:
        mask = f" mask {self.mask_axes}" if self.mask else ""
        return f"{'log ' * self.is_log}along {self.axis}{mask}"

    def why_no_kernel(self) -> str | None:
        dtypes = *(x.dtype for x in self.operands[: self.float_operands]), self.out_dtype
        return why_unsupported("softmax", dtypes, "cast x and scale to") or super().why_no_kernel()


@dataclass(frozen=True, kw_only=True)
class SoftmaxTangentProblem(SoftmaxProblem):
    """Describes the product of softmax's Jacobian, or its transpose, with the third operand.

    The probabilities are recomputed from x, so that they are not rounded to its dtype.
    """

    is_transposed: bool
    is_scaled: bool  # If set, the result is multiplied by the scale.

    float_operands = 3

    @property
    def weighs_tangent(self) -> bool:
        """Says whether a row's sum of the tangent is weighted by the probabilities."""
        return not (self.is_log and self.is_transposed)

    @property
    def forward(self) -> SoftmaxProblem:
        """Returns the softmax that is differentiated, with x broadcast to the result's shape."""
        (x, scale, _, *keep), (*inputs, out) = self.operands, self.signature.arrays
        own = {field.name: getattr(self, field.name) for field in fields(SoftmaxProblem)}
        own["operands"] = ArrayType(self.result.shape, x.dtype), scale, *keep
        own["signature"] = Signature((out, inputs[1], *inputs[3:]), out)
        return SoftmaxProblem(**own)
