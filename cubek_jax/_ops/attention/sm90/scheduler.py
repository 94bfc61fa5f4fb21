"""What every attention kernel does alike: find a block's tile, and walk along its columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import indexing, launch
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.sm90.pipeline import Ring
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.band import Band, Blocks, overlap
from cubek_jax._ops.attention.definitions import Extremes
from cubek_jax._ops.attention.sm90.arrays import SCALARS, SPLIT
from cubek_jax._ops.attention.sm90.geometry import RANGE_FIELDS, Geometry

type Position = dict[str, Index]  # An element along each letter of the stack; a tile along a side.


class Refs(NamedTuple):
    """Each by the name that the geometry gives it."""

    operands: Mapping[str, Ref]
    results: Mapping[str, Ref]
    buffers: Mapping[str, Ref]
    staging: Mapping[str, Ref]
    rings: Mapping[str, Ring]
    cleared: Ref  # The loader waits here for a tile whose tail it must zero, if any.
    turn: Ref | None


class Run(NamedTuple):
    """The steps of one tile through one matrix of logits."""

    position: Position
    scalars: Mapping[str, jax.Array]
    band: Band
    blocks: Blocks


class Step(NamedTuple):
    run: Run
    block: Index  # Which block of columns.
    number: Index  # How many steps the rings have carried before it.


@dataclass(frozen=True)
class Walk:
    geometry: Geometry
    refs: Refs

    def locate(self) -> Position:
        """Longest walks first, among as many heads at a time as L2 can serve."""
        geometry = self.geometry
        sizes = {c: geometry.extent(c) for c in geometry.grid_axes}
        if geometry.writes_logits:
            sizes["s"] = geometry.tiles("s")
        tiles, splits = geometry.tiles(geometry.rows), geometry.blueprint.splits
        together = geometry.heads_in_flight
        grid = geometry.blocks // (tiles * together * splits), tiles, together, splits
        group, tile, member, split = indexing.unravel(lax.axis_index(launch.BLOCK), grid)
        if geometry.problem.window[1] is not None and not geometry.holds_keys:
            tile = tiles - 1 - tile
        stack = indexing.unravel(group * together + member, list(sizes.values()))
        return dict(zip(sizes, stack, strict=True)) | {geometry.rows: tile, SPLIT: split}

    def fold[C](
        self, position: Position, begin: Callable[[Run], Callable[[Step, C], C]], carry: C
    ) -> C:
        """Passes `carry` through each step's `visit(step, carry)`, where `visit = begin(run)`."""
        geometry, splits = self.geometry, self.geometry.blueprint.splits
        sizes = {c: geometry.extent(c) for c in geometry.repeated}

        def walk_run(repeat: Index, state: tuple[Index, C]) -> tuple[Index, C]:
            within = indexing.unravel(repeat, list(sizes.values()))
            run = self._run(position | dict(zip(sizes, within, strict=True)))
            if geometry.splits_columns:
                run = run._replace(blocks=_share(run.blocks, splits, position[SPLIT]))
            visit = begin(run)

            def step(block: Index, state: tuple[Index, C]) -> tuple[Index, C]:
                number, carry = state
                return number + 1, visit(Step(run, block, number), carry)

            return lax.fori_loop(run.blocks.start, run.blocks.stop, step, state)

        first, count = 0, geometry.extent(geometry.repeated)
        if not geometry.splits_columns:
            first, count = indexing.stretch(count, splits, position[SPLIT])
        if not sizes:
            return walk_run(0, (jnp.int32(0), carry))[1]
        return lax.fori_loop(first, first + count, walk_run, (jnp.int32(0), carry))[1]

    def scalars(self, position: Position) -> dict[str, jax.Array]:
        operands = self.refs.operands
        return {
            role: operands[role][self.stacked(role, position) or ...]
            for role in SCALARS
            if role in operands
        }

    def stacked(self, role: str, position: Position) -> tuple[Index, ...]:
        """The indices of an operand along the stack, where its other axes come last."""
        view = self.geometry.operands[role].view
        return tuple(position[axis] for axis in view if axis in self.geometry.stack)

    def _run(self, position: Position) -> Run:
        geometry, problem, operands = self.geometry, self.geometry.problem, self.refs.operands
        scalars = self.scalars(position)
        visible = definitions.band_of(problem, scalars)
        visible = visible.transposed() if geometry.holds_keys else visible
        tile, height = position[geometry.rows], geometry.block(geometry.rows)
        first, last = tile * height, (tile + 1) * height - 1
        if geometry.queries != "t":  # Any query may be in a tile that heads share.
            first, last = 0, problem.sizes["t"] - 1
        blocks = visible.blocks(first, last, geometry.share[1], clips_rows=geometry.clips_rows)
        if "ranges" in operands:
            at = *self.stacked("ranges", position), tile
            listed = Blocks(*(operands["ranges"][(*at, field)] for field in range(RANGE_FIELDS)))
            blocks = overlap(blocks, listed, Extremes)
        if geometry.writes_logits:
            own = position["s"], position["s"] + 1
            blocks = overlap(blocks, Blocks(*own, *own), Extremes)
        return Run(position, scalars, visible, blocks)


def _share(blocks: Blocks, splits: int, split: Index) -> Blocks:
    """The visible blocks are dealt out, so a partly filled cache still keeps every SM busy."""
    each, extra = indexing.divide(jnp.int32(blocks.stop - blocks.start), splits)
    start = blocks.start + split * each + jnp.minimum(split, extra)
    return blocks._replace(start=start, stop=start + each + (split < extra).astype(jnp.int32))
