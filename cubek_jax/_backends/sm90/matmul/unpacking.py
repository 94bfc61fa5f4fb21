"""A main loop for quantised weights, which are unpacked on their way to a wgmma."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90.matmul.mainloop import WgmmaMainloop
from cubek_jax._backends.sm90.pipeline import release_after_wgmma
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import fill
from cubek_jax._kernels.gemm.mainloop import Place
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.gemm.unpacking import Planes, Unpacking


class UnpackingMainloop(WgmmaMainloop, Unpacking):
    def multiply(self, tile: WorkTile, place: Place) -> Planes:
        def add(step: Index, carry: tuple[Planes, Planes]) -> tuple[Planes, Planes]:
            totals, scales = carry
            following = self.load_scales(tile, step + 1, place)  # Early, to hide their latency.
            multiply = functools.partial(self._multiply, tile.steps_before + step, place)
            sums = pl.run_scoped(multiply, *[plgpu.ACC(shape, jnp.float32)] * self.planes)
            return self.add_scaled(totals, sums, scales), following

        shape = self.warpgroup_tile
        zeros = [fill(shape, 0, jnp.float32, self.layout)] * self.planes
        return lax.fori_loop(0, tile.k_steps, add, (zeros, self.load_scales(tile, 0, place)))[0]

    def _multiply(self, step: Index, place: Place, *accumulators: Ref) -> Planes:
        stage = self.wait(step, place)
        words, tokens = self._factors(stage, place)[0]
        words = plgpu.load(words, layout=self.layout)
        planes = [self.unpacked(words, x, tokens.dtype) for x in range(self.planes)]
        for accumulator, plane in zip(accumulators, planes, strict=True):
            plgpu.wgmma(accumulator, plane, tokens)
        plgpu.commit_smem()  # Orders the threads' loads before TMA's next write to the stage.
        release_after_wgmma([self.pipeline], step)
        return [accumulator[...] for accumulator in accumulators]
