"""This module describes a call of softmax, or of one of its derivatives."""

from dataclasses import dataclass
from functools import cached_property

from cubek_jax._core import FLOATS, ITEMSIZE, MaskProgram, Problem
from cubek_jax._kernels.rows.geometry import Rows


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem(Problem):
    """The operands are x, the scale, any tangent, and perhaps a boolean array."""

    axis: str  # Rows run along the axis with this letter.
    is_log: bool
    mask: MaskProgram | None
    mask_axes: str  # These are the letters of the mask object's row and column.

    def __str__(self) -> str:
        kind = "log_softmax" if self.is_log else "softmax"
        under = f" under {self.mask}" if self.mask else ""
        return f"{super().__str__()} ({kind} along {self.axis} of {self.signature}){under}"

    @property
    def float_operands(self) -> int:
        """This many operands come before any boolean mask."""
        return 2

    @cached_property
    def axes(self) -> str:
        """These are x's letters, preceded by any that only the result has."""
        own = self.signature.inputs[0]
        return "".join(c for c in self.signature.output if c not in own) + own

    @cached_property
    def rows(self) -> Rows:
        arrays = self.operands[0], *self.operands[2 : self.float_operands], self.result
        itemsize = max(ITEMSIZE[array.dtype] for array in arrays)
        return Rows.along(self.axis, self.axes, self.signature.inputs, self.sizes, itemsize)

    @property
    def variant(self) -> str:
        return f"{'log ' * self.is_log}along {self.axis}" + f" mask {self.mask_axes}" * bool(
            self.mask
        )

    def why_no_kernel(self) -> str | None:
        for dtype in *(x.dtype for x in self.operands[: self.float_operands]), self.out_dtype:
            if dtype not in FLOATS:
                return (
                    f"there is no softmax kernel for {dtype}; "
                    f"cast x and scale to one of {', '.join(FLOATS)}"
                )
        return super().why_no_kernel()


@dataclass(frozen=True, kw_only=True)
class SoftmaxTangentProblem(SoftmaxProblem):
    """This applies the Jacobian in the logits, or its transpose, to the third operand.

    The probabilities are recomputed from x, so that they are not rounded to its dtype.
    """

    is_transposed: bool
    is_scaled: bool  # If set, the result is multiplied by the scale.

    @property
    def float_operands(self) -> int:
        return 3

    @property
    def weighs_tangent(self) -> bool:
        """If true, a row's sum of the tangent is weighted by the probabilities."""
        return not (self.is_log and self.is_transposed)
