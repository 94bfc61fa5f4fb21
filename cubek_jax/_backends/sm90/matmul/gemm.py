"""The warp-specialised matmul: a tile scheduler, a main loop and an epilogue, each replaceable."""

import functools
import math

import jax
from jax.experimental import pallas as pl

from cubek_jax._backends.sm90.matmul.mainloop import TmaMainloop
from cubek_jax._backends.sm90.pipeline import specialise
from cubek_jax._kernels.common import indexing, launch
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.gemm.mainloop import Writer
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, WorkTile
from cubek_jax._ops.matmul.tiled.geometry import Geometry


def launch_gemm(
    geometry: Geometry,
    name: str,
    scheduler: PersistentScheduler,
    mainloop: TmaMainloop,
    epilogue: Writer,
) -> list[jax.Array]:
    *_, written = launch.launch(
        _body,
        scheduler,
        mainloop,
        epilogue,
        name=name,
        blocks=scheduler.clusters,
        cluster_size=math.prod(scheduler.cluster),
        warpgroups=geometry.consumers + 1,
        approximate=True,
    )
    return written.results


def _body(scheduler: PersistentScheduler, mainloop: TmaMainloop, epilogue: Writer) -> None:
    def team_of(tile: WorkTile) -> Index:
        return indexing.divide(tile.wave, mainloop.teams)[1] if mainloop.teams > 1 else 0

    def producer() -> None:
        steps = scheduler.for_each(lambda tile: mainloop.serving(team_of(tile)).load(tile))
        mainloop.pipeline.producer_tail(steps)

    def consumer(warpgroup: Index) -> None:
        team, *place = indexing.unravel(warpgroup, (mainloop.teams, *mainloop.consumers))

        def take(tile: WorkTile) -> None:
            run = functools.partial(epilogue.run, mainloop.serving(team), tile, warpgroup, place)
            pl.when(team_of(tile) == team)(run)

        scheduler.for_each(take)

    count = mainloop.teams * math.prod(mainloop.consumers)
    specialise(count, producer=producer, consumer=consumer)
