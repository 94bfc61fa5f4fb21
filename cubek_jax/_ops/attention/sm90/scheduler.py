"""Which rows a thread block takes, and the one loop over the blocks of columns that they see.

This is where `is_causal`, a window, lengths and segment ids save work: a block of columns that is
wholly hidden is never visited. `ScoreTile.mask` hides the rest, in the blocks on the diagonal.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import indexing, launch
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.band import Band, Blocks, overlap
from cubek_jax._ops.attention.definitions import Extremes
from cubek_jax._ops.attention.sm90.arrays import SCALARS, SPLIT
from cubek_jax._ops.attention.sm90.geometry import Geometry
from cubek_jax._ops.attention.sm90.specs import DBIAS

type Vectors = Mapping[str, jax.Array]


class WorkTile(NamedTuple):
    """One tile of rows, in one matrix of scores."""

    position: Position  # An element along each letter of the stack, and the tile along the rows.
    scalars: Mapping[str, jax.Array]
    band: Band
    blocks: Blocks


class Block(NamedTuple):
    """One step of the main loop."""

    work: WorkTile
    number: Index  # Along the columns.
    step: Index  # How many the pipelines have carried before it.
    row_vectors: Vectors


class Scheduler(Part):
    geometry: Geometry
    operands: Mapping[str, Ref]  # In device memory.

    def locate(self) -> Position:
        """Longest loops first, among as many heads at a time as L2 can serve."""
        geometry = self.geometry
        sizes = {c: geometry.extent(c) for c in geometry.grid_axes}
        if geometry.spec is DBIAS:
            sizes["s"] = geometry.tiles("s")
        tiles, splits = geometry.tiles(geometry.rows), geometry.blueprint.splits
        together = geometry.heads_in_flight
        grid = geometry.blocks // (tiles * together * splits), tiles, together, splits
        group, tile, member, split = indexing.unravel(lax.axis_index(launch.BLOCK), grid)
        if geometry.problem.window.right is not None and not geometry.spec.holds_keys:
            tile = tiles - 1 - tile  # Under a causal mask, the last queries see the most keys.
        stack = indexing.locate(group * together + member, sizes)
        return stack | {geometry.rows: tile, SPLIT: split}

    def for_each_block[C](
        self,
        position: Position,
        visit: Callable[[Block, C], C],
        carry: C,
        begin: Callable[[WorkTile], Vectors] = lambda work: {},
    ) -> C:
        """Passes `carry` through `visit`, for each block that the rows at `position` see.

        Where matrices share their rows, as grouped heads share keys, it goes through each of them.
        `begin` runs before each, and gives its blocks' `row_vectors`.
        """
        geometry, splits = self.geometry, self.geometry.blueprint.splits
        sizes = {c: geometry.extent(c) for c in geometry.repeated}

        def matrix(repeat: Index, state: tuple[Index, C]) -> tuple[Index, C]:
            work = self._work_tile(position | indexing.locate(repeat, sizes))
            vectors = begin(work)

            def block(number: Index, state: tuple[Index, C]) -> tuple[Index, C]:
                step, carry = state
                return step + 1, visit(Block(work, number, step, vectors), carry)

            return lax.fori_loop(work.blocks.start, work.blocks.stop, block, state)

        if not sizes:
            return matrix(0, (jnp.int32(0), carry))[1]
        first, count = 0, geometry.extent(geometry.repeated)
        if not geometry.splits_columns:
            first, count = indexing.split_range(count, splits, position[SPLIT])
        return lax.fori_loop(first, first + count, matrix, (jnp.int32(0), carry))[1]

    def scalars(self, position: Position) -> dict[str, jax.Array]:
        present = (role for role in SCALARS if role in self.operands)
        return {role: self.operands[role][self.stacked(role, position) or ...] for role in present}

    def stacked(self, role: str, position: Position) -> tuple[Index, ...]:
        """The indices of an operand along the stack, where its other axes come last."""
        view = self.geometry.operands[role].view
        return tuple(position[axis] for axis in view if axis in self.geometry.stack)

    def _work_tile(self, position: Position) -> WorkTile:
        geometry, problem, scalars = self.geometry, self.geometry.problem, self.scalars(position)
        band = definitions.band_of(problem, scalars)  # `is_causal` is in the problem's window.
        band = band.transposed() if geometry.spec.holds_keys else band
        tile, height = position[geometry.rows], geometry.block(geometry.rows)
        first, last = tile * height, (tile + 1) * height - 1
        if geometry.queries != "t":  # Any query may be in a tile that heads share.
            first, last = 0, problem.sizes["t"] - 1
        width = geometry.block(geometry.columns)
        blocks = band.blocks(first, last, width, clips_rows=geometry.clips_rows)
        if "ranges" in self.operands:
            at, ranges = (*self.stacked("ranges", position), tile), self.operands["ranges"]
            listed = Blocks(*(ranges[(*at, field)] for field in range(len(blocks))))
            blocks = overlap(blocks, listed, Extremes)
        if geometry.spec is DBIAS:
            own = position["s"], position["s"] + 1
            blocks = overlap(blocks, Blocks(*own, *own), Extremes)
        if geometry.splits_columns:  # Only visible blocks count, so a short cache fills the SMs.
            visible, splits = jnp.int32(blocks.stop - blocks.start), geometry.blueprint.splits
            start, count = indexing.split_range(visible, splits, position[SPLIT], blocks.start)
            blocks = blocks._replace(start=start, stop=start + count)
        return WorkTile(position, scalars, band, blocks)
