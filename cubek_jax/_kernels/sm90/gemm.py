"""The warp-specialised matmul: a tile scheduler, a main loop and an epilogue, each replaceable."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._core import View
from cubek_jax._kernels.common import indexing, launch
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, WorkTile
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.mainloop import Mainloop, Operand
from cubek_jax._kernels.sm90.pipeline import specialise


class TmaEpilogue(Part):
    """Applies an `Epilogue` to one subtile at a time, and stores it through shared memory."""

    out: Operand  # Its tile is a subtile, and each consumer has stages of its own.
    epilogue: Epilogue
    operands: Sequence[Ref]  # The epilogue's. Each varies along n, and perhaps the batch.
    views: Sequence[View]

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index) -> None:
        """Stores `mainloop.multiply`'s result. It calls that itself, to start its loads first."""
        place = indexing.unravel(warpgroup, mainloop.consumers)
        counts = [n // size for n, size in zip(mainloop.warpgroup_tile, self.out.tile, strict=True)]
        sides = self.out.matrices.rows, self.out.matrices.columns

        def subtile_at(*within: int) -> Position:
            """From blocks to warpgroups, and from those to subtiles."""
            levels = zip(sides, mainloop.consumers, place, counts, within, strict=True)
            return tile.position | {
                side: (tile.position[side] * consumers + consumer) * count + subtile
                for side, consumers, consumer, count, subtile in levels
            }

        # Operands are loaded one subtile ahead. Held whole through the main loop, they can spill.
        @functools.cache
        def vectors(column: int) -> list[jax.Array]:
            return list(self._load(subtile_at(0, column), mainloop.layout))

        def apply(subtile: jax.Array, column: int) -> jax.Array:
            vectors(min(column + 1, counts[1] - 1))
            operands = [_along_columns(x, subtile, mainloop.layout) for x in vectors(column)]
            return self.epilogue.apply(self.epilogue.added(subtile, *operands), *operands)

        vectors(0)
        tma.store_subtiles(
            mainloop.multiply(tile, place),
            self.out.smem.at[warpgroup],
            lambda row, column: self.out.window(subtile_at(row, column)),
            epilogue=apply,
            conflict_free=mainloop.layout == plgpu.Layout.WGMMA,
        )

    def _load(self, at: Position, layout: Any) -> Iterator[jax.Array]:
        """A subtile past the result's edge is dropped, so any part of an operand suits it."""
        width = self.out.tile[1]
        for gmem, (*batch, columns) in zip(self.operands, self.views, strict=True):
            start = jnp.minimum(at[columns] * width, gmem.shape[-1] - width)
            window = gmem.at[(*(at[axis] for axis in batch), pl.ds(start, width))]
            yield plgpu.load(window, layout=layout.reduce(0), optimized=False)


def _along_columns(vector: jax.Array, like: jax.Array, layout: Any) -> jax.Array:
    return plgpu.layout_cast(
        lax.broadcast_in_dim(vector.astype(like.dtype), like.shape, [1]), layout
    )


def gemm(
    name: str, scheduler: PersistentScheduler, mainloop: Mainloop, epilogue: TmaEpilogue
) -> TmaEpilogue:
    """Returns the epilogue, with its results in their places."""
    *_, written = launch.launch(
        _body,
        scheduler,
        mainloop,
        epilogue,
        name=name,
        blocks=scheduler.clusters,
        cluster_size=math.prod(scheduler.cluster),
        warpgroups=math.prod(mainloop.consumers) + 1,
        approximate=True,
    )
    return written


def _body(scheduler: PersistentScheduler, mainloop: Mainloop, epilogue: TmaEpilogue) -> None:
    def producer() -> None:
        mainloop.pipeline.producer_tail(scheduler.for_each(mainloop.load))

    def consumer(warpgroup: Index) -> None:
        scheduler.for_each(lambda tile: epilogue.run(mainloop, tile, warpgroup))

    specialise(math.prod(mainloop.consumers), producer=producer, consumer=consumer)
