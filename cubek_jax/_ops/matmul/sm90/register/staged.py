"""The unit matmul: each thread keeps a tile of the result, and does FMAs from shared memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.common.registers import thread_layout
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.matmul.sm90.pipelined import Refs, RingKernel, Work
from cubek_jax._ops.matmul.sm90.register.geometry import StagedGeometry

M, N, K = range(3)


class StagedKernel(RingKernel[StagedGeometry]):
    @property
    def feeds_wgmma(self) -> bool:
        return False

    @cached_property
    def result_layout(self) -> Any:
        return thread_layout(self.geometry.threads, (M, N))

    def operand_buffer(self, operand: Matrices, shape: Sequence[int], dtype: jnp.dtype) -> object:
        return tma.untiled_buffer(shape, dtype, self.geometry.swizzle(operand))

    def multiply(self, refs: Refs, work: Work, place: Sequence[Index]) -> list[jax.Array]:
        geometry, dtype = self.geometry, self.geometry.problem.numerics.accumulator

        def step(slot: Index, total: jax.Array) -> jax.Array:
            lhs = self._vectors(refs.lhs_smem.at[slot], M, place[M], not geometry.lhs.transposed)
            rhs = self._vectors(refs.rhs_smem.at[slot], N, place[N], geometry.rhs.transposed)
            for column, row in zip(lhs, rhs, strict=True):
                total += self._repeated(column, M) * self._repeated(row, N)
            return total

        zero = tile_ops.fill_zero(geometry.warpgroup_tile, dtype, self.result_layout)
        return [refs.ring.fold(work.done, work.steps, step, zero)]

    def _vectors(self, slot: Ref, side: int, number: Index, is_along_k: bool) -> list[jax.Array]:
        """A warpgroup's part of a slot, as one vector along `side` for each k."""
        geometry, size = self.geometry, self.geometry.warpgroup_tile[side]
        k_axis = int(is_along_k)
        if size != slot.shape[1 - k_axis]:
            part = pl.ds(number * size, size)
            slot = slot.at[part] if is_along_k else slot.at[:, part]
        axes = (M, N, K) if is_along_k else (K, M, N)
        layout = thread_layout(geometry.threads, axes).reduce(axes.index(N if side == M else M))
        values = plgpu.load(slot, layout=layout, optimized=False)
        values = values.astype(geometry.problem.numerics.accumulator)
        # A tiled axis cannot be indexed, but a slice of one element can be summed, at no cost.
        return [lax.reduce_sum(each, [k_axis]) for each in tile_ops.cut(values, k_axis, 1)]

    def _repeated(self, vector: jax.Array, side: int) -> jax.Array:
        repeated = lax.broadcast_in_dim(vector, self.geometry.warpgroup_tile, [side])
        return plgpu.layout_cast(repeated, self.result_layout)
