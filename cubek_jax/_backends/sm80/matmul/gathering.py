"""Gathers one factor's rows from the tokens as it loads them, so that no copy of them is stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jax import lax

from cubek_jax._backends.sm80 import copies
from cubek_jax._backends.sm80.matmul.mainloop import MmaMainloop, Operand
from cubek_jax._backends.sm80.stages import Stages
from cubek_jax._backends.sm80.threads import Threads
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.gemm.groups import Gather
from cubek_jax._kernels.gemm.mainloop import Mainloop, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile


def tokens_by_step(
    mainloop: Mainloop, gather: Gather, threads: Threads, stages: Stages, tile: WorkTile
) -> Callable[[Index], list[Index]]:
    """Returns a function from a step to this thread's tokens. Unless they are summed, they stay."""
    axis = (mainloop.a, mainloop.b)[gather.side].matrices.view[0]
    rows = copies.rows_of_thread(threads, stages)
    if axis in dict(mainloop.k_grid):
        return lambda step: gather.tokens_of(
            tile.position | {axis: tile.k_start + step}, axis, rows
        )
    tokens = gather.tokens_of(tile.position, axis, rows)
    return lambda step: tokens


class GatheringLoads(MmaMainloop):
    """Looks a step's tokens up one step before their copies, so that no multiply waits for them."""

    gather: Gather
    tokens: Any = None  # These are for the step that is being fetched.

    @property
    def _gathered(self) -> Operand:
        return (self.a, self.b)[self.gather.side]

    def copy(self, operand: Operand, at: Position, stage: Index, when: Any) -> None:
        if operand is not self._gathered:
            return super().copy(operand, at, stage, when)
        window = operand.window(at)
        return copies.load_rows(self.threads, window, self.tokens, operand.stages, stage, when)

    def start(self, tile: WorkTile) -> None:
        for step, tokens in enumerate(list(map(self._tokens(tile), range(self.depth - 1)))):
            replace(self, tokens=tokens).fetch(tile, step, step)

    def _loop(self, tile: WorkTile, place: Place, first: Any) -> Any:
        tokens = self._tokens(tile)

        def step(step: Index, carry: Any) -> Any:
            own = replace(self, tokens=carry[0])
            return tokens(step + self.depth), own._step(tile, place, step, carry[1])

        return lax.fori_loop(0, tile.k_steps, step, (tokens(self.depth - 1), first))[1]

    def _tokens(self, tile: WorkTile) -> Callable[[Index], list[Index]]:
        return tokens_by_step(self, self.gather, self.threads, self._gathered.stages, tile)
