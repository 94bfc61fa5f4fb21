"""How an attention kernel's operands and results lie in device memory."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from cubek_jax._arch import SM90, VECTOR_BYTES, mosaic
from cubek_jax._core import FP8, ITEMSIZE, MAX_EXTENT, Slice, View, round_up
from cubek_jax._ops.attention.problem import BAND, DIAGONALS, PAGE_TABLE
from cubek_jax._ops.attention.score_mod.program import TABLES
from cubek_jax._ops.attention.sm90.arrays import FIELD, PART, SCALARS, SPLIT, TILE, Array
from cubek_jax._ops.attention.sm90.specs import DBIAS_PER_DIAGONAL, FORWARD
from cubek_jax._ops.attention.sm90.tiles import COLUMNS, Tiles

STATISTICS = ("row_max", "log2_row_sum", "delta")  # What a derivative knows of each query.
TABLE_HEADER = 2  # A tile's count of blocks, and of full ones.
DIAGONAL_RUN = COLUMNS[0]  # They are copied in runs that divide every block's sides.


@dataclass(frozen=True)
class Layouts(Tiles):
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
            results["dq"] = self._clipped(view, "float32")
        return results

    @property
    def writes_remainder(self) -> bool:
        """An f32 output has none to speak of."""
        return self.problem.has_remainder and self.problem.parts == 1

    def accumulator_shape(self, name: str) -> tuple[int, int]:
        if name == "dbias":
            return self.warpgroup_tile
        return SM90.mma_m, self.width(self.heads_view(self.accumulated[name]))

    def reused_operand(self, name: str, dtype: str) -> str | None:
        """The row operand through whose buffer a result leaves, which saves shared memory."""
        role = self.spec.rows[self.spec.results.index(name)]
        width = self.width(self.heads_view(self.problem.axes(role)))
        is_alike = dtype == self.problem.mma_dtype and width == self.accumulator_shape(name)[1]
        return role if is_alike and name != "dbias" else None

    @cached_property
    def widened(self) -> tuple[str, ...]:
        """The fp8 operands that the producer widens. TMA cannot tile the others' rows."""
        dtype, widths = self.problem.operand("key").dtype, (self.width((c,)) for c in "de")
        fits = all(width % mosaic.SWIZZLE_BYTES[-1] == 0 for width in widths)
        return self.spec.columns if dtype in FP8 and fits else ()

    @cached_property
    def moved_by_threads(self) -> tuple[str, ...]:
        """Of the query and the output, those whose packed rows TMA could get only from a copy."""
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
            and self.extent(axes[-1]) % 2 == 0
            and self.extent(axes) <= MAX_EXTENT
        )

    def has_ragged_rows(self, role: str) -> bool:
        array = self.operands[role]
        rows = array.shape[array.view.index(self.sides(array.view)[0])]
        return rows > mosaic.SWIZZLE_ROWS and rows % mosaic.SWIZZLE_ROWS != 0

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
        (side,), swizzle = self.sides(array.view), self.swizzle(array.view)
        at, itemsize = array.view.index(side), ITEMSIZE[array.dtype]
        whole, any_rows = (part.whole[at], part.whole[-1]), self.has_ragged_rows(role)
        # A tile that overhangs must read zeros, which come only after the whole array.
        tiles = {at: self.block(side), -1: self.width(array.view)}
        is_readable = (
            mosaic.swizzled_extents(*whole, itemsize, swizzle, any_rows=any_rows) == whole
            and part.starts[at] % mosaic.SWIZZLE_ROWS == part.starts[-1] * itemsize % swizzle == 0
            and all(
                part.shape[x] % n == 0 or part.box[x].stop == part.whole[x]
                for x, n in tiles.items()
            )
            and max(part.whole) <= MAX_EXTENT
        )
        return part if is_readable else None

    def tile_swizzle(self, dtype: str) -> int:
        """The widest that needs no padding, and that divides a warpgroup's keys."""
        keys = math.gcd(self.extent("s"), self.warpgroup_tile[not self.spec.holds_keys])
        return mosaic.widest_swizzle(keys * ITEMSIZE[dtype])

    def size(self, axis: str) -> int:
        own = {SPLIT: self.blueprint.splits, FIELD: len(STATISTICS)}
        return own[axis] if axis in own else self.extent(axis)

    def _heads(self, role: str) -> Array:
        problem, view = self.problem, self.heads_view(self.problem.axes(role))
        if role in self.widened:
            return self.tiled(
                view, problem.operand(role).dtype, mosaic.widest_swizzle(self.width(view))
            )
        array = self._like_heads(view, problem.mma_dtype)
        if problem.parts == 1:
            return array
        return replace(array, view=(PART, *view), shape=(problem.parts, *array.shape))

    def _like_heads(self, view: View, dtype: str) -> Array:
        swizzle = self.swizzle(view)
        any_rows = self.width(view) * ITEMSIZE[dtype] == swizzle and not self.device.is_interpreted
        return self.tiled(view, dtype, swizzle, any_rows=any_rows)

    def _per_logit(self, role: str) -> Array:
        view, dtype = self.per_logit_view(self.problem.axes(role)), self.problem.operand(role).dtype
        if len(self.sides(view)) == 2:
            dtype = dtype.replace("bool", "int8")
            return self.tiled(view, dtype, self.tile_swizzle(dtype))
        dtype = "float32" if "float" in dtype else "int32"
        if DIAGONALS not in view:
            return self._vectors(view, dtype)
        runs = sum(self.tiles(side) * self.block(side) for side in "ts") // DIAGONAL_RUN
        return Array((*view, FIELD), (*map(self.size, view[:-1]), runs, DIAGONAL_RUN), dtype)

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
            return self._like_heads(view, dtype)
        return self._clipped(view, dtype)

    def _clipped(self, view: View, dtype: str) -> Array:
        """One that TMA stores from an untiled buffer, so that only its rows need padding."""
        shape = list(map(self.size, view))
        shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype])
        return Array(view, tuple(shape), dtype)
