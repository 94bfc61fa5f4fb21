"""Holds the main loops whose stages TMA fills. A subclass says how they are multiplied."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._backends.sm90.pipeline import REGISTERS, Pipeline, release_after_wgmma
from cubek_jax._kernels.common import indexing
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N, Place, TiledMatrices
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._ops.matmul.tiled.geometry import TWIN


class Operand(TiledMatrices):
    """Holds a stack of matrices in device memory, and the shared memory stages for its tiles."""

    smem: Ref
    is_tiled: bool = False

    def window(self, at: Position) -> Ref:
        parts = [(at[axis], self.sides.get(axis)) for axis in self.matrices.view]
        return tma.window(self.gmem, parts, tiled=self.is_tiled)

    def stage(self, stage: Index) -> Ref:
        return tma.as_read(self.smem).at[stage]

    def load(self, at: Position, stage: Index, full: Ref, *, multicast: bool = False) -> None:
        tma.load(self.window(at), tma.as_copied(self.smem).at[stage], full, multicast=multicast)


class TmaMainloop(Mainloop):
    a: Operand
    b: Operand
    pipeline: Pipeline
    cluster: tuple[int, int]
    teams: int = 1  # Two play ping-pong: one stores its tile while the other multiplies the next.

    registers: ClassVar[tuple[int, int]] = REGISTERS

    def load(self, tile: WorkTile) -> None:
        """Loads every step of a tile. The producer warpgroup calls this."""

        @pl.loop(0, tile.k_steps)
        def _(step: Index) -> None:
            stage = self.pipeline.producer_acquire(tile.steps_before + step)
            at = tile.position | indexing.locate(tile.k_start + step, dict(self.k_grid))
            self.fill(at, stage, self.pipeline.full_at(stage))

    def fill(self, at: Position, stage: Index, full: Ref) -> None:
        """Starts a stage's copies. A cluster along n multicasts A, and one along m multicasts B."""
        self.a.load(at, stage, full, multicast=self.cluster[N] > 1)
        self.b.load(at, stage, full, multicast=self.cluster[M] > 1)

    def wait(self, step: Index, place: Place) -> Index:
        """Waits until `step` may be multiplied, and returns its stage."""
        return self.pipeline.consumer_wait(step)

    def serving(self, team: Index) -> Self:
        return replace(self, pipeline=replace(self.pipeline, team=team))


class TwinLoads(TmaMainloop):
    """Goes on along k through a second pair of factors, which share the first pair's stages."""

    twins: tuple[Ref, Ref]

    def fill(self, at: Position, stage: Index, full: Ref) -> None:
        a, b = (replace(x, gmem=y) for x, y in zip((self.a, self.b), self.twins, strict=True))
        for number, each in enumerate((self, replace(self, a=a, b=b))):
            pl.when(at[TWIN] == number)(functools.partial(TmaMainloop.fill, each, at, stage, full))


class WgmmaMainloop(TmaMainloop):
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
        a = self._part(self.a, stage, M, place[M])
        count = self.warpgroup_tile[N] // self.instruction_n
        return [(a, self._part(self.b, stage, N, place[N] * count + x)) for x in range(count)]

    def _part(self, operand: Operand, stage: Index, side: int, number: Index) -> Ref:
        size, is_transposed = self._shapes[0][side], operand.matrices.transposed
        return tma.operand_part(operand.stage(stage), side, number, size, is_transposed)


class DualMainloop(WgmmaMainloop):
    """Computes two products that share one factor, as a gated linear unit needs."""

    second: Operand
    side: int  # This is `M` if `second` is a left factor, and `N` if it is a right one.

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
    """Adds each step's sum to an f32 total, because tensor cores accumulate fp8 coarsely."""

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def promote(step: Index, totals: list[jax.Array]) -> list[jax.Array]:
            return list(map(lax.add, totals, self._sum(tile.steps_before + step, 1, place)))

        zeros = [fill(shape, 0, self.accumulator, self.layout) for shape in self._shapes]
        return lax.fori_loop(0, tile.k_steps, promote, zeros)
