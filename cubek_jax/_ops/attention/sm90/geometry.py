"""What a blueprint implies for an attention kernel, and whether it is legal."""

import math
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import SM90, VECTOR_BYTES, WARPGROUP_THREADS, Arch, Device, mosaic
from cubek_jax._core import ITEMSIZE, MAX_EXTENT, View, ceil_div, require, require_one_of, round_up
from cubek_jax._ops.attention.band import UNLIMITED, Blocks
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm90.arrays import (
    FIELD,
    PER_LOGIT,
    SCALARS,
    SPLIT,
    TILE,
    Array,
    Arrays,
    head_width,
    widest_swizzle,
)
from cubek_jax._ops.attention.sm90.specs import DBIAS, DBIAS_PER_KEY, FORWARD

ROWS = (64, 128)
COLUMNS = (64, 128, 256)
STATISTICS = ("row_max", "log2_row_sum", "delta")  # What the backward pass knows of each query.

_AUXILIARY_STAGES = 2
_L2_SHARE_BYTES = 20 * 2**20  # guessed: what the column operands can count on, of 50 MB


@dataclass(frozen=True)
class Buffer:
    """One stage of shared memory. One with a swizzle is tiled, as wgmma needs."""

    shape: tuple[int, ...]
    dtype: str
    swizzle: int | None = None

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
        columns = self.tiles(self.columns) if self.spec is DBIAS else 1
        return self.extent(self.grid_axes) * self.tiles(self.rows) * columns * self.blueprint.splits

    @cached_property
    def heads_in_flight(self) -> int:
        """How many matrices of logits the grid interleaves. It divides their count."""
        count = self.extent(self.grid_axes)
        streamed = sum(self.problem.operand(role).nbytes for role in self.spec.columns)
        most = max(1, min(count, _L2_SHARE_BYTES * count // streamed))
        return 1 if self.spec is DBIAS else max(n for n in range(1, most + 1) if count % n == 0)

    @property
    def splits_columns(self) -> bool:
        """Splits take whole repeats where there are enough, and else parts of each loop."""
        return self.blueprint.splits > self.extent(self.repeated)

    @property
    def clips_rows(self) -> bool:
        """Rows past the array's end need no mask, since nothing is stored for them."""
        return self.problem.has("key_lengths" if self.spec.holds_keys else "query_lengths")

    @property
    def has_band(self) -> bool:
        problem = self.problem
        has_lengths = problem.has("query_lengths") or problem.has("key_lengths")
        is_ragged = self.extent(self.columns) % self.block(self.columns) != 0
        return problem.window != UNLIMITED or has_lengths or is_ragged

    @property
    def masks_every_block(self) -> bool:
        problem = self.problem
        return bool(problem.mask) or (problem.has("keep") and "keep" not in self.vector_masks)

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
                swizzle = widest_swizzle(columns * ITEMSIZE[dtype])
                subtiles[name] = Buffer((rows, swizzle // ITEMSIZE[dtype]), dtype, swizzle)
        return subtiles

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """The operands that TMA copies. Threads load the rest themselves."""
        buffers = {}
        for role, array in self.operands.items():
            view, sides = array.view, self.sides(array.view)
            blocks = tuple(map(self.block, sides))
            if role in self.spec.operands:
                buffers[role] = Buffer((*blocks, self.width(view)), array.dtype, self.swizzle(view))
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
        """In the order that a step needs them. The row operands' is filled only once."""
        spec, depth = self.spec, self.blueprint.pipeline_depth
        resident, for_s, for_dp = spec.rows, spec.columns[:1], spec.columns[1:]
        if spec is DBIAS:  # Each step is another head's, so nothing stays.
            resident, for_s, for_dp = (), for_s + resident[:1], for_dp + resident[1:]
        every = {for_s: depth, resident: 1, self.auxiliary: min(depth, _AUXILIARY_STAGES)}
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
        return mosaic.shared_memory_bytes(sizes)

    def _heads(self, axes: str) -> Array:
        view = self.heads_view(axes)
        return self.tiled(view, self.problem.dtype, self.swizzle(view))

    def _per_logit(self, role: str) -> Array:
        view = self.per_logit_view(self.problem.axes(role))
        if len(self.sides(view)) == 1:
            return self._vectors(view, "float32" if role == "bias" else "int32")
        dtype = self.problem.operand(role).dtype.replace("bool", "int8")
        return self.tiled(view, dtype, self._tile_swizzle(dtype))

    def _tile_swizzle(self, dtype: str) -> int:
        """The widest that needs no padding, and that divides a warpgroup's keys."""
        keys = math.gcd(self.extent("s"), self.warpgroup_tile[not self.spec.holds_keys])
        return widest_swizzle(keys * ITEMSIZE[dtype])

    def _vectors(self, view: View, dtype: str) -> Array:
        """Whole blocks, since threads load and store with no bounds check."""
        *outer, side = view
        return Array(view, (*map(self.size, outer), self.tiles(side) * self.block(side)), dtype)

    def _result(self, name: str, view: View, dtype: str) -> Array:
        if self.spec is DBIAS_PER_KEY:
            return self._vectors(view, "float32")
        shape = list(map(self.size, view))
        if self.reused_operand(name, dtype):
            return self.tiled(view, dtype, self.swizzle(view))
        shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype])
        return Array(view, tuple(shape), dtype)

    def size(self, axis: str) -> int:
        own = {SPLIT: self.blueprint.splits, FIELD: len(STATISTICS)}
        return own[axis] if axis in own else self.extent(axis)


def sums_keys_and_values_together(problem: AttentionProblem, arch: Arch) -> bool:
    """Whether dK and dV both fit in registers, beside the narrowest S and dP."""
    if problem.why_no_kernel():
        return True
    columns = sum(head_width(problem.sizes[dim]) for dim in "de") + 2 * COLUMNS[0]
    return arch.mma_m * columns // WARPGROUP_THREADS <= arch.max_accumulator_registers


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    geometry, depth = Geometry(problem, blueprint, device), blueprint.pipeline_depth
    sides = ("block_queries", blueprint.block_queries), ("block_keys", blueprint.block_keys)
    rows, columns = sides[::-1] if geometry.spec.holds_keys else sides
    require_one_of(*rows, ROWS)
    require_one_of(*columns, COLUMNS)
    used, limit = geometry.accumulator_registers, device.arch.max_accumulator_registers
    cause = f"the accumulators would take {used} registers a thread"
    require(used <= limit, *columns, f"{cause}, and the limit is {limit}")
    limit = mosaic.MAX_PIPELINE_DEPTH
    require(depth <= limit, "pipeline_depth", depth, f"the limit is {limit}")
    used, limit = geometry.shared_memory_bytes, device.arch.shared_memory_bytes
    cause = f"with {rows[0]}={rows[1]} and {columns[0]}={columns[1]} it takes {used} bytes"
    cause += f" of shared memory, and the limit is {limit}"
    require(used <= limit, "pipeline_depth", depth, cause)
    cause = f"it makes {geometry.blocks} blocks, and the limit is {MAX_EXTENT}"
    require(geometry.blocks <= MAX_EXTENT, "splits", blueprint.splits, cause)
