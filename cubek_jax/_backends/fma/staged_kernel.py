"""Builds the staged FMA matmul, in which each thread adds outer products to its own tile.

It follows `parts.Parts`, and borrows its loads and stores from a tensor-core backend.
"""

from collections.abc import Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import ThreadTile
from cubek_jax._backends.fma.staged import StagedMatmul
from cubek_jax._backends.sm80.matmul import kernel as by_threads
from cubek_jax._backends.sm80.matmul.mainloop import MultistageMainloop
from cubek_jax._backends.sm90.matmul import kernel as by_tma
from cubek_jax._backends.sm90.matmul.mainloop import TmaMainloop
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill, thread_layout
from cubek_jax._kernels.gemm.mainloop import K, M, Mainloop, N, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import Geometry

matmul = parts.matmul


def mainloop(geometry: Geometry, *factors: Any, **fields: Any) -> Mainloop:
    backend = cast(StagedMatmul, geometry.backend)
    kind = _FedByTma if backend.uses_tma else _FedByThreads
    return kind(**fields, **_copies(geometry).loads(geometry, *factors), unit_tiles=backend.threads)


def epilogue(geometry: Geometry, out: Any, **fields: Any) -> Any:
    return _copies(geometry).epilogue(geometry, out, **fields)


def launch(geometry: Geometry, *arguments: Any) -> list[jax.Array]:
    return _copies(geometry).launch(geometry, *arguments)


def _copies(geometry: Geometry) -> Any:
    return by_tma if geometry.backend.uses_tma else by_threads


class UnitTileMainloop(Mainloop):
    """Multiplies one step with FMAs. A subclass fills the stages of shared memory."""

    unit_tiles: ThreadTile  # This divides a step among a consumer's threads, along (m, n, k).

    @property
    def layout(self) -> Any:
        return thread_layout(self.unit_tiles, (M, N))

    def add_step(self, total: jax.Array, stages: Sequence[Ref], place: Place) -> jax.Array:
        a = self._vectors(stages[M], M, place[M], not self.a.matrices.transposed)
        b = self._vectors(stages[N], N, place[N], self.b.matrices.transposed)
        for column, row in zip(a, b, strict=True):
            total += self._broadcast(column, M) * self._broadcast(row, N)
        return total

    def _vectors(self, smem: Ref, side: int, number: Index, is_along_k: bool) -> list[jax.Array]:
        """Loads a consumer's part of a stage, as one vector along `side` for each k."""
        size, k_axis = self.warpgroup_tile[side], int(is_along_k)
        if size != smem.shape[1 - k_axis]:
            part = pl.ds(number * size, size)
            smem = smem.at[part] if is_along_k else smem.at[:, part]
        axes = (M, N, K) if is_along_k else (K, M, N)
        layout = thread_layout(self.unit_tiles, axes).reduce(axes.index(N if side == M else M))
        values = plgpu.load(smem, layout=layout, optimized=False).astype(self.accumulator)
        # A tiled axis cannot be indexed, but a slice of one element can be summed, at no cost.
        return [lax.reduce_sum(each, [k_axis]) for each in tile_ops.cut(values, k_axis, 1)]

    def _broadcast(self, vector: jax.Array, side: int) -> jax.Array:
        repeated = lax.broadcast_in_dim(vector, self.warpgroup_tile, [side])
        return plgpu.layout_cast(repeated, self.layout)


class _FedByTma(TmaMainloop, UnitTileMainloop):
    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def step(number: Index, total: jax.Array) -> jax.Array:
            stage = self.pipeline.consumer_wait(tile.steps_before + number)
            total = self.add_step(total, [self.a.stage(stage), self.b.stage(stage)], place)
            self.pipeline.release_after_loads(tile.steps_before + number)
            return total

        zero = fill(self.warpgroup_tile, 0, self.accumulator, self.layout)
        return [lax.fori_loop(0, tile.k_steps, step, zero)]


class _FedByThreads(MultistageMainloop, UnitTileMainloop):
    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def step(number: Index, carry: tuple[Index, jax.Array]) -> tuple[Index, jax.Array]:
            stage, total = carry
            self.threads.wait(self.depth - 2)
            self.fetch(tile, number + self.depth - 1, self.following(stage, self.depth - 1))
            stages = [x.stages.smem.at[stage] for _, x in self.operands]
            return self.following(stage), self.add_step(total, stages, place)

        self.start(tile)
        zero = fill(self.warpgroup_tile, 0, self.accumulator, self.layout)
        return [lax.fori_loop(0, tile.k_steps, step, (0, zero))[1]]
