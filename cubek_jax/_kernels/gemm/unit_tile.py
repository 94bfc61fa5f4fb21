"""CubeK's unit tile: each thread keeps a tile of the result, and adds outer products to it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import ThreadTile
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import thread_layout
from cubek_jax._kernels.gemm.mainloop import K, M, Mainloop, N, Place


class UnitTileMainloop(Mainloop):
    """The arithmetic of a step. A subclass fills the stages."""

    unit_tiles: ThreadTile  # One consumer's step, along (m, n, k).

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
        """A consumer's part of a stage, as one vector along `side` for each k."""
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
