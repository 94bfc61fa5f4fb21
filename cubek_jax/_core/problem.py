"""What every operation's problem has: a signature and its operands' types. And its plan."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

from cubek_jax._core.arithmetic import MAX_EXTENT
from cubek_jax._core.dtypes import ITEMSIZE
from cubek_jax._core.signature import Signature, View, extent
from cubek_jax._core.slices import Slice


@dataclass(frozen=True)
class ArrayType:
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        short = self.dtype.replace("float", "f").replace("int", "i")
        return f"{short}[{','.join(map(str, self.shape))}]"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One call of a primitive. Every field but `operands` is a parameter of that primitive."""

    operands: tuple[ArrayType, ...]
    signature: Signature
    out_dtype: str
    slices: tuple[Slice | None, ...] = ()  # For the first operands, whose types are the slices'.

    def __str__(self) -> str:
        return f"{', '.join(map(str, self.operands))} -> {self.result}"

    @property
    def parameters(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "operands"}

    @property
    def variant(self) -> str:
        """For a tuning key: the parameters that bear on speed. Its spelling must not change."""
        return ""

    @property
    def tuned_as(self) -> Self:
        """The problem whose tuning key, and so whose blueprint, this one shares."""
        return self

    @property
    def typical_values(self) -> dict[int, Any]:
        """For timing: by their places, the operands for which random values would not do."""
        return {}

    @property
    def typical_scales(self) -> dict[int, float]:
        """For timing: by their places, the sizes of random operands that must not be about 1."""
        return {}

    @property
    def whole(self) -> str:
        """The letters that cannot be split over devices."""
        return ""

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {
            letter: size
            for axes, operand in zip(self.signature.inputs, self.operands, strict=True)
            for letter, size in zip(axes, operand.shape, strict=True)
        }

    @cached_property
    def result(self) -> ArrayType:
        return self.results[0]

    @cached_property
    def results(self) -> tuple[ArrayType, ...]:
        return tuple(
            ArrayType(tuple(self.sizes[c] for c in axes), dtype)
            for axes, dtype in zip(self.signature.outputs, self.result_dtypes, strict=True)
        )

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        return (self.out_dtype,) * len(self.signature.outputs)

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in self.sizes.values())

    def made_nonempty(self) -> Self:
        operands = (ArrayType(tuple(n or 1 for n in x.shape), x.dtype) for x in self.operands)
        return replace(self, operands=tuple(operands))

    @property
    def nbytes(self) -> int:
        """The least traffic to device memory: each array once."""
        return sum(array.nbytes for array in (*self.operands, *self.results))

    def slice_of(self, operand: int) -> Slice | None:
        return self.slices[operand] if operand < len(self.slices) else None

    def shape_of(self, view: View) -> tuple[int, ...]:
        return tuple(extent(axis, self.sizes) for axis in view)

    def why_no_kernel(self) -> str | None:
        """Why no kernel can serve this problem and what would work, or None if one can."""
        if not all(isinstance(size, int) for size in self.sizes.values()):
            return "kernels are built for fixed shapes, and these are symbolic"
        if (longest := max(self.sizes.values(), default=1)) > MAX_EXTENT:
            return (
                f"an axis of {longest} is over the {MAX_EXTENT} that a kernel can index; "
                "reshape it into two"
            )
        return None


@dataclass(frozen=True, kw_only=True)
class DifferentiableProblem(Problem):
    """An operation, its tangent, or the gradient that is that tangent's transpose.

    A derivative is linear in all but its first `fixed` operands. It maps changes in the operands
    that `wrt` numbers to changes in the operation's results, or as a gradient the other way.
    """

    further_dtypes: tuple[str, ...] = ()
    fixed: int = 0
    wrt: tuple[int, ...] = ()
    is_gradient: bool = False

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        return (self.out_dtype, *self.further_dtypes)

    @property
    def is_tangent(self) -> bool:
        return bool(self.wrt) and not self.is_gradient


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one primitive runs.

    Attributes:
        op: The operation's name.
        problem: Its shapes, dtypes and flags.
        blueprint: The kernel's blueprint, or None where plain XLA is used.
        reason: Where the blueprint came from, or why there is none.
        estimated_seconds: The cost model's estimate, never a measurement. None for XLA.
    """

    op: str
    problem: Problem
    blueprint: Any = None
    reason: str
    estimated_seconds: float | None = None
    _is_fallback: bool = field(default=False, repr=False)  # From what was asked for, to this.
