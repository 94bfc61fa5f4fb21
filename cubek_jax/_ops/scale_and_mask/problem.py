"""This module describes a call of `scale_and_mask`."""

from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES
from cubek_jax._arch.thread_tile import widest_vector
from cubek_jax._core import ITEMSIZE, MaskedProblem, View, fold_axes, why_unsupported


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskProblem(MaskedProblem):
    """Describes a call whose operands are x, the scale, and any boolean mask.

    Users pass a scalar scale. It gains axes under vmap, and in the gradient of the scale, which
    is this same operation on x and the cotangent.
    """

    fill: str  # This is a `float.hex` string, so that NaN equals NaN and -0.0 differs from 0.0.

    def __str__(self) -> str:
        return super().__str__() + (f" under {self.mask}" if self.mask else "")

    @property
    def variant(self) -> str:
        return f"mask {self.mask_axes}" if self.mask else ""

    def why_no_kernel(self) -> str | None:
        dtypes = self.operands[0].dtype, self.operands[1].dtype, self.out_dtype
        reason = why_unsupported("scale_and_mask", dtypes, "cast x and scale to")
        return reason or super().why_no_kernel()

    @property
    def itemsizes(self) -> list[int]:
        """Lists the item sizes of the arrays that have the kernel's last axis."""
        arrays = zip((*self.operands, self.result), self.views, strict=True)
        return [ITEMSIZE[x.dtype] for x, view in arrays if view[-1:] == self.views[-1][-1:]]

    @property
    def vector(self) -> int:
        return widest_vector(self.shape_of(self.views[-1])[-1], self.itemsizes)

    @cached_property
    def views(self) -> tuple[View, ...]:
        """Lists the operands' views, then the result's, in the highest-rank operand's order."""
        fullest = max(self.signature.inputs, key=len)
        order = "".join(c for c in self.signature.output if c not in fullest) + fullest
        arrays = ["".join(c for c in order if c in axes) for axes in self.signature.arrays]
        # Folding rows and columns together makes each element divide to find its own. That pays
        # only where rows of an awkward length would otherwise force narrow loads.
        column = self.mask_axes[1:]
        aligned = column and self.sizes[column] * ITEMSIZE[self.out_dtype] % VECTOR_BYTES == 0
        *operands, result = fold_axes(arrays, self.sizes, apart=column if aligned else "")
        return (*operands, result or ("",))  # A scalar gets an axis of size 1.
