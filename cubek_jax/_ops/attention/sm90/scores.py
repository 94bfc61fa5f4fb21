"""What happens to one tile of S = Q K^T before the softmax: scale, cap and bias, then the mask."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import SM90
from cubek_jax._kernels.common import activations, indexing, mask_tracing, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._kernels.sm90.online_softmax import PER_COLUMN, TILE, along_rows
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.problem import ROLES
from cubek_jax._ops.attention.sm90.geometry import STATISTICS
from cubek_jax._ops.attention.sm90.scheduler import Block
from cubek_jax._ops.attention.sm90.shared import Consumer, field_of
from cubek_jax._ops.attention.sm90.specs import FORWARD

type Pullback = Callable[[jax.Array], jax.Array]


class ScoreTile:
    """Making one waits for the step's auxiliary operands, and `release` gives them back."""

    def __init__(self, consumer: Consumer, block: Block) -> None:
        self.consumer, self.block = consumer, block
        self.geometry, self.problem = consumer.geometry, consumer.geometry.problem
        self.pipeline = consumer.shared.pipelines.get(self.geometry.auxiliary)
        self.stage = self.pipeline.consumer_wait(block.step) if self.pipeline else None
        self.scale = definitions.scale_of(self.problem, block.work.scalars)

    def release(self) -> None:
        if self.pipeline:
            self.pipeline.release_after_loads(self.block.step)

    @property
    def softmax_scale(self) -> jax.Array | float:
        return definitions.softmax_scale_of(self.problem, self.scale)

    def modify(self, s: jax.Array) -> tuple[jax.Array, Pullback]:
        """The one hook that changes scores, in every kernel. A logit is `softmax_scale` times one.

        The pullback takes the logits' gradient to that of `scale * s`.
        """
        problem, pullback = self.problem, lambda gradient: gradient
        if not problem.scores_are_logits:  # The exponent's multiply then applies the scale.
            return s if problem.scale else s * lax.sign(self.scale), pullback
        if cap := problem.soft_cap:
            tanh = activations.tanh(s, self.scale * (1 / cap), magnified_by=cap)
            s, pullback = tanh * cap, lambda gradient: gradient * (1 - tanh * tanh)
        else:
            s *= self.scale
        return s + self.read("bias").astype(jnp.float32) if problem.has("bias") else s, pullback

    def mask[T](self, tiles: T, value: float) -> T:
        """Writes `value` wherever a key is hidden. For a full block it emits nothing."""
        geometry = self.geometry
        if not (geometry.masks_every_block or (self.block.is_partial and any(geometry.edges))):
            return tiles

        def masked(tiles: T) -> T:
            hidden = functools.reduce(operator.or_, self._hidden())
            return jax.tree.map(lambda tile: tile_ops.mask(tile, hidden, value), tiles)

        has_options = self.problem.roles != ROLES[:3] or self.problem.mask or geometry.edges[0]
        if geometry.spec is FORWARD and not has_options:
            return masked(tiles)  # One comparison, with nothing else to make room for.
        # The branch is always taken. It keeps ptxas from starting on the mask while the
        # matmuls still fill the registers.
        is_taken = varying_zero(self.block.step) == 0
        return lax.cond(is_taken, masked, lambda tiles: tiles, tiles)

    def read(self, name: str) -> jax.Array:
        """An operand, or one of the statistics, as a whole tile."""
        shape, is_transposed = self.geometry.warpgroup_tile, self.geometry.spec.holds_keys
        if name in self.block.row_vectors:
            return along_rows(self.block.row_vectors[name], shape)
        buffer = self.consumer.shared.buffers["statistics" if name in STATISTICS else name]
        if len((smem := buffer.at[(self.stage, *field_of(name))]).shape) == 1:
            vector = plgpu.load(smem, layout=PER_COLUMN, optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [1]), TILE)
        own = self.consumer.own_rows(name, self.stage, transposed=is_transposed)
        layout = plgpu.Layout.WGMMA_TRANSPOSED if is_transposed else TILE
        tile = plgpu.load(own, layout=layout, optimized=False)
        return plgpu.layout_cast(tile.astype(jnp.int32) if name == "keep" else tile, TILE)

    def _hidden(self) -> Iterator[jax.Array]:
        geometry, problem, work = self.geometry, self.problem, self.block.work
        row, column = _indices(geometry.warpgroup_tile, (self.consumer.tile, self.block.number))
        if geometry.queries != "t":
            row = indexing.divide(row, problem.sizes["t"])[1]
        if geometry.has_band:  # `is_causal`, the window and the lengths.
            yield work.band.hides(row, column, clips_rows=geometry.clips_rows)
        if problem.mask:
            query, key = (column, row) if geometry.spec.holds_keys else (row, column)
            yield mask_tracing.evaluate(problem.mask, query + work.scalars.get("offset", 0), key)
        if problem.has("keep"):
            yield self.read("keep") == 0
        if problem.has("key_segments"):
            yield self.read("query_segments") != self.read("key_segments")


def _indices(shape: tuple[int, int], tile: Sequence[Index]) -> tuple[jax.Array, jax.Array]:
    """Made from one strip. The compiler would hold a whole iota in registers through the loop."""
    strip, starts = (shape[0], SM90.mma_n_step), list(map(operator.mul, tile, shape))
    iota = functools.partial(plgpu.broadcasted_iota, jnp.int32, strip, layout=TILE)
    row, column = lax.optimization_barrier([iota(axis) + starts[axis] for axis in (0, 1)])
    lefts = range(0, shape[1], strip[1])
    return lax.concatenate([row] * len(lefts), 1), lax.concatenate([column + x for x in lefts], 1)
