"""A main loop for operands that tensor cores cannot read as they lie in memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._backends.sm90.matmul.mainloop import PromotingMainloop, WgmmaMainloop
from cubek_jax._backends.sm90.pipeline import release_after_wgmma
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import indexing, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.gemm.mainloop import M, N, Place

_TILE = plgpu.Layout.WGMMA


class Conversion(Part):
    """Where consumers put their parts of one operand, in the dtype and order that wgmma takes."""

    smem: Ref  # Two stages for each consumer.
    transposes: bool


class ConvertingMainloop(WgmmaMainloop):
    """Each step converts its operands on chip, while the wgmmas of the step before are running."""

    conversions: Sequence[Conversion | None]  # For A and for B.

    def _step(self, accumulators: Sequence[Ref], first: Index, step: Index, place: Place) -> None:
        stage, count = self.wait(first + step, place), len(accumulators)
        consumer = (self.pipeline.team * self.consumers[M] + place[M]) * self.consumers[N]
        own = consumer + place[N], indexing.divide(first + step, 2)[1]
        plgpu.commit_smem()  # Every warp has then seen the end of the wgmmas that read this stage.
        (a, a_is_transposed), (b, b_is_transposed) = (
            self._converted(side, stage, own, place[side]) for side in (M, N)
        )
        plgpu.commit_smem()
        for number, accumulator in enumerate(accumulators):
            plgpu.wgmma(
                accumulator,
                a.transpose((1, 0)) if a_is_transposed else a,
                tma.operand_part(b, N, number, self.instruction_n, b_is_transposed),
            )
        release_after_wgmma([self.pipeline], first + step - 1, in_flight=count, when=step > 0)

    def _converted(
        self, side: int, stage: Index, own: tuple[Index, Index], number: Index
    ) -> tuple[Ref, bool]:
        """A consumer's part of an operand, and whether that holds the transpose."""
        operand, conversion = (self.a, self.b)[side], self.conversions[side]
        is_transposed, size = operand.matrices.transposed, self.warpgroup_tile[side]
        raw = tma.operand_part(operand.stage(stage), side ^ is_transposed, number, size, False)
        if not conversion:
            return raw, is_transposed
        smem = conversion.smem.at[own]
        if conversion.transposes:
            tile = _load_transposed(raw, smem.dtype)
        else:
            tile = _cast(plgpu.load(raw, layout=_TILE, optimized=False), smem.dtype)
        pallas.store(smem, tile_ops.to_nearest_tf32(tile) if smem.dtype == jnp.float32 else tile)
        return smem, is_transposed != conversion.transposes


class ConvertingFp8Mainloop(ConvertingMainloop, PromotingMainloop):
    """Its steps convert, and each one's sum is added up in f32."""


def _cast(tile: jax.Array, dtype: Any) -> jax.Array:
    is_direct = tile.dtype == dtype or (tile.dtype, dtype) == (jnp.int8, jnp.bfloat16)
    return (tile if is_direct else tile.astype(jnp.float32)).astype(dtype)


def _load_transposed(smem: Ref, dtype: Any) -> jax.Array:
    """Lanes can exchange only whole registers, so bytes are widened on the way."""
    layout = plgpu.Layout.WGMMA_TRANSPOSED
    tile = _cast(plgpu.load(smem.transpose((1, 0)), layout=layout, optimized=False), dtype)
    if dtype.itemsize > 1:
        return plgpu.layout_cast(tile, _TILE)
    words = lax.bitcast_convert_type(tile, jnp.int8).astype(jnp.int32)
    return lax.bitcast_convert_type(plgpu.layout_cast(words, _TILE).astype(jnp.int8), dtype)
