"""What a blueprint implies for an attention kernel."""

import math
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import SM90, VECTOR_BYTES, WARPGROUP_THREADS, Device, mosaic
from cubek_jax._core import (
    ITEMSIZE,
    MAX_EXTENT,
    Slice,
    View,
    ceil_div,
    round_up,
)
from cubek_jax._ops.attention.band import UNLIMITED, Blocks
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.sm90.arrays import (
    FIELD,
    PER_LOGIT,
    SCALARS,
    SPLIT,
    TILE,
    Array,
    Arrays,
)
from cubek_jax._ops.attention.sm90.specs import DBIAS, DBIAS_PER_KEY, FORWARD

ROWS = (64, 128)
COLUMNS = (64, 128, 256)
STATISTICS = ("row_max", "log2_row_sum", "delta")  # What the backward pass knows of each query.

DQ_PART = 64  # The side of the square of dQ that one consumer computes in a step.

_AUXILIARY_STAGES = 2
_OVERLAP_REGISTERS = 160  # For O, S and P. With more, a mask or another option spills.
_L2_SHARE_BYTES = 20 * 2**20  # guessed: what the column operands can count on, of 50 MB


@dataclass(frozen=True)
class Buffer:
    """One stage of shared memory. One with a swizzle is tiled, as wgmma needs."""

    shape: tuple[int, ...]
    dtype: str
    swizzle: int | None = None
    has_ragged_rows: bool = False  # TMA must then fill it as if it had no tiles.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


# The stages of each pipeline, by the operands that arrive together through it.
type Pipelines = dict[tuple[str, ...], int]


@dataclass(frozen=True)
class Geometry(Arrays):
    blueprint: AttentionBlueprint
    device: Device

    def block(self, side: str) -> int:
        return self.blueprint.block_keys if side == "s" else self.blueprint.block_queries

    def tiles(self, side: str) -> int:
        return ceil_div(self.extent(side), self.block(side))

    @property
    def consumers(self) -> int:
        return self.block(self.rows) // SM90.mma_m

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        """The scores that one consumer has in one step."""
        return SM90.mma_m, self.block(self.columns)

    @property
    def blocks(self) -> int:
        is_persistent = self.blueprint.persistent
        return min(self.work_tiles, self.device.sm_count) if is_persistent else self.work_tiles

    @property
    def work_tiles(self) -> int:
        columns = self.tiles(self.columns) if self.spec is DBIAS else 1
        return self.extent(self.grid_axes) * self.tiles(self.rows) * columns * self.blueprint.splits

    @cached_property
    def heads_in_flight(self) -> int:
        """How many matrices of logits the grid interleaves. It divides their count."""
        count = self.extent(self.grid_axes)
        streamed = sum(self.problem.operand(role).nbytes for role in self.spec.columns)
        streamed *= 2 if self.spec.adds_dq else 1  # dQ's sums are twice Q's size.
        most = max(1, min(count, _L2_SHARE_BYTES * count // streamed))
        return 1 if self.spec is DBIAS else max(n for n in range(1, most + 1) if count % n == 0)

    @property
    def splits_columns(self) -> bool:
        """Splits take whole repeats where there are enough, and else parts of each loop."""
        return self.blueprint.splits > self.extent(self.repeated)

    @property
    def clips_rows(self) -> bool:
        """Rows past the array's end need no mask, unless they are summed into dQ."""
        if self.spec.adds_dq and self.extent("s") % self.block("s"):
            return True
        return self.problem.has("key_lengths" if self.spec.holds_keys else "query_lengths")

    @property
    def has_band(self) -> bool:
        return self.problem.window != UNLIMITED or self._has_ends

    @property
    def masks_every_block(self) -> bool:
        problem = self.problem
        return bool(problem.mask) or (problem.has("keep") and "keep" not in self.vector_masks)

    @property
    def edges(self) -> tuple[bool, bool]:
        """Whether partial blocks may lie before a tile's full ones, and whether after them."""
        window = self.problem.window
        before, after = (x is not None for x in (window[::-1] if self.spec.holds_keys else window))
        after |= self._has_ends
        return before or bool(self.vector_masks), after or bool(self.vector_masks)

    @property
    def has_one_block_after(self) -> bool:
        """Whether no tile of queries has more than one partial block after its full ones."""
        problem, blueprint = self.problem, self.blueprint
        is_on_diagonal = problem.window.right == 0 and not problem.has("offset")
        is_on_diagonal &= blueprint.block_queries <= blueprint.block_keys
        is_narrow = problem.window.right is None or is_on_diagonal
        return is_narrow and not (self.clips_rows or self.vector_masks)

    @property
    def may_see_nothing(self) -> bool:
        """Whether a tile of queries may have no block to visit."""
        left, right = self.problem.window
        is_cut = left is not None or (right or 0) < 0 or self.blueprint.splits > 1
        return is_cut or self.problem.has("offset") or self._has_lengths or bool(self.vector_masks)

    @property
    def has_equal_tiles(self) -> bool:
        is_regular = self.problem.window == UNLIMITED or self.tiles(self.rows) == 1
        return is_regular and not (self._has_lengths or self.vector_masks)

    @property
    def _has_lengths(self) -> bool:
        return self.problem.has("query_lengths") or self.problem.has("key_lengths")

    @property
    def _has_ends(self) -> bool:
        """Whether a length, or the end of an array, may cut through a tile."""
        is_ragged = self.extent(self.columns) % self.block(self.columns) != 0
        return is_ragged or self._has_lengths or self.clips_rows

    @property
    def draws_tickets(self) -> bool:
        is_balanced = self.has_equal_tiles or self.blocks == self.work_tiles
        return self.spec.adds_dq or not (is_balanced or self.device.is_interpreted)

    @property
    def overlaps_softmax(self) -> bool:
        """Whether a forward step can hold the last block's P and V beside this one's S and V."""
        registers = (
            self.accumulator_registers + math.prod(self.warpgroup_tile) // WARPGROUP_THREADS // 2
        )
        fits = registers <= _OVERLAP_REGISTERS and self.blueprint.pipeline_depth > 1
        return fits and not self.problem.mask  # A mask object's arithmetic may be of any length.

    @cached_property
    def moved_by_threads(self) -> tuple[str, ...]:
        """Of the query and the output, those whose packed rows TMA could get only from a copy."""
        problem, arrays = self.problem, {"query": self.problem.axes("query")}
        if self.queries == "t" or problem.sizes["t"] == 1 or self.device.is_interpreted:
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

    @property
    def zeroed_tail(self) -> tuple[str, ...]:
        """What is summed over the keys, if it may hold anything past their length."""
        has_tail = self.problem.has("key_lengths") and not self.spec.holds_keys
        return self.spec.reread if has_tail else ()

    @cached_property
    def operands(self) -> dict[str, Array]:
        problem = self.problem
        arrays = {role: self._heads(problem.axes(role)) for role in self.spec.operands}
        arrays |= {role: self._per_logit(role) for role in PER_LOGIT if problem.has(role)}
        for role in filter(problem.has, SCALARS):
            view = self.stacked(problem.axes(role))
            arrays[role] = Array(view, tuple(map(self.extent, view)), problem.operand(role).dtype)
        if self.spec is not FORWARD:
            axes = "".join(map(problem.axes, ("cotangent", "lse_cotangent", "out", "row_max")))
            arrays["statistics"] = self._vectors((*self.stacked(axes), FIELD, "t"), "float32")
        if masks := self.vector_masks:
            stack = self.stacked("".join(map(problem.axes, masks)))
            shape = *map(self.extent, stack), self.tiles(self.rows), len(Blocks._fields)
            arrays["ranges"] = Array((*stack, TILE, FIELD), shape, "int32")
        return arrays

    @cached_property
    def vector_masks(self) -> tuple[str, ...]:
        """Those that vary along one side. XLA finds the blocks that they leave visible."""
        masks = filter(self.problem.has, ("keep", "query_segments", "key_segments"))
        return tuple(role for role in masks if len(self.sides(self._per_logit(role).view)) == 1)

    @cached_property
    def results(self) -> dict[str, Array]:
        """A result that XLA has yet to sum or merge is f32, with those axes first."""
        split, results = (SPLIT,) if self.blueprint.splits > 1 else (), {}
        dtypes = self.problem.result_dtypes
        for (name, axes), dtype in zip(self.accumulated.items(), dtypes, strict=False):
            partial = (*split, *(c for c in self.grid_axes if c not in axes))
            own = self.per_logit_view(axes) if name == "dbias" else self.heads_view(axes)
            results[name] = self._result(name, (*partial, *own), "float32" if partial else dtype)
        if self.spec is FORWARD:
            per_query = self._vectors((*split, *self.stack, self.queries), "float32")
            results |= {"row_max": per_query, "log_row_sum": per_query}
        if self.problem.has_remainder:
            results["remainder"] = results["out"]
        if self.spec.adds_dq:
            results["dq"] = self._clipped(
                self.heads_view(self.problem.signature.outputs[2]), "float32"
            )
        return results

    def accumulator_shape(self, name: str) -> tuple[int, int]:
        if name == "dbias":
            return self.warpgroup_tile
        return SM90.mma_m, self.width(self.heads_view(self.accumulated[name]))

    def reused_operand(self, name: str, dtype: str) -> str | None:
        """The row operand through whose buffer a result leaves, which saves shared memory."""
        role = self.spec.rows[self.spec.results.index(name)]
        width = self.width(self.heads_view(self.problem.axes(role)))
        is_alike = dtype == self.problem.dtype and width == self.accumulator_shape(name)[1]
        return role if is_alike and name != "dbias" else None

    @cached_property
    def subtiles(self) -> dict[str, Buffer]:
        """For each other matrix of results, what one copy stores."""
        subtiles = {}
        for name in self.spec.results:
            dtype, (rows, columns) = self.results[name].dtype, self.accumulator_shape(name)
            if not (self.reused_operand(name, dtype) or self.spec is DBIAS_PER_KEY):
                swizzle = mosaic.widest_swizzle(columns * ITEMSIZE[dtype])
                subtiles[name] = Buffer((rows, swizzle // ITEMSIZE[dtype]), dtype, swizzle)
        return subtiles

    @property
    def dq_halves(self) -> int:
        return self.extent(self.stack) * self.tiles("t") * self.consumers

    @property
    def dq_buffers(self) -> list[tuple[int, Buffer]]:
        """The stages of dS^T, and the subtiles in which the consumers' parts of dQ leave."""
        swizzle, blueprint = mosaic.SWIZZLE_BYTES[0], self.blueprint
        ds = Buffer((blueprint.block_keys, blueprint.block_queries), self.problem.dtype, swizzle)
        dq = Buffer((DQ_PART, swizzle // ITEMSIZE["float32"]), "float32", swizzle)
        return [(2, ds), (self.consumers * DQ_PART // dq.shape[1], dq)]

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """The operands that TMA copies. Threads load the rest themselves."""
        buffers = {}
        for role, array in self.operands.items():
            view, sides = array.view, self.sides(array.view)
            blocks = tuple(map(self.block, sides))
            if role in self.spec.operands:
                rows = array.shape[view.index(sides[0])]
                is_ragged = rows > mosaic.SWIZZLE_ROWS and rows % mosaic.SWIZZLE_ROWS != 0
                shape = *blocks, self.width(view)
                buffers[role] = Buffer(shape, array.dtype, self.swizzle(view), is_ragged)
            elif len(sides) == 2:
                buffers[role] = Buffer(blocks, array.dtype, self._tile_swizzle(array.dtype))
            elif sides == (self.columns,):
                shape = (len(STATISTICS), *blocks) if FIELD in view else blocks
                buffers[role] = Buffer(shape, array.dtype)
        return buffers

    @cached_property
    def auxiliary(self) -> tuple[str, ...]:
        """The masks, the bias and the statistics that change at each step."""
        return tuple(role for role in self.buffers if role not in self.spec.operands)

    @cached_property
    def pipelines(self) -> Pipelines:
        """In the order that a step needs them. The row operands' is filled once a tile."""
        spec, depth = self.spec, self.blueprint.pipeline_depth
        resident, for_s, for_dp = spec.rows, spec.columns[:1], spec.columns[1:]
        if spec is DBIAS:  # Each step is another head's, so nothing stays.
            resident, for_s, for_dp = (), for_s + resident[:1], for_dp + resident[1:]
        every = {for_s: depth, resident: 1 + self.blueprint.persistent}
        every[self.auxiliary] = min(depth, _AUXILIARY_STAGES)
        stages = {roles: count for roles, count in every.items() if roles} | {for_dp: depth}
        # What a step releases early can do with one stage fewer.
        is_early, limit = for_dp[0] not in spec.reread, self.device.arch.shared_memory_bytes
        if is_early and depth > 1 and self._bytes(stages) > limit:
            stages[for_dp] -= 1
        return stages

    @property
    def shared_memory_bytes(self) -> int:
        return self._bytes(self.pipelines)

    @property
    def accumulator_registers(self) -> int:
        """For the results, S and, where it is needed, dP."""
        shapes = [self.warpgroup_tile] * len(self.spec.rows)
        shapes += map(self.accumulator_shape, self.spec.results)
        return sum(map(math.prod, shapes)) // WARPGROUP_THREADS

    def _bytes(self, pipelines: Pipelines) -> int:
        sizes = [n * self.buffers[role].nbytes for roles, n in pipelines.items() for role in roles]
        sizes += (self.consumers * mosaic.STORE_STAGES * x.nbytes for x in self.subtiles.values())
        if self.spec in (FORWARD, DBIAS_PER_KEY):
            sizes.append(mosaic.EXCHANGE_BYTES)
        if self.spec.adds_dq:
            sizes += (count * buffer.nbytes for count, buffer in self.dq_buffers)
        if self.spec.adds_dq or self.blueprint.persistent:
            sizes.append(mosaic.TICKET_BYTES)
        return mosaic.shared_memory_bytes(sizes)

    def _heads(self, axes: str) -> Array:
        view = self.heads_view(axes)
        return self._like_heads(view, self.problem.dtype)

    def _like_heads(self, view: View, dtype: str) -> Array:
        swizzle = self.swizzle(view)
        any_rows = self.width(view) * ITEMSIZE[dtype] == swizzle and not self.device.is_interpreted
        return self.tiled(view, dtype, swizzle, any_rows=any_rows)

    def slice_of(self, role: str) -> Slice | None:
        """In the operand's view, if the kernel reads it out of a larger array."""
        problem, array = self.problem, self.operands[role]
        part = problem.slice_of(problem.roles.index(role))
        part = part and part.in_view(problem.axes(role), array.view)
        if role in self.moved_by_threads:
            return None
        if not part or self.device.is_interpreted or part.shape != array.shape:
            return None
        (side,), swizzle = self.sides(array.view), self.swizzle(array.view)
        at, itemsize = array.view.index(side), ITEMSIZE[array.dtype]
        whole = part.whole[at], part.whole[-1]
        # A tile that overhangs must read zeros, which come only after the whole array.
        tiles = {at: self.block(side), -1: self.width(array.view)}
        is_readable = (
            mosaic.swizzled_extents(
                *whole, itemsize, swizzle, any_rows=self.buffers[role].has_ragged_rows
            )
            == whole
            and part.starts[at] % mosaic.SWIZZLE_ROWS == part.starts[-1] * itemsize % swizzle == 0
            and all(
                part.shape[x] % n == 0 or part.box[x].stop == part.whole[x]
                for x, n in tiles.items()
            )
            and max(part.whole) <= MAX_EXTENT
        )
        return part if is_readable else None

    def _per_logit(self, role: str) -> Array:
        view = self.per_logit_view(self.problem.axes(role))
        if len(self.sides(view)) == 1:
            return self._vectors(view, "float32" if role == "bias" else "int32")
        dtype = self.problem.operand(role).dtype.replace("bool", "int8")
        return self.tiled(view, dtype, self._tile_swizzle(dtype))

    def _tile_swizzle(self, dtype: str) -> int:
        """The widest that needs no padding, and that divides a warpgroup's keys."""
        keys = math.gcd(self.extent("s"), self.warpgroup_tile[not self.spec.holds_keys])
        return mosaic.widest_swizzle(keys * ITEMSIZE[dtype])

    def _vectors(self, view: View, dtype: str) -> Array:
        """Whole blocks, since threads load and store with no bounds check."""
        *outer, side = view
        return Array(view, (*map(self.size, outer), self.tiles(side) * self.block(side)), dtype)

    def _result(self, name: str, view: View, dtype: str) -> Array:
        if self.spec is DBIAS_PER_KEY:
            return self._vectors(view, "float32")
        if self.reused_operand(name, dtype):
            return self._like_heads(view, dtype)
        return self._clipped(view, dtype)

    def _clipped(self, view: View, dtype: str) -> Array:
        """One that TMA stores from an untiled buffer, so that only its rows need padding."""
        shape = list(map(self.size, view))
        shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype])
        return Array(view, tuple(shape), dtype)

    def size(self, axis: str) -> int:
        own = {SPLIT: self.blueprint.splits, FIELD: len(STATISTICS)}
        return own[axis] if axis in own else self.extent(axis)
