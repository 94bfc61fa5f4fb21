"""A main loop for quantised weights, which go from shared memory to tensor cores in registers.

The weight is the left operand, so a tile needs only 16 tokens. It is read as 16-bit words, each
with two or four neighbouring columns. Those *planes* each make a product of their own, so no weight
ever moves between threads.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._core import FP8
from cubek_jax._kernels.common import inline_ptx
from cubek_jax._kernels.common.indexing import Index, divide
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.sm90.mainloop import M, N, Place, WgmmaMainloop
from cubek_jax._kernels.sm90.pipeline import release_after_wgmma

type Planes = list[jax.Array]


class UnpackingMainloop(WgmmaMainloop):
    """Each step's sums are scaled, and added up in f32."""

    weight_dtype: str
    planes: int
    scales: Ref  # [groups, words, planes], padded to whole tiles; or None.
    steps_a_group: int
    is_interpreted: bool

    def multiply(self, tile: WorkTile, place: Place) -> Planes:
        def add(step: Index, carry: tuple[Planes, Planes]) -> tuple[Planes, Planes]:
            totals, scales = carry
            following = self._scales(tile, step + 1, place)  # Early, to hide their latency.
            multiply = functools.partial(self._multiply, tile.steps_before + step, place)
            sums = pl.run_scoped(multiply, *[plgpu.ACC(shape, jnp.float32)] * self.planes)
            for plane, scale in enumerate(scales):
                repeated = lax.broadcast_in_dim(scale.astype(jnp.float32), shape, [M])
                sums[plane] *= plgpu.layout_cast(repeated, self.layout)
            return list(map(lax.add, totals, sums)), following

        shape = self.warpgroup_tile
        zeros = [fill(shape, 0, jnp.float32, self.layout)] * self.planes
        return lax.fori_loop(0, tile.k_steps, add, (zeros, self._scales(tile, 0, place)))[0]

    def _multiply(self, step: Index, place: Place, *accumulators: Ref) -> Planes:
        stage = self.wait(step, place)
        words, tokens = self._factors(stage, place)[0]
        words = plgpu.load(words, layout=self.layout)
        planes = [self._unpacked(words, x, tokens.dtype) for x in range(self.planes)]
        for accumulator, plane in zip(accumulators, planes, strict=True):
            plgpu.wgmma(accumulator, plane, tokens)
        plgpu.commit_smem()  # Orders the threads' loads before TMA's next write to the stage.
        release_after_wgmma([self.pipeline], step)
        return [accumulator[...] for accumulator in accumulators]

    def _scales(self, tile: WorkTile, step: Index, place: Place) -> Planes:
        if self.scales is None:
            return []
        group = jnp.minimum(
            divide(tile.k_start + step, self.steps_a_group)[0], len(self.scales) - 1
        )
        height, down = self.warpgroup_tile[M], tile.position[self.a.matrices.rows]
        rows = pl.ds((down * self.consumers[M] + place[M]) * height, height)
        windows = (self.scales.at[group, rows, plane] for plane in range(self.planes))
        return [plgpu.load(x, layout=self.layout.reduce(N), optimized=False) for x in windows]

    def _unpacked(self, words: jax.Array, plane: int, dtype: Any) -> jax.Array:
        """An integer's bits become the low ones of a float, from which a subtraction leaves it."""
        bits = 16 // self.planes

        def field(mask: int, flip: int) -> jax.Array:
            if self.is_interpreted:
                return (words >> np.uint16(plane * bits)) & np.uint16(mask) ^ np.uint16(flip)
            return inline_ptx.bit_field(words, plane * bits, mask, flip, self.layout)

        if self.weight_dtype in FP8:
            narrow = lax.shift_right_logical(words, np.uint16(plane * bits)).astype(jnp.uint8)
            narrow = lax.bitcast_convert_type(narrow, jnp.dtype(self.weight_dtype))
            return narrow.astype(jnp.float32).astype(dtype)
        sign, unit = 1 << bits - 1, 2 ** jnp.finfo(dtype).nmant  # The float whose last place is 1.

        def as_float(mask: int, flip: int = 0) -> jax.Array:
            pattern = int(np.array(unit, dtype).view(np.uint16)) | flip
            return lax.bitcast_convert_type(field(mask, pattern), dtype)

        if sign < unit:
            return as_float(2 * sign - 1, sign) - float(unit + sign)
        return as_float(sign - 1) - as_float(sign)  # In bf16, an int8's sign bit doubles `unit`.
