"""The multistage matmul: a tile scheduler, a main loop and an epilogue, each replaceable.

Each block takes one tile. The GPU then overlaps one block's epilogue with another's main loop.
"""

import jax

from cubek_jax._kernels.common import indexing, launch
from cubek_jax._kernels.gemm.mainloop import Writer
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler
from cubek_jax._kernels.sm80.mainloop import MultistageMainloop


def gemm(
    name: str, scheduler: PersistentScheduler, mainloop: MultistageMainloop, epilogue: Writer
) -> list[jax.Array]:
    assert scheduler.clusters == scheduler.tiles, "a second tile would race with the first"
    *_, written = launch.launch(
        _body,
        scheduler,
        mainloop,
        epilogue,
        name=name,
        blocks=scheduler.clusters,
        warpgroups=mainloop.threads.warpgroups,
        approximate=True,
    )
    return written.results


def _body(scheduler: PersistentScheduler, mainloop: MultistageMainloop, epilogue: Writer) -> None:
    warpgroup = mainloop.threads.warpgroup
    place = indexing.unravel(warpgroup, mainloop.consumers)
    scheduler.for_each(lambda tile: epilogue.run(mainloop, tile, warpgroup, place))
