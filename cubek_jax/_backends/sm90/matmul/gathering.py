"""Gathers one factor's rows from the tokens with `cp.async`, since Hopper's TMA cannot."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm80 import copies
from cubek_jax._backends.sm80.matmul.gathering import tokens_by_step
from cubek_jax._backends.sm80.stages import Stages
from cubek_jax._backends.sm80.threads import Threads
from cubek_jax._backends.sm80.windows import Window
from cubek_jax._backends.sm90.matmul.mainloop import Operand, TmaMainloop
from cubek_jax._kernels.common import indexing, inline_ptx
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.gemm.groups import Gather
from cubek_jax._kernels.gemm.scheduler import WorkTile


class GatheredOperand(Operand):
    def load(self, at: Position, stage: Index, full: Ref, *, multicast: bool = False) -> None:
        """Leaves the stage, and its arrival at `full`, to `GatheringLoads`."""


class GatheringLoads(TmaMainloop):
    """The producer's threads copy the gathered factor, while TMA copies the others.

    wgmma may read a thread's copy only after that thread has waited for it, and fenced. So a step
    is announced `_lag` steps after its copies start, and those of the steps between stay in flight.
    """

    gather: Gather

    registers = 56, 224  # The producer holds a token for each row that it copies.

    @property
    def _lag(self) -> int:
        """A consumer frees a stage only once the next is full, so one step more would deadlock."""
        return self.pipeline.stages - 2

    def load(self, tile: WorkTile) -> None:
        operand, threads = (self.a, self.b)[self.gather.side], Threads(warpgroups=1, barrier=None)
        stages = Stages(smem=operand.smem, buffer=self.gather.buffer)
        tokens_at = tokens_by_step(self, self.gather, threads, stages, tile)

        def one(step: Index, tokens: list[Index]) -> Any:
            stage = self.pipeline.producer_acquire(tile.steps_before + step)
            at = tile.position | indexing.locate(tile.k_start + step, dict(self.k_grid))
            self.fill(at, stage, self.pipeline.full_at(stage))
            corner = 0, at[operand.matrices.view[1]] * stages.shape[1]
            window = Window(operand.gmem, corner, None, stages.shape)
            copies.load_rows(threads, window, tokens, stages, stage)
            threads.commit()
            ahead = tokens_at(step + 1)
            self._announce(tile, step - self._lag, in_flight=self._lag)
            return ahead

        lax.fori_loop(0, tile.k_steps, one, tokens_at(0))
        for left in reversed(range(self._lag)):
            self._announce(tile, tile.k_steps - 1 - left, in_flight=left)

    def _announce(self, tile: WorkTile, step: Index, *, in_flight: int) -> None:
        @pl.when(jnp.asarray(step) >= 0)
        def _() -> None:
            inline_ptx.issue(f"cp.async.wait_group {in_flight};")
            plgpu.commit_smem()
            stage = self.pipeline.stage(tile.steps_before + step)
            plgpu.barrier_arrive(self.pipeline.full_at(stage))
