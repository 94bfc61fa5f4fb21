"""One warpgroup's tile of the logits: its operands, its scores and its mask."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import budgets
from cubek_jax._kernels.common import activations, indexing, mask_tracing, tile_ops
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.online_softmax import PER_COLUMN, PER_ROW, TILE, along_rows
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.sm90.geometry import STATISTICS
from cubek_jax._ops.attention.sm90.scheduler import Position, Run, Step, Walk


@dataclass(frozen=True)
class Worker:
    """A math warpgroup."""

    walk: Walk
    warpgroup: Index
    position: Position

    @property
    def tile(self) -> Index:
        """Its rows' number, counted in warpgroups."""
        geometry = self.walk.geometry
        return self.position[geometry.rows] * geometry.warpgroups + self.warpgroup

    @property
    def rows(self) -> pl.Slice:
        height = self.walk.geometry.share[0]
        return pl.ds(self.tile * height, height)

    def own_rows(self, smem: Ref) -> Ref:
        return tma.operand_part(smem, 0, self.warpgroup, self.walk.geometry.share[0], False)

    def row_vectors(self, run: Run) -> dict[str, jax.Array]:
        """What varies along the rows alone stays in registers for the whole run."""
        geometry, vectors = self.walk.geometry, {}
        for role, array in geometry.operands.items():
            if role not in geometry.buffers and geometry.sides(array.view):
                for name, field in _fields(role):
                    at = *self.walk.stacked(role, run.position), *field, self.rows
                    gmem = self.walk.refs.operands[role].at[at]
                    vectors[name] = plgpu.load(gmem, layout=PER_ROW, optimized=False)
        return vectors


def _fields(role: str) -> list[tuple[str, tuple[int, ...]]]:
    if role == "statistics":
        return [(name, (field,)) for field, name in enumerate(STATISTICS)]
    return [(role, ())]


class Logits:
    """Making one waits for the step's small operands, and `release` gives them back."""

    def __init__(self, worker: Worker, step: Step, row_vectors: Mapping[str, jax.Array]) -> None:
        self.worker, self.step, self.row_vectors = worker, step, row_vectors
        self.geometry, self.problem = worker.walk.geometry, worker.walk.geometry.problem
        self.ring = worker.walk.refs.rings.get("side")
        self.slot = self.ring.await_full(step.number) if self.ring else None
        self.scale = definitions.scale_of(self.problem, step.run.scalars)

    def release(self) -> None:
        if self.ring:
            self.ring.release_after_loads(self.step.number)

    def scores(self, products: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """From `q . k`; and under a soft cap, the tanh that its slope is made from."""
        problem, tanh = self.problem, None
        if not problem.scores_are_logits:
            return products if problem.scale else products * lax.sign(self.scale), None
        if cap := problem.soft_cap:
            tanh = activations.tanh(products, self.scale * (1 / cap), magnified_by=cap)
            logits = tanh * cap
        else:
            logits = products * self.scale
        return logits + self.read("bias").astype(jnp.float32) if problem.has(
            "bias"
        ) else logits, tanh

    @property
    def softmax_scale(self) -> jax.Array | float:
        return definitions.softmax_scale_of(self.problem, self.scale)

    def read(self, name: str) -> jax.Array:
        """An operand, or one of the statistics, as a whole tile."""
        geometry, shape = self.geometry, self.geometry.share
        if name in self.row_vectors:
            return along_rows(self.row_vectors[name], shape)
        role = "statistics" if name in STATISTICS else name
        smem = self.worker.walk.refs.buffers[role].at[(self.slot, *dict(_fields(role))[name])]
        if len(smem.shape) == 1:
            vector = plgpu.load(smem, layout=PER_COLUMN, optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [1]), TILE)
        own = tma.operand_part(smem, 0, self.worker.warpgroup, shape[0], geometry.holds_keys)
        layout = plgpu.Layout.WGMMA_TRANSPOSED if geometry.holds_keys else TILE
        tile = plgpu.load(own, layout=layout, optimized=False)
        return plgpu.layout_cast(tile.astype(jnp.int32) if name == "keep" else tile, TILE)

    def masked(self, tiles: Sequence[jax.Array], value: float) -> Sequence[jax.Array]:
        """With `value` where hidden. A block that is wholly visible branches past the work."""
        geometry, block, blocks = self.geometry, self.step.block, self.step.run.blocks

        def mask(*tiles: jax.Array) -> Sequence[jax.Array]:
            hidden = functools.reduce(operator.or_, self._hidden())
            return [tile_ops.mask(tile, hidden, value) for tile in tiles]

        if geometry.masks_every_block:
            return mask(*tiles)
        if not (geometry.has_band or geometry.vector_masks):
            return tiles
        is_edge = (block < blocks.full_start) | (block >= blocks.full_stop)
        return lax.cond(is_edge, mask, lambda *tiles: list(tiles), *tiles)

    def _hidden(self) -> list[jax.Array]:
        geometry, problem, run = self.geometry, self.problem, self.step.run
        starts = self.worker.tile * geometry.share[0], self.step.block * geometry.share[1]
        row, column = _indices(geometry.share, starts)
        if geometry.queries != "t":
            row = indexing.divide(row, problem.sizes["t"])[1]
        hidden = []
        if geometry.has_band:
            hidden.append(run.band.hides(row, column, clips_rows=geometry.clips_rows))
        if problem.mask:
            query, key = (column, row) if geometry.holds_keys else (row, column)
            query += run.scalars.get("offset", 0)
            hidden.append(mask_tracing.evaluate(problem.mask, query, key))
        if problem.has("keep"):
            hidden.append(self.read("keep") == 0)
        if problem.has("key_segments"):
            hidden.append(self.read("query_segments") != self.read("key_segments"))
        return hidden


def _indices(shape: tuple[int, int], starts: Sequence[Index]) -> tuple[jax.Array, jax.Array]:
    """Made from one strip. The compiler would hold a whole iota in registers through the loop."""
    strip = shape[0], budgets.WGMMA_N_STEP
    row, column = lax.optimization_barrier(
        [
            plgpu.broadcasted_iota(jnp.int32, strip, axis, layout=TILE) + start
            for axis, start in enumerate(starts)
        ]
    )
    lefts = range(0, shape[1], strip[1])
    return lax.concatenate([row] * len(lefts), 1), lax.concatenate([column + x for x in lefts], 1)
