"""This module describes a call of a norm, or of one of its derivatives."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cubek_jax._core import ITEMSIZE, DifferentiableProblem, extent, why_unsupported
from cubek_jax._kernels.rows.geometry import Rows

FEATURES = "n"


@dataclass(frozen=True, kw_only=True)
class NormProblem(DifferentiableProblem):
    """Describes a norm. Derivatives recompute the mean and variance, so x is the only residual."""

    roles: tuple[str, ...]  # These name the operands: "x", then any of "scale" and "bias".
    centres: bool
    epsilon: float
    feature_axes: tuple[Any, ...] = ()  # In a shard, these mesh axes divide each row.

    def __str__(self) -> str:
        return f"{super().__str__()} ({self.variant})"

    @property
    def kind(self) -> str:
        return "layer_norm" if self.centres else "rms_norm"

    @property
    def variant(self) -> str:
        wrt = f" for {','.join(self.moving)}" if self.wrt else ""
        return f"{self.kind} of {','.join(self.roles)}{wrt}"

    @property
    def moving(self) -> tuple[str, ...]:
        """Returns the roles of the operands that are being differentiated."""
        return tuple(self.roles[at] for at in self.wrt)

    @cached_property
    def outer(self) -> str:
        """Returns the axes that `vmap` gave a weight or its gradient. No block spans them."""
        pairs = zip(self.moving * self.is_gradient, self.signature.outputs, strict=False)
        weights = *self.signature.inputs[1 : len(self.roles)], *(x for r, x in pairs if r != "x")
        return "".join(c for c in self.sizes if c != FEATURES and c in "".join(weights))

    @cached_property
    def inner(self) -> str:
        return "".join(c for c in self.sizes if c not in self.outer + FEATURES)

    @cached_property
    def rows(self) -> Rows:
        """Describes the rows at one index of the `outer` axes."""
        view = self.inner, FEATURES
        streamed = self.operands[0].dtype, self.out_dtype
        itemsize = max(ITEMSIZE[x] for x in streamed[: 1 + ("x" in self.moving or not self.wrt)])
        return Rows(view, tuple(extent(x, self.sizes) for x in view), 1, (view,), itemsize)

    def why_no_kernel(self) -> str | None:
        dtypes = [self.operands[0].dtype]
        return why_unsupported("norm", dtypes, "cast x to") or super().why_no_kernel()
