"""How a consumer's accumulators leave an attention kernel."""

import functools
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._backends.sm90 import tma
from cubek_jax._backends.sm90.attention import packed_rows
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref


def store_matrix(consumer: Any, name: str, matrix: jax.Array, *, after: str = "") -> None:
    """A result with no accumulator leaves `after` one of its shape, through the same buffer."""
    geometry, array, owner = consumer.geometry, consumer.geometry.results[name], after or name

    def destination(across: Index, width: int) -> Ref:
        if geometry.spec.streams_rows:
            across += consumer.position["s"] * (matrix.shape[1] // width)
        sides = {geometry.rows: (consumer.tile, len(matrix)), array.view[-1]: (across, width)}
        parts = [sides.get(axis) or (consumer.position[axis], None) for axis in array.view]
        return tma.window(consumer.results[name], parts, tiled=True)

    if name in geometry.moved_by_threads:
        packed_rows.store(consumer, consumer.results[name], matrix)
    elif role := geometry.reused_operand(owner, array.dtype):
        smem = consumer.own_rows(role)
        if after:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every warp's wgmmas are then done with the operand.
        smem[...] = matrix.astype(array.dtype)
        plgpu.commit_smem()
        stage = consumer.shared.stage_to_copy(role, consumer.row_stage)
        own = tma.operand_part(stage, 0, consumer.warpgroup, len(matrix), False)
        plgpu.copy_smem_to_gmem(own, destination(0, matrix.shape[1]))
    else:
        stages = consumer.shared.subtiles[owner].at[consumer.warpgroup]
        subtiles = tile_ops.cut(matrix, 1, stages.shape[-1])
        for number, subtile in enumerate(subtiles):
            gmem = destination(number, stages.shape[-1])
            send = functools.partial(plgpu.copy_smem_to_gmem, dst=gmem)
            tma.store_subtile(subtile, stages, number, len(subtiles), send)
