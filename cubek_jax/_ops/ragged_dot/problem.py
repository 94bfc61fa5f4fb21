"""This module describes a call of the grouped matmul, or of one of its two gradients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cubek_jax._core import FLOATS, Problem, round_up, why_unsupported
from cubek_jax._ops.matmul.problem import MatmulProblem

ROWS, GROUPS = "m", "g"
_GRANULE = 16


@dataclass(frozen=True, kw_only=True)
class RaggedProblem(Problem):
    """Describes a call on A and B, and on each group's first row and end row (exclusive).

    The groups are in order, with no gaps. Either B has the `GROUPS` axis, or the result has it and
    is summed over each group's rows. Axes that `vmap` adds are looped over, one example at a time.
    """

    precision: Any

    own: ClassVar[str] = "mgkn"  # Any other letter is from `vmap`.

    def __str__(self) -> str:
        a, b, *_ = self.operands
        return f"{a}, {b} -> {self.result} ({self.signature})"

    @property
    def sums_rows(self) -> bool:
        return GROUPS in self.signature.output

    @cached_property
    def mapped(self) -> str:
        return "".join(c for c in self.sizes if c not in self.own)

    @cached_property
    def axes(self) -> list[str]:
        """Lists the axes of A, B and the result, without those that `vmap` added."""
        arrays = *self.signature.inputs[:2], self.signature.output
        return ["".join(c for c in axes if c in self.own) for axes in arrays]

    @property
    def written_dtype(self) -> str:
        """Returns the dtype of each example's result: f32 if the examples are then summed."""
        is_summed = not set(self.mapped) <= set(self.signature.output)
        return "float32" if is_summed and self.out_dtype in FLOATS else self.out_dtype

    @cached_property
    def matmul(self) -> MatmulProblem:
        """Describes one group with every row. Sizes are padded so that no axis is dropped."""
        sizes = {c: n if c == ROWS else round_up(n, _GRANULE) for c, n in self.sizes.items()}
        sizes[ROWS] = max(sizes[ROWS], _GRANULE)
        dtypes = self.operands[0].dtype, self.operands[1].dtype, self.written_dtype
        arrays = zip((axes.replace(GROUPS, "") for axes in self.axes), dtypes, strict=True)
        return MatmulProblem.of(sizes, self.precision, *arrays)

    @property
    def variant(self) -> str:
        return self.matmul.variant

    @property
    def typical_values(self) -> dict[int, Any]:
        bounds = np.linspace(0, self.sizes[ROWS], self.sizes[GROUPS] + 1).astype(np.int32)
        return {} if self.mapped else {2: bounds[:-1], 3: bounds[1:]}

    def why_no_kernel(self) -> str | None:
        dtypes = self.operands[0].dtype, self.operands[1].dtype, self.out_dtype
        reason = why_unsupported("grouped", dtypes) or super().why_no_kernel()
        reason = reason or self.matmul.why_no_kernel()
        if reason or self.matmul.numerics.allows_tensor_cores:
            return reason
        return "there is no grouped kernel for exact f32; use the default precision"
