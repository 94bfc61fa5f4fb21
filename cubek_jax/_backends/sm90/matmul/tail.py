"""Adds up the parts of a tile that a `TailScheduler` has cut: the fix-up of Stream-K.

Every part leaves its sums in device memory. The last to arrive adds them all, in the order of
their numbers, and runs the epilogue. So no block waits for another, and the bits never vary.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90.matmul.epilogue import TmaEpilogue
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import inline_ptx, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile


class TailEpilogue(Part):
    whole: TmaEpilogue
    partials: Ref  # [tiles x consumers, parts, subtiles across, rows, a subtile's columns]
    counters: Ref  # Each consumer's part of each tile has a counter.
    arrivals: Ref  # Each consumer learns here how many parts came before its own.

    @property
    def results(self) -> list[Ref]:
        return self.whole.results

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None:
        if tile.tail is None:
            return self.whole.run(mainloop, tile, warpgroup, place)
        (number, part), (_, parts, *_, width) = tile.tail, self.partials.shape
        slot = (number * mainloop.consumers[M] + place[M]) * mainloop.consumers[N] + place[N]
        sums = mainloop.multiply(tile, place)
        for across, strip in enumerate(x for each in sums for x in tile_ops.cut(each, 1, width)):
            pallas.store(self.partials.at[slot, part, across], strip)
        plgpu.commit_smem()  # After this barrier, one thread's atomic stands for all of them.
        inline_ptx.draw_ticket(self.counters.at[slot], self.arrivals.at[warpgroup])
        plgpu.commit_smem()
        summed: Any = _Summed(mainloop, self.partials.at[slot])
        is_last = self.arrivals[warpgroup] == parts - 1
        return pl.when(is_last)(lambda: self.whole.run(summed, tile, warpgroup, place))


@dataclass(frozen=True)
class _Summed:
    """Stands in for the finished main loop: its `multiply` adds up the stored partial sums."""

    mainloop: Mainloop
    partials: Ref

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mainloop, name)

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        def load(part: Index) -> list[jax.Array]:
            strips = (self.partials.at[part, across] for across in range(self.partials.shape[1]))
            return [plgpu.load(x, layout=self.mainloop.layout, optimized=False) for x in strips]

        def add(part: Index, sums: list[jax.Array]) -> list[jax.Array]:
            return list(map(lax.add, sums, load(part)))

        return lax.fori_loop(1, self.partials.shape[0], add, load(0))
