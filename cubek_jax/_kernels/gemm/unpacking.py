"""Unpacks quantised weights in registers, between shared memory and the tensor cores.

The weight is the left operand, so a tile needs only 16 tokens. It is read as 16-bit words, each
with two or four neighbouring columns. Those *planes* each make a product of their own, so no weight
ever moves between threads.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._core import FP8
from cubek_jax._kernels.common import inline_ptx, tile_ops
from cubek_jax._kernels.common.indexing import Index, divide
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile

type Planes = list[jax.Array]


class Unpacking(Mainloop):
    """Each step's sums are scaled, and added up in f32. The layout is that of a wgmma."""

    weight_dtype: str
    planes: int
    scales: Ref  # [groups, words, planes], padded to whole tiles; or None.
    steps_a_group: int

    def add_scaled(self, totals: Planes, sums: Planes, scales: Planes) -> Planes:
        sums = list(sums)
        for plane, scale in enumerate(scales):
            repeated = lax.broadcast_in_dim(scale.astype(jnp.float32), self.warpgroup_tile, [M])
            sums[plane] *= plgpu.layout_cast(repeated, self.layout)
        return list(map(lax.add, totals, sums))

    def load_scales(self, tile: WorkTile, step: Index, place: Place) -> Planes:
        if self.scales is None:
            return []
        group = jnp.minimum(
            divide(tile.k_start + step, self.steps_a_group)[0], len(self.scales) - 1
        )
        height, down = self.warpgroup_tile[M], tile.position[self.a.matrices.rows]
        rows = pl.ds((down * self.consumers[M] + place[M]) * height, height)
        windows = (self.scales.at[group, rows, plane] for plane in range(self.planes))
        return [plgpu.load(x, layout=self.layout.reduce(N), optimized=False) for x in windows]

    def unpacked(self, words: jax.Array, plane: int, dtype: Any) -> jax.Array:
        """Converts a plane to floats: integers go into a mantissa, and an offset is subtracted."""
        if self.weight_dtype in FP8:
            return tile_ops.fp8_from_halves(words, plane, self.weight_dtype, dtype)
        bits = 16 // self.planes
        sign, unit = 1 << bits - 1, 2 ** jnp.finfo(dtype).nmant  # The float whose last place is 1.

        def as_float(mask: int, flip: int = 0) -> jax.Array:
            pattern = int(np.array(unit, dtype).view(np.uint16)) | flip
            field = inline_ptx.bit_field(words, plane * bits, mask, pattern, self.layout)
            return lax.bitcast_convert_type(field, dtype)

        if sign < unit:
            return as_float(2 * sign - 1, sign) - float(unit + sign)
        return as_float(sign - 1) - as_float(sign)  # In bf16, an int8's sign bit doubles `unit`.
