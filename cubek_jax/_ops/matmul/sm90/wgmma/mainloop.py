"""The tensor-core matmul: a warpgroup multiplies its part of each slot with wgmma."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.matmul.sm90.pipelined import Refs, RingKernel, Work
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry


class WgmmaKernel(RingKernel[WgmmaGeometry]):
    @property
    def feeds_wgmma(self) -> bool:
        return True

    @property
    def result_layout(self) -> Any:
        return plgpu.Layout.WGMMA

    def operand_buffer(self, operand: Matrices, shape: Sequence[int], dtype: jnp.dtype) -> object:
        return tma.operand_buffer(shape, dtype, self.geometry.swizzle)

    def multiply(self, refs: Refs, work: Work, place: Sequence[Index]) -> list[jax.Array]:
        geometry, tiles = self.geometry, self.geometry.tiling.partition.n
        rows, width = geometry.warpgroup_tile[0], geometry.tiling.tile.n

        def operands(slot: Index) -> list[tuple[Ref, Ref]]:
            lhs = tma.operand_part(
                refs.lhs_smem.at[slot], 0, place[0], rows, geometry.lhs.transposed
            )
            rhs, numbers = refs.rhs_smem.at[slot], (place[1] * tiles + j for j in range(tiles))
            return [
                (lhs, tma.operand_part(rhs, 1, number, width, geometry.rhs.transposed))
                for number in numbers
            ]

        sums = [jax.ShapeDtypeStruct((rows, width), geometry.problem.numerics.accumulator)] * tiles
        multiply = refs.ring.multiply_stepwise if geometry.is_fp8 else refs.ring.multiply
        return multiply(work.done, work.steps, sums, operands)
