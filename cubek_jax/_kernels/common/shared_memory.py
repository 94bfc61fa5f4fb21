"""Allocates and slices shared memory, and synchronises the threads that use it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import Buffer, mosaic
from cubek_jax._compat import architecture
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import BLOCK, Ref


def transforms(buffer: Buffer) -> tuple[Any, ...]:
    if not buffer.swizzle:
        return ()
    swizzle = plgpu.SwizzleTransform(buffer.swizzle)  # type: ignore[abstract]
    tile = mosaic.SWIZZLE_ROWS, buffer.swizzle // jnp.dtype(buffer.dtype).itemsize
    return (plgpu.TilingTransform(tile), swizzle) if buffer.is_tiled else (swizzle,)  # type: ignore[abstract]


def allocate(buffer: Buffer) -> object:
    """Makes the scratch memory that `launch` turns into a reference."""
    return plgpu.SMEM(buffer.shape, jnp.dtype(buffer.dtype), transforms=transforms(buffer))


def warpgroup_barrier() -> None:
    """Synchronises a warpgroup. `commit_smem` does so, but aborts LLVM on GPUs before Hopper."""
    if architecture.version() >= (9, 0):
        plgpu.commit_smem()
    else:
        plgpu.inline_mgpu()(lambda _: utils.warpgroup_barrier())()


def span(number: Index, size: int, granule: int = mosaic.SWIZZLE_ROWS) -> pl.Slice:
    """Returns the slice of the `number`th run of `size` elements, which may overhang the array.

    Nothing checks an offset that is known only at run time, and a misaligned one reads the wrong
    data on a GPU alone. So every offset is made here, as a multiple of a size that is checked.
    """
    assert size % granule == 0, f"{size} is not a multiple of {granule}"
    if isinstance(number, int):  # Pallas lets a slice overhang only from a run-time start.
        number += 0 * lax.axis_index(BLOCK)
    return pl.Slice(number * size, size)


def operand_part(smem: Ref, axis: int, number: Index, size: int, transposed: bool) -> Ref:
    """Returns a worker's rows (`axis` 0) or columns (1) of a stage, which may be `transposed`."""
    stored_axis = 1 - axis if transposed else axis
    if size != smem.shape[stored_axis]:
        smem = smem.at[(slice(None),) * stored_axis + (span(number, size),)]
    return smem.transpose((1, 0)) if transposed else smem
