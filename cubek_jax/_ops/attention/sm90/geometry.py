"""What a blueprint implies for an attention kernel, and whether it is legal."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cubek_jax._arch import budgets
from cubek_jax._arch.device import MAX_EXTENT, VECTOR_BYTES, WARPGROUP_THREADS, Device
from cubek_jax._core.arithmetic import ceil_div, round_up
from cubek_jax._core.dtypes import ITEMSIZE
from cubek_jax._core.signature import View
from cubek_jax._core.validation import require, require_one_of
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

ROWS = (64, 128)
COLUMNS = (64, 128, 256)
STATISTICS = ("top", "log2_total", "delta")
RANGE_FIELDS = 4  # Those of `band.Blocks`.

_SIDE_DEPTH = 2
_L2_SHARE_BYTES = 20 * 2**20  # guessed: what the walked factors can count on, of 50 MB


@dataclass(frozen=True)
class Buffer:
    """One slot of shared memory. One with a swizzle is tiled, as wgmma needs."""

    shape: tuple[int, ...]
    dtype: str
    swizzle: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Stream:
    """Operands that arrive together, through one ring."""

    depth: int
    operands: tuple[str, ...]


@dataclass(frozen=True)
class Geometry(Arrays):
    blueprint: AttentionBlueprint
    device: Device

    def block(self, side: str) -> int:
        return self.blueprint.block_keys if side == "s" else self.blueprint.block_queries

    def tiles(self, side: str) -> int:
        return ceil_div(self.extent(side), self.block(side))

    @property
    def warpgroups(self) -> int:
        return self.block(self.rows) // budgets.WGMMA_M

    @property
    def share(self) -> tuple[int, int]:
        """The logits that one warpgroup has in one step."""
        return budgets.WGMMA_M, self.block(self.columns)

    @property
    def blocks(self) -> int:
        columns = self.tiles(self.columns) if self.writes_logits else 1
        return self.extent(self.grid_axes) * self.tiles(self.rows) * columns * self.blueprint.splits

    @cached_property
    def heads_in_flight(self) -> int:
        """How many matrices of logits the grid interleaves. It divides their count."""
        count = self.extent(self.grid_axes)
        walked = sum(self.problem.operand(role).nbytes for role in self.column_factors)
        most = max(1, min(count, _L2_SHARE_BYTES * count // walked))
        return 1 if self.writes_logits else max(n for n in range(1, most + 1) if count % n == 0)

    @property
    def splits_columns(self) -> bool:
        """Splits take whole repeats where there are enough, and else parts of each walk."""
        return self.blueprint.splits > self.extent(self.repeated)

    @property
    def clips_rows(self) -> bool:
        """Rows past the array's end need no mask, since nothing is stored for them."""
        return self.problem.has("key_lengths" if self.holds_keys else "query_lengths")

    @property
    def has_band(self) -> bool:
        problem = self.problem
        has_lengths = problem.has("query_lengths") or problem.has("key_lengths")
        is_ragged = self.extent(self.columns) % self.block(self.columns) != 0
        return problem.window != (None, None) or has_lengths or is_ragged

    @property
    def masks_every_block(self) -> bool:
        problem = self.problem
        return bool(problem.mask) or (problem.has("keep") and "keep" not in self.vector_masks)

    @property
    def cleared_factor(self) -> str | None:
        """The one that is summed over keys, where it may hold anything past their length."""
        if not self.problem.has("key_lengths") or self.holds_keys or self.writes_logits:
            return None
        return "value" if self.is_forward else "key"

    @cached_property
    def operands(self) -> dict[str, Array]:
        problem = self.problem
        factors = (*self.row_factors, *self.column_factors)
        arrays = {role: self._factor(problem.axes(role)) for role in factors}
        arrays |= {role: self._per_logit(role) for role in PER_LOGIT if problem.has(role)}
        for role in filter(problem.has, SCALARS):
            view = self.stacked(problem.axes(role))
            arrays[role] = Array(view, tuple(map(self.extent, view)), problem.operand(role).dtype)
        if not self.is_forward:
            axes = "".join(map(problem.axes, ("cotangent", "lse_cotangent", "out", "top")))
            arrays["statistics"] = self._vectors((*self.stacked(axes), FIELD, "t"), "float32")
        if masks := self.vector_masks:
            stack = self.stacked("".join(map(problem.axes, masks)))
            shape = *map(self.extent, stack), self.tiles(self.rows), RANGE_FIELDS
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
        split = (SPLIT,) * (self.blueprint.splits > 1)
        results = {}
        for (name, axes), dtype in zip(
            self.products.items(), self.problem.result_dtypes, strict=False
        ):
            partial = (*split, *(c for c in self.grid_axes if c not in axes))
            own = self.per_logit_view(axes) if name == "bias" else self.heads_view(axes)
            results[name] = self._result(name, (*partial, *own), "float32" if partial else dtype)
        if self.is_forward:
            per_query = self._vectors((*split, *self.stack, self.queries), "float32")
            results |= {"top": per_query, "log_total": per_query}
        if self.problem.has_remainder:
            results["remainder"] = results["out"]
        return results

    def product_width(self, name: str) -> int:
        """The columns of its accumulator."""
        axes = self.products[name]
        return self.share[1] if name == "bias" else self.width(self.heads_view(axes))

    def reused_factor(self, name: str, dtype: str) -> str | None:
        """The factor through whose buffer a result leaves, which saves shared memory."""
        factor = name if name in self.row_factors else self.row_factors[0]
        width = self.width(self.heads_view(self.problem.axes(factor)))
        is_alike = dtype == self.problem.dtype and width == self.product_width(name)
        return factor if is_alike and name != "bias" else None

    @cached_property
    def staging(self) -> dict[str, Buffer]:
        """For each other matrix of results, the piece that one copy stores."""
        pieces = {}
        for name in self.products:
            dtype = self.results[name].dtype
            if not (self.reused_factor(name, dtype) or (name == "bias" and self.holds_keys)):
                swizzle = widest_swizzle(self.product_width(name) * ITEMSIZE[dtype])
                pieces[name] = Buffer((budgets.WGMMA_M, swizzle // ITEMSIZE[dtype]), dtype, swizzle)
        return pieces

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """The operands that TMA copies. Threads load the rest themselves."""
        buffers = {}
        for role, array in self.operands.items():
            view, sides = array.view, self.sides(array.view)
            blocks = tuple(map(self.block, sides))
            if role in (*self.row_factors, *self.column_factors):
                buffers[role] = Buffer((*blocks, self.width(view)), array.dtype, self.swizzle(view))
            elif len(sides) == 2:
                buffers[role] = Buffer(blocks, array.dtype, self._tile_swizzle(array.dtype))
            elif sides == (self.columns,):
                buffers[role] = Buffer((len(STATISTICS),) * (FIELD in view) + blocks, array.dtype)
        return buffers

    @cached_property
    def streams(self) -> dict[str, Stream]:
        """The loader fills "held" once, and the others at each step."""
        depth = self.blueprint.pipeline_depth
        first, second = self.column_factors[:1], self.column_factors[1:]
        held, side = self.row_factors, tuple(r for r in self.buffers if self._is_side(r))
        if self.writes_logits:
            held, first, second = (), first + held[:1], second + held[1:]
        streams = {
            "held": Stream(1, held),
            "first": Stream(depth, first),
            "side": Stream(min(depth, _SIDE_DEPTH), side),
            "second": Stream(depth, second),
        }
        # Where a step is done with the second factor early, it can do with one slot fewer.
        is_early = not set(self.products) & {"out", "value"}
        if is_early and depth > 1 and self._bytes(streams) > self.device.shared_memory_bytes:
            streams["second"] = replace(streams["second"], depth=depth - 1)
        return {name: stream for name, stream in streams.items() if stream.operands}

    @property
    def shared_memory_bytes(self) -> int:
        return self._bytes(self.streams)

    @property
    def accumulator_registers(self) -> int:
        """The products, the logits and, where it is needed, the gradient of the weights."""
        rows, columns = self.share
        widths = sum(map(self.product_width, self.products)) + columns * len(self.row_factors)
        return rows * widths // WARPGROUP_THREADS

    def _bytes(self, streams: dict[str, Stream]) -> int:
        def sizes() -> Iterator[int]:
            for stream in streams.values():
                yield from (stream.depth * self.buffers[role].nbytes for role in stream.operands)
            for piece in self.staging.values():
                yield self.warpgroups * budgets.STORE_SLOTS * piece.nbytes
            if self.is_forward or (self.holds_keys and "bias" in self.products):
                yield budgets.EXCHANGE_BYTES

        return budgets.shared_memory_bytes(sizes())

    def _is_side(self, role: str) -> bool:
        return role not in (*self.row_factors, *self.column_factors)

    def _factor(self, axes: str) -> Array:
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
        keys = math.gcd(self.extent("s"), self.share[not self.holds_keys])
        return widest_swizzle(keys * ITEMSIZE[dtype])

    def _vectors(self, view: View, dtype: str) -> Array:
        """Whole blocks, since threads load and store with no bounds check."""
        *outer, side = view
        return Array(view, (*map(self.size, outer), self.tiles(side) * self.block(side)), dtype)

    def _result(self, name: str, view: View, dtype: str) -> Array:
        if name == "bias" and self.holds_keys:
            return self._vectors(view, "float32")
        shape = list(map(self.size, view))
        if self.reused_factor(name, dtype):
            return self.tiled(view, dtype, self.swizzle(view))
        shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype])
        return Array(view, tuple(shape), dtype)

    def size(self, axis: str) -> int:
        own = {SPLIT: self.blueprint.splits, FIELD: len(STATISTICS)}
        return own[axis] if axis in own else self.extent(axis)


def sums_keys_and_values_together(problem: AttentionProblem) -> bool:
    """Whether both gradients fit in registers, beside two of the narrowest tiles of logits."""
    if problem.why_no_kernel():
        return True
    columns = sum(head_width(problem.sizes[dim]) for dim in "de") + 2 * COLUMNS[0]
    return budgets.WGMMA_M * columns // WARPGROUP_THREADS <= budgets.MAX_ACCUMULATOR_REGISTERS


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    geometry = Geometry(problem, blueprint, device)
    held, walked = ("block_queries", "block_keys")[:: -1 if geometry.holds_keys else 1]
    rows, columns, depth = (
        getattr(blueprint, held),
        getattr(blueprint, walked),
        blueprint.pipeline_depth,
    )
    require_one_of(held, rows, ROWS)
    require_one_of(walked, columns, COLUMNS)
    require(
        geometry.accumulator_registers <= budgets.MAX_ACCUMULATOR_REGISTERS,
        walked,
        columns,
        f"the accumulators would take {geometry.accumulator_registers} registers a thread, and "
        f"the limit is {budgets.MAX_ACCUMULATOR_REGISTERS}",
    )
    limit = budgets.MAX_PIPELINE_DEPTH
    require(depth <= limit, "pipeline_depth", depth, f"the limit is {limit}")
    require(
        geometry.shared_memory_bytes <= device.shared_memory_bytes,
        "pipeline_depth",
        depth,
        f"with {held}={rows} and {walked}={columns} it takes "
        f"{geometry.shared_memory_bytes} bytes of shared memory, and the limit is "
        f"{device.shared_memory_bytes}",
    )
    require(
        geometry.blocks <= MAX_EXTENT,
        "splits",
        blueprint.splits,
        f"it makes {geometry.blocks} blocks, and the limit is {MAX_EXTENT}",
    )
