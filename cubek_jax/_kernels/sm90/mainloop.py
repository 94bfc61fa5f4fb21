"""A matmul's main loops: TMA fills the stages, and a subclass says how they are multiplied."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import ThreadTile
from cubek_jax._kernels.common import indexing, tile_ops
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.common.registers import fill, thread_layout
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.pipeline import Pipeline, release_after_wgmma

M, N, K = range(3)

type Place = Sequence[Index]  # A consumer's, along m and n within its block.


class Operand(Part):
    """A stack of matrices in device memory, and the stages of shared memory that its tiles use."""

    gmem: Ref
    smem: Ref
    matrices: Matrices
    tile: tuple[int, int]  # Rows and columns, whichever of them is contiguous.
    is_tiled: bool = False

    def window(self, at: Position) -> Ref:
        sides = {self.matrices.rows: self.tile[0], self.matrices.columns: self.tile[1]}
        parts = [(at[axis], sides.get(axis)) for axis in self.matrices.view]
        return tma.window(self.gmem, parts, tiled=self.is_tiled)

    def stage(self, stage: Index) -> Ref:
        return tma.as_read(self.smem).at[stage]

    def load(self, at: Position, stage: Index, full: Ref, *, multicast: bool = False) -> None:
        tma.load(self.window(at), tma.as_copied(self.smem).at[stage], full, multicast=multicast)


class Mainloop(Part):
    a: Operand
    b: Operand
    pipeline: Pipeline
    k_grid: tuple[tuple[str, int], ...]  # The contracted axes: their names, and their steps.
    cluster: tuple[int, int]
    consumers: tuple[int, int]  # Those that share a tile, along m and n.
    teams: int = 1  # Two play ping-pong: one stores its tile while the other multiplies the next.
    accumulator: str

    @property
    def layout(self) -> Any:
        """That of what `multiply` returns."""
        raise NotImplementedError

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        """The consumer's part of the tile, as accumulators side by side, product after product."""
        raise NotImplementedError

    def load(self, tile: WorkTile) -> None:
        """The producer's part."""

        @pl.loop(0, tile.k_steps)
        def _(step: Index) -> None:
            stage = self.pipeline.producer_acquire(tile.steps_before + step)
            at = tile.position | indexing.locate(tile.k_start + step, dict(self.k_grid))
            self.fill(at, stage, self.pipeline.full_at(stage))

    def fill(self, at: Position, stage: Index, full: Ref) -> None:
        """Blocks that lie side by side along n share A, and along m B."""
        self.a.load(at, stage, full, multicast=self.cluster[N] > 1)
        self.b.load(at, stage, full, multicast=self.cluster[M] > 1)

    def wait(self, step: Index, place: Place) -> Index:
        """The stage of `step`, once it may be multiplied."""
        return self.pipeline.consumer_wait(step)

    def serving(self, team: Index) -> Self:
        return replace(self, pipeline=replace(self.pipeline, team=team))

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        return self.a.tile[M] // self.consumers[M], self.b.tile[N] // self.consumers[N]


class WgmmaMainloop(Mainloop):
    """One step's wgmmas stay in flight while the next step's are issued."""

    instruction_n: int

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WGMMA

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        return self._sum(tile.steps_before, tile.k_steps, place)

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        rows, columns = self.warpgroup_tile
        return [(rows, self.instruction_n)] * (columns // self.instruction_n)

    def _sum(self, first: Index, steps: Index, place: Place) -> list[jax.Array]:
        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            pl.loop(0, steps)(lambda step: self._step(accumulators, first, step, place))
            release_after_wgmma([self.pipeline], first + steps - 1, when=steps > 0)
            return [accumulator[...] for accumulator in accumulators]

        dtype = jnp.dtype(self.accumulator)
        return pl.run_scoped(accumulate, *(plgpu.ACC(shape, dtype) for shape in self._shapes))

    def _step(self, accumulators: Sequence[Ref], first: Index, step: Index, place: Place) -> None:
        stage, count = self.wait(first + step, place), len(accumulators)
        for accumulator, factors in zip(accumulators, self._factors(stage, place), strict=True):
            plgpu.wgmma(accumulator, *factors)
        release_after_wgmma([self.pipeline], first + step - 1, in_flight=count, when=step > 0)

    def _factors(self, stage: Index, place: Place) -> list[tuple[Ref, Ref]]:
        a, count = (
            self._part(self.a, stage, M, place[M]),
            self.warpgroup_tile[N] // self.instruction_n,
        )
        return [(a, self._part(self.b, stage, N, place[N] * count + x)) for x in range(count)]

    def _part(self, operand: Operand, stage: Index, side: int, number: Index) -> Ref:
        size, is_transposed = self._shapes[0][side], operand.matrices.transposed
        return tma.operand_part(operand.stage(stage), side, number, size, is_transposed)


class DualMainloop(WgmmaMainloop):
    """Two products that share one factor, as a gated linear unit has."""

    second: Operand
    side: int  # `M` if that stands in for A, and `N` if for B.

    def fill(self, at: Position, stage: Index, full: Ref) -> None:
        super().fill(at, stage, full)
        self.second.load(at, stage, full, multicast=self.cluster[1 - self.side] > 1)

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        return super()._shapes * 2

    def _factors(self, stage: Index, place: Place) -> list[tuple[Ref, Ref]]:
        other = replace(self, b=self.second) if self.side == N else replace(self, a=self.second)
        return super()._factors(stage, place) + WgmmaMainloop._factors(other, stage, place)


class PromotingMainloop(WgmmaMainloop):
    """For fp8, which tensor cores sum coarsely: each step's sum is added up in f32."""

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def promote(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            return list(map(lax.add, totals, self._sum(tile.steps_before + step, 1, place)))

        zeros = [fill(shape, 0, self.accumulator, self.layout) for shape in self._shapes]
        return lax.fori_loop(0, tile.k_steps, promote, zeros)


class FmaMainloop(Mainloop):
    """CubeK's unit tile: each thread keeps a tile of the result, and adds outer products to it."""

    threads: ThreadTile  # One consumer's step, along (m, n, k).

    @property
    def layout(self) -> Any:
        return thread_layout(self.threads, (M, N))

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def add_step(step: Index, total: jax.Array) -> jax.Array:
            stage = self.pipeline.consumer_wait(tile.steps_before + step)
            a = self._vectors(self.a.stage(stage), M, place[M], not self.a.matrices.transposed)
            b = self._vectors(self.b.stage(stage), N, place[N], self.b.matrices.transposed)
            for column, row in zip(a, b, strict=True):
                total += self._broadcast(column, M) * self._broadcast(row, N)
            self.pipeline.release_after_loads(tile.steps_before + step)
            return total

        zero = fill(self.warpgroup_tile, 0, self.accumulator, self.layout)
        return [lax.fori_loop(0, tile.k_steps, add_step, zero)]

    def _vectors(self, smem: Ref, side: int, number: Index, is_along_k: bool) -> list[jax.Array]:
        """A consumer's part of a stage, as one vector along `side` for each k."""
        size, k_axis = self.warpgroup_tile[side], int(is_along_k)
        if size != smem.shape[1 - k_axis]:
            part = pl.ds(number * size, size)
            smem = smem.at[part] if is_along_k else smem.at[:, part]
        axes = (M, N, K) if is_along_k else (K, M, N)
        layout = thread_layout(self.threads, axes).reduce(axes.index(N if side == M else M))
        values = plgpu.load(smem, layout=layout, optimized=False).astype(self.accumulator)
        # A tiled axis cannot be indexed, but a slice of one element can be summed, at no cost.
        return [lax.reduce_sum(each, [k_axis]) for each in tile_ops.cut(values, k_axis, 1)]

    def _broadcast(self, vector: jax.Array, side: int) -> jax.Array:
        repeated = lax.broadcast_in_dim(vector, self.warpgroup_tile, [side])
        return plgpu.layout_cast(repeated, self.layout)
