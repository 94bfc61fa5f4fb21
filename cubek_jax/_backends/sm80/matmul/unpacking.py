"""A main loop for quantised weights, which are unpacked between `ldmatrix` and `mma.sync`."""

from collections.abc import Sequence
from typing import Any

import jax

from cubek_jax._backends.sm80 import fp8
from cubek_jax._backends.sm80.matmul.mainloop import MmaMainloop, Summing, Tiles
from cubek_jax._core import FP8
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.gemm.mainloop import Place
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.gemm.unpacking import Unpacking


class UnpackingMainloop(MmaMainloop, Unpacking):
    @property
    def products(self) -> int:
        return self.planes

    def summing(self, tile: WorkTile, place: Place, step: Index, totals: Tiles) -> Summing:
        if self.scales is None:
            return super().summing(tile, place, step, totals)
        scales = self.load_scales(tile, step, place)  # Early, to hide their latency.
        return self.zeros(), lambda sums: self.add_scaled(totals, sums, scales)

    def factors(self, fragments: Tiles) -> Sequence[tuple[jax.Array, jax.Array]]:
        words, tokens = fragments
        return [(self.unpacked(words, x, tokens.dtype), tokens) for x in range(self.planes)]

    def unpacked(self, words: jax.Array, plane: int, dtype: Any) -> jax.Array:
        if self.weight_dtype in FP8:
            return fp8.from_halves(words, plane, self.weight_dtype, dtype, layout=self.layout)
        return super().unpacked(words, plane, dtype)
