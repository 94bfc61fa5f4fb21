"""How a warpgroup's accumulators leave an attention kernel."""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax import _compat
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.sm90 import tma
from cubek_jax._ops.attention.sm90.scores import Worker


def store_vector(worker: Worker, name: str, vector: jax.Array) -> None:
    """One value for each row."""
    *stack, _ = worker.walk.geometry.results[name].view
    at = *(worker.position[axis] for axis in stack), worker.rows
    _compat.store(worker.walk.refs.results[name].at[at], vector)


def store_matrix(worker: Worker, name: str, matrix: jax.Array, *, after: str = "") -> None:
    """Starts the copies, for which the kernel must wait before it ends.

    A result that is no product leaves `after` one of its shape, through the same shared memory.
    """
    geometry, refs = worker.walk.geometry, worker.walk.refs
    array, product = geometry.results[name], after or name

    def destination(across: Index, width: int) -> Ref:
        if geometry.writes_logits:
            across += worker.position["s"] * (matrix.shape[1] // width)
        sides = {geometry.rows: (worker.tile, len(matrix)), array.view[-1]: (across, width)}
        parts = [sides.get(axis) or (worker.position[axis], None) for axis in array.view]
        return tma.window(refs.results[name], parts, tiled=True)

    if factor := geometry.reused_factor(product, array.dtype):
        smem = worker.own_rows(refs.buffers[factor].at[0])
        if after:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every warp's wgmmas are then done with the factor.
        smem[...] = matrix.astype(array.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, destination(0, matrix.shape[1]))
    else:
        tma.store_in_pieces(
            [matrix],
            refs.staging[product].at[worker.warpgroup],
            lambda _, across: destination(across, geometry.staging[product].shape[1]),
            finish=lambda piece, _: piece,
            conflict_free=True,
        )
