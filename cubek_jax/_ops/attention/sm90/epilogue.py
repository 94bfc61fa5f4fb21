"""How a consumer's accumulators leave an attention kernel."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._compat import pallas
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.attention.sm90.shared import Consumer
from cubek_jax._ops.attention.sm90.specs import DBIAS


def store_vector(consumer: Consumer, name: str, vector: jax.Array) -> None:
    """One value for each row."""
    *stack, _ = consumer.geometry.results[name].view
    at = *(consumer.position[axis] for axis in stack), consumer.rows
    pallas.store(consumer.results[name].at[at], vector)


def store_matrix(consumer: Consumer, name: str, matrix: jax.Array, *, after: str = "") -> None:
    """A result with no accumulator leaves `after` one of its shape, through the same buffer."""
    geometry, array, owner = consumer.geometry, consumer.geometry.results[name], after or name

    def destination(across: Index, width: int) -> Ref:
        if geometry.spec is DBIAS:
            across += consumer.position["s"] * (matrix.shape[1] // width)
        sides = {geometry.rows: (consumer.tile, len(matrix)), array.view[-1]: (across, width)}
        parts = [sides.get(axis) or (consumer.position[axis], None) for axis in array.view]
        return tma.window(consumer.results[name], parts, tiled=True)

    if role := geometry.reused_operand(owner, array.dtype):
        smem = consumer.own_rows(role)
        if after:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every warp's wgmmas are then done with the operand.
        smem[...] = matrix.astype(array.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, destination(0, matrix.shape[1]))
    else:
        stages = consumer.shared.subtiles[owner].at[consumer.warpgroup]
        tma.store_subtiles(
            [matrix], stages, lambda _, across: destination(across, stages.shape[-1])
        )
