"""Stores a matmul's result without TMA: subtiles cross shared memory, and leave as whole rows."""

from dataclasses import replace

import jax
from jax.experimental import pallas as pl

from cubek_jax._arch import mosaic
from cubek_jax._backends.sm80 import copies
from cubek_jax._backends.sm80.matmul.mainloop import Operand, Windows
from cubek_jax._backends.sm80.mma import Warps
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import shared_memory
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import varying_zero
from cubek_jax._kernels.gemm.subtiles import Source, Subtile, SubtileEpilogue


class DirectSource(Source):
    """Loads an epilogue's operand straight into registers, in pairs. Its row length is even."""

    operand: Windows

    def read(self, subtile: Subtile) -> jax.Array:
        return self.operand.window(subtile.at).load(self.operand.tile, subtile.layout)


class StagedEpilogue(SubtileEpilogue):
    out: Operand
    warps: Warps | None  # The FMA matmul has None.

    def store(self, value: jax.Array, gmem: Ref, subtile: Subtile, number: int, count: int) -> None:
        """Stores a subtile. Two stages alternate, so one barrier orders both reads and writes."""
        stages = self.out.stages
        stage = subtile.warpgroup * mosaic.STORE_STAGES + number % mosaic.STORE_STAGES
        if self.warps:
            self.warps.store(stages, stage, value.astype(gmem.dtype))
        else:
            pallas.store(stages.smem.at[stage], value.astype(gmem.dtype))

        # The branch is always taken. It keeps ptxas from starting on every subtile at once.
        @pl.when(varying_zero(number) == 0)
        def _() -> None:
            shared_memory.warpgroup_barrier()
            window = replace(self.out, gmem=gmem).window(subtile.at)
            copies.store(stages, stage, window)
