"""This module views arrays as rows along one axis, and derives a blueprint's tile and grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cubek_jax._arch import VECTOR_BYTES, WARPGROUP_THREADS, ThreadTile
from cubek_jax._arch.mosaic import MAX_EXCHANGED_VECTOR
from cubek_jax._arch.thread_tile import ThreadTileBuilder, require_launchable, widest_vector
from cubek_jax._core import MAX_EXTENT, View, ceil_div, extent, fold_axes, require
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint

MAX_SPLITS = 8192
LIGHT_ELEMENTS = 32  # If a thread holds more, fewer blocks share an SM.
_MAX_HELD_REGISTERS = 128
_LINE_LANES = 8  # Eight 16-byte loads side by side fill a cache line.
_PARALLEL_ROWS = 4  # Four rows' f32 results make one 16-byte store.
_MAX_THREAD_ELEMENTS = 32  # This applies with several rows per worker, whose state takes room.


@dataclass(frozen=True)
class Rows:
    """Views arrays as rows along `view[axis]`, never the first. An operand may lack any axis."""

    view: View
    extents: tuple[int, ...]
    axis: int
    operands: tuple[View, ...]
    itemsize: int  # This is the widest of the arrays that are read or written row by row.

    @classmethod
    def along(
        cls, row: str, axes: str, inputs: Sequence[str], sizes: Mapping[str, int], itemsize: int
    ) -> Self:
        """Makes rows along the letters `row`, which are adjacent in `axes`."""
        ordered = ["".join(c for c in axes if c in own) for own in inputs]
        view, folded, *operands = fold_axes([axes, row, *ordered], sizes)
        # If there is no row axis, or no axis before it, an axis of size 1 is added.
        view = view if folded else (*view, "")
        axis = view.index(folded[0]) if folded else len(view) - 1
        view, axis = (view, axis) if axis else (("", *view), 1)
        return cls(
            view, tuple(extent(each, sizes) for each in view), axis, tuple(operands), itemsize
        )

    @property
    def length(self) -> int:
        return self.extents[self.axis]

    @property
    def is_contiguous(self) -> bool:
        return self.axis == len(self.view) - 1

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.view)) if axis != self.axis]

    def axes_of(self, operand: int) -> list[int]:
        return [self.view.index(axis) for axis in self.operands[operand]]


@dataclass(frozen=True)
class Pass:
    """A pass is one kernel launch over `rows`."""

    rows: Rows
    blueprint: ReduceBlueprint

    @property
    def grid(self) -> list[int]:
        return [self.blueprint.splits, *(self.tile.whole_tiles[axis] for axis in self.rows.kept)]

    @property
    def partial_shape(self) -> tuple[int, ...]:
        """Returns the shape of the partial results: one value for each split of each row."""
        return self.blueprint.splits, *(self.rows.extents[axis] for axis in self.rows.kept)

    @property
    def tiles(self) -> int:
        """Counts the tiles that cover one row."""
        return ceil_div(self.rows.length, self.tile.shape[self.rows.axis])

    @cached_property
    def reads_flat_rows(self) -> bool:
        """Says whether each long, misaligned row gets a block, which vectorises its middle."""
        rows, nbytes = self.rows, self.rows.length * self.rows.itemsize
        return (
            self.blueprint.routine == "cube"
            and self._rows_per_worker == 1
            and len(rows.extents) == 2
            and nbytes % VECTOR_BYTES != 0
            and nbytes > (WARPGROUP_THREADS + 2) * VECTOR_BYTES
            and math.prod(rows.extents) <= MAX_EXTENT
        )

    @cached_property
    def tile(self) -> ThreadTile:
        rows, routine, loads = self.rows, self.blueprint.routine, self.blueprint.loads
        axis, kept = rows.axis, rows.kept[::-1]
        if self.reads_flat_rows:
            vector = VECTOR_BYTES // rows.itemsize
            shortest_middle = (rows.length // vector - 1) * vector
            builder = ThreadTileBuilder((rows.extents[0], shortest_middle), vector, loads)
            return builder.lanes(axis).warps(axis).repeats(axis).build()
        vector = widest_vector(rows.extents[-1], [rows.itemsize])
        if routine == "cube" and not rows.is_contiguous:
            vector = min(vector, MAX_EXCHANGED_VECTOR)
        if (run := self._rows_per_worker) > 1:
            loads = max(1, min(loads, _MAX_THREAD_ELEMENTS // (run * vector)))
        builder = ThreadTileBuilder(rows.extents, vector, loads).run(kept[0], run)
        if routine != "unit":
            if not rows.is_contiguous:
                builder.lanes(kept[0], at_most=_LINE_LANES)
            builder.lanes(axis)
        if routine == "cube":
            builder.warps(axis)
        return builder.lanes(*kept).warps(*kept).repeats(axis, *kept).build()

    @property
    def room(self) -> int:
        """Counts the registers that a thread has for rows. Strided or narrow loads leave fewer."""
        is_plain = self.rows.is_contiguous and self.tile.vector * self.rows.itemsize == VECTOR_BYTES
        return _MAX_HELD_REGISTERS if is_plain else _MAX_HELD_REGISTERS // 2

    def validate(self) -> None:
        splits = self.blueprint.splits
        require(splits <= MAX_SPLITS, "splits", splits, f"the limit is {MAX_SPLITS}")
        require_launchable(self.blueprint.loads, math.prod(self.grid))

    @property
    def _rows_per_worker(self) -> int:
        if not (self.blueprint.parallel_output_vectorization and self.rows.is_contiguous):
            return 1
        return min(_PARALLEL_ROWS, 2 ** (self.rows.extents[-2].bit_length() - 1))
