"""How an attention kernel sees its arrays, whatever the blueprint."""

from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import WGMMA, mosaic
from cubek_jax._core import ITEMSIZE, View, extent, round_up
from cubek_jax._ops.attention.planning.specs import FORWARD, KernelSpec, spec_for
from cubek_jax._ops.attention.problem import BAND, DIAGONALS, LETTERS, PAGED, AttentionProblem

SCALARS = ("scale", *BAND)
_KEYS_THAT_REPAY_A_COPY = 8  # Packing copies queries, so each needs so many keys.

# Each of these axes is a letter that no signature has.
SPLIT, FIELD, TILE, PART = "#", "*", "@", "+"


@dataclass(frozen=True)
class Array:
    """An array in device memory, padded as the kernel needs it."""

    view: View
    shape: tuple[int, ...]
    dtype: str


def head_width(dim: int) -> int:
    """The columns that a head takes on chip. Copies fill those that the array lacks with zeros."""
    if dim <= 64:
        return max(16, 1 << (dim - 1).bit_length())
    return dim if dim % 16 == 0 else round_up(dim, 32)


@dataclass(frozen=True)
class Arrays:
    problem: AttentionProblem

    @cached_property
    def spec(self) -> KernelSpec:
        return spec_for(self.problem)

    @cached_property
    def accumulated(self) -> dict[str, str]:
        """The axes of each of the spec's results."""
        outputs = self.problem.signature.outputs
        if self.spec.is_tangent:  # XLA sums over any letter that the result lacks.
            outputs = ("".join(c for c in self.stack if c not in outputs[0]) + outputs[0],)
        return dict(zip(self.spec.results, outputs, strict=False))

    @cached_property
    def queries(self) -> str:
        """The queries' axis: "t", or "gt" if a group's heads have so few that they share a tile."""
        problem, queries = self.problem, self.problem.sizes["t"]
        varying = {c for c in "gt" if problem.sizes[c] > 1}
        masks = [set(problem.axes(role)) for role in problem.per_logit]
        is_packed = (
            self.spec is FORWARD
            and "g" in varying
            and queries < WGMMA.m
            and (queries == 1 or problem.sizes["s"] >= _KEYS_THAT_REPAY_A_COPY * queries)
            and all(varying & axes in (varying, set()) for axes in masks if "s" in axes)
            and DIAGONALS not in problem.sizes
        )
        return "gt" if is_packed else "t"

    @property
    def rows(self) -> str:
        return "s" if self.spec.holds_keys else self.queries

    @property
    def columns(self) -> str:
        return self.queries if self.spec.holds_keys else "s"

    @cached_property
    def stack(self) -> str:
        """The letters that number the matrices of logits."""
        problem = self.problem
        every = problem.axes("cotangent") if problem.has("cotangent") else problem.signature.output
        every += "".join(problem.sizes)
        inner = {*LETTERS} - {*"bkg"} | {*self.queries}
        return "".join(c for c in dict.fromkeys(every) if c not in inner and problem.sizes[c] > 1)

    @cached_property
    def repeated(self) -> str:
        """The part of the stack that one block sums over, with the same rows on chip."""
        resident = () if self.spec.streams_rows else map(self.problem.axes, self.spec.rows)
        fixed = "".join([*self.accumulated.values(), *resident])
        return "".join(c for c in self.stack if c not in fixed)

    @property
    def grid_axes(self) -> str:
        """The part of the stack that goes to different blocks."""
        return "".join(c for c in self.stack if c not in self.repeated)

    def extent(self, axes: str) -> int:
        return extent(axes, self.problem.sizes)

    def stacked(self, axes: str) -> View:
        return tuple(c for c in dict.fromkeys(axes) if c in self.stack)

    def heads_view(self, axes: str) -> View:
        """The view of a query, key or value. If its dim is last, that is how it lies in memory."""
        dim = "d" if "d" in axes else "e"
        if "t" in axes and self.queries != "t":
            return (*self.stacked(axes), self.queries, dim)
        kept = (c for c in axes if c in self.stack or c in ("t", "s", PAGED[1]))
        return (*(PAGED if c == PAGED[1] else c for c in kept), dim)

    def per_logit_view(self, axes: str) -> View:
        """The view of a bias or a mask. One that varies along neither side gets the queries'."""
        if DIAGONALS in axes:
            return (*self.stacked(axes), DIAGONALS)
        has_queries = any(c in axes for c in self.queries) or "s" not in axes
        sides = self.queries if has_queries else "", "s" if "s" in axes else ""
        return (*self.stacked(axes), *filter(None, sides))

    def sides(self, view: View) -> View:
        return tuple(axis for axis in view if axis in (self.queries, "s", PAGED))

    def width(self, view: View) -> int:
        return head_width(self.extent(view[-1]))

    def swizzle(self, view: View) -> int:
        """The swizzle of the buffer for a query, key or value."""
        return mosaic.widest_swizzle(self.width(view) * ITEMSIZE[self.problem.mma_dtype])
