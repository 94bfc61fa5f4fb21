"""How an attention kernel's operands and results lie in device memory."""

import abc
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from cubek_jax._arch import mosaic
from cubek_jax._core import MAX_EXTENT, Slice, View
from cubek_jax._ops.attention.fused.arrays import FIELD, PART, SCALARS, SPLIT, TILE, Array
from cubek_jax._ops.attention.fused.specs import DBIAS_PER_DIAGONAL, FORWARD
from cubek_jax._ops.attention.fused.tiles import Tiles
from cubek_jax._ops.attention.problem import BAND, DIAGONALS, PAGE_TABLE
from cubek_jax._ops.attention.score_mod.program import TABLES

STATISTICS = ("row_max", "log2_row_sum", "delta")  # What a derivative knows of each query.
TABLE_HEADER = 2  # A tile's count of blocks, and of full ones.


@dataclass(frozen=True)
class Layouts(Tiles, abc.ABC):
    moved_elements: ClassVar[int]  # What a thread takes at once of a row that it addresses itself.

    @cached_property
    def operands(self) -> dict[str, Array]:
        problem = self.problem
        arrays = {role: self._heads(role) for role in self.spec.operands}
        arrays |= {role: self._per_logit(role) for role in problem.per_logit}
        if self.spec is FORWARD and problem.has("sinks") and self.blueprint.splits == 1:
            arrays["sinks"] = self._per_logit("sinks")
        for role in filter(problem.has, (*SCALARS, "page_table", *TABLES)):
            own = TABLES.get(role) or PAGE_TABLE[1:] * (role == "page_table")
            view = (*self.stacked(problem.axes(role)), *own)
            arrays[role] = Array(view, tuple(map(self.extent, view)), problem.operand(role).dtype)
        if self.spec is not FORWARD:
            roles = filter(problem.has, ("cotangent", "lse_cotangent", "out", "row_max"))
            axes = "".join(map(problem.axes, roles))
            arrays["statistics"] = self._vectors((*self.stacked(axes), FIELD, "t"), "float32")
        if self.has_table:
            masks = filter(problem.has, ("keep", "query_segments", "key_segments", *BAND))
            stack = self.stacked("".join(map(problem.axes, masks)))
            entries = self.tiles(self.columns) + TABLE_HEADER * (not self.spec.streams_rows)
            shape = *map(self.extent, stack), self.tiles(self.rows), entries
            arrays["blocks"] = Array((*stack, TILE, FIELD), shape, "int32")
        return arrays

    @cached_property
    def results(self) -> dict[str, Array]:
        """A result that XLA has yet to sum or merge is f32, with those axes first."""
        split, results = (SPLIT,) if self.blueprint.splits > 1 else (), {}
        dtypes = self.problem.result_dtypes
        for (name, axes), dtype in zip(self.accumulated.items(), dtypes, strict=False):
            partial = (*split, *(c for c in self.grid_axes if c not in axes))
            own = self.per_logit_view(axes) if name == "dbias" else self.heads_view(axes)
            is_final = not (partial or self.spec.is_tangent)
            results[name] = self._result(name, (*partial, *own), dtype if is_final else "float32")
        per_query = self._vectors((*split, *self.stack, self.queries), "float32")
        results |= dict.fromkeys(self.spec.per_query, per_query)
        if self.writes_remainder:
            results["remainder"] = results["out"]
        if self.spec.adds_dq:
            view = self.heads_view(self.problem.signature.outputs[2])
            results["dq"] = self.clipped(view, "float32")
        return results

    @property
    def writes_remainder(self) -> bool:
        """An f32 output has none to speak of."""
        return self.problem.has_remainder and self.problem.parts == 1

    def accumulator_shape(self, name: str) -> tuple[int, int]:
        if name == "dbias":
            return self.warpgroup_tile
        return self.consumer_rows, self.width(self.heads_view(self.accumulated[name]))

    def reused_operand(self, name: str, dtype: str) -> str | None:
        """The row operand through whose buffer a result leaves, which saves shared memory."""
        role = self.spec.rows[self.spec.results.index(name)]
        width = self.width(self.heads_view(self.problem.axes(role)))
        is_alike = dtype == self.problem.mma_dtype and width == self.accumulator_shape(name)[1]
        return role if is_alike and name != "dbias" else None

    @cached_property
    def moved_by_threads(self) -> tuple[str, ...]:
        """Of the query and the output, those whose packed rows are not evenly spaced."""
        problem, arrays = self.problem, {"query": self.problem.axes("query")}
        is_packed = self.queries != "t" and problem.sizes["t"] > 1
        if not is_packed or problem.parts > 1 or self.device.is_interpreted:
            return ()
        if self.blueprint.splits == 1:  # Or the pass that merges the splits orders their rows.
            arrays |= dict.fromkeys(["out", "remainder"], problem.signature.output)
        return tuple(
            name
            for name, axes in arrays.items()
            if "gt" not in axes
            and axes[-1] in "de"
            and self.extent(axes[-1]) % self.moved_elements == 0
            and self.extent(axes) <= MAX_EXTENT
        )

    def slice_of(self, role: str) -> Slice | None:
        """In the operand's view, if the kernel reads it out of a larger array."""
        problem, array = self.problem, self.operands[role]
        part = problem.slice_of(problem.roles.index(role))
        is_as_given = array.dtype == problem.operand(role).dtype == problem.mma_dtype
        if not (part and is_as_given) or role in self.moved_by_threads:
            return None
        part = part.in_view(problem.axes(role), array.view)
        if not part or self.device.is_interpreted or part.shape != array.shape:
            return None
        return part if max(part.whole) <= MAX_EXTENT and self.can_read(role, part) else None

    def flat_shape(self, axes: str) -> tuple[int, ...]:
        """That in which the kernel gets an array that is `moved_by_threads`."""
        return (self.extent(axes),)

    @property
    @abc.abstractmethod
    def widened(self) -> tuple[str, ...]:
        """The fp8 operands that the kernel widens. XLA widens any others."""

    @abc.abstractmethod
    def can_read(self, role: str, part: Slice) -> bool:
        """Whether the copies can take an operand out of a larger array."""

    @abc.abstractmethod
    def tile_swizzle(self, dtype: str) -> int | None:
        """That of an operand with an element for each logit."""

    @abc.abstractmethod
    def tiled(self, view: View, dtype: str, swizzle: Any) -> Array:
        """An array that is copied to a tiled buffer."""

    @abc.abstractmethod
    def like_heads(self, view: View, dtype: str) -> Array:
        """One that is copied to or from a matmul operand's buffer."""

    @abc.abstractmethod
    def clipped(self, view: View, dtype: str) -> Array:
        """A result that leaves through no operand's buffer."""

    def size(self, axis: str) -> int:
        own = {SPLIT: self.blueprint.splits, FIELD: len(STATISTICS)}
        return own[axis] if axis in own else self.extent(axis)

    def _heads(self, role: str) -> Array:
        problem, view = self.problem, self.heads_view(self.problem.axes(role))
        if role in self.widened:
            return self.tiled(
                view, problem.operand(role).dtype, mosaic.widest_swizzle(self.width(view))
            )
        array = self.like_heads(view, problem.mma_dtype)
        if problem.parts == 1:
            return array
        return replace(array, view=(PART, *view), shape=(problem.parts, *array.shape))

    def _per_logit(self, role: str) -> Array:
        view, dtype = self.per_logit_view(self.problem.axes(role)), self.problem.operand(role).dtype
        if len(self.sides(view)) == 2:
            dtype = dtype.replace("bool", "int8")
            return self.tiled(view, dtype, self.tile_swizzle(dtype))
        dtype = "float32" if "float" in dtype else "int32"
        if DIAGONALS not in view:
            return self._vectors(view, dtype)
        runs = sum(self.tiles(side) * self.block(side) for side in "ts") // self.granule
        return Array((*view, FIELD), (*map(self.size, view[:-1]), runs, self.granule), dtype)

    def _vectors(self, view: View, dtype: str) -> Array:
        """Whole blocks, since threads load and store with no bounds check."""
        *outer, side = view
        return Array(view, (*map(self.size, outer), self.tiles(side) * self.block(side)), dtype)

    def _result(self, name: str, view: View, dtype: str) -> Array:
        if self.spec.sums_columns:
            return self._vectors(view, "float32")
        if self.spec is DBIAS_PER_DIAGONAL:  # The sum of each diagonal of blocks, side by side.
            shape = *map(self.size, view[:-1]), self.block("t"), self.owners * self.block("s")
            return Array((*view[:-1], "t", "s"), shape, "float32")
        if self.reused_operand(name, dtype):
            return self.like_heads(view, dtype)
        return self.clipped(view, dtype)
