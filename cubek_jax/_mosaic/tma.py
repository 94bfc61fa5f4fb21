"""Copies between device memory and swizzled shared memory."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._mosaic.launch import BLOCK, CLUSTER, Index, Ref
from cubek_jax._plan import budgets


def operand_buffer(shape: Sequence[int], dtype: jnp.dtype, swizzle: int) -> object:
    """Shared memory that wgmma can read."""
    piece = budgets.SWIZZLE_ROWS, swizzle // dtype.itemsize
    transforms = plgpu.TilingTransform(piece), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def store_buffer(warpgroups: int, width: int, dtype: jnp.dtype) -> object:
    """Shared memory for `store_in_pieces`. Untiled, so the result may have any count of rows."""
    shape = (warpgroups, budgets.STORE_SLOTS, budgets.WGMMA_M, width)
    swizzles = [size for size in budgets.SWIZZLE_BYTES if size == width * dtype.itemsize]
    return plgpu.SMEM(shape, dtype, transforms=tuple(map(plgpu.SwizzleTransform, swizzles)))


def span(start: Index, size: int) -> pl.Slice:
    """A slice that may overhang the array, which Pallas allows only from a run-time start."""
    return pl.Slice(start + 0 * lax.axis_index(BLOCK) if isinstance(start, int) else start, size)


def load(gmem: Ref, smem: Ref, barrier: Ref, *, multicast: bool = False) -> None:
    """Starts a copy. What lies past the array's edge arrives as zeros."""
    plgpu.copy_gmem_to_smem(gmem, smem, barrier, collective_axes=CLUSTER if multicast else None)


def operand_rows(smem: Ref, start: Index, count: int, transposed: bool) -> Ref:
    if transposed:
        return smem.at[:, pl.ds(start, count)].transpose((1, 0))
    return smem.at[pl.ds(start, count)]


def operand_columns(smem: Ref, start: Index, count: int, transposed: bool) -> Ref:
    if transposed:
        return smem.at[pl.ds(start, count)].transpose((1, 0))
    return smem.at[:, pl.ds(start, count)]


def store_in_pieces(
    values: Sequence[jax.Array], slots: Ref, destination: Callable[[int, int, int], Ref]
) -> None:
    """Sends accumulators out piece by piece, filling one slot while TMA empties the other.

    `destination(index of the value, row, column)` is where a piece goes. What lies past the
    array's edge is dropped. The last copies are still running when this returns.
    """
    count, height, width = slots.shape
    pieces = [
        (index, row, column)
        for index, value in enumerate(values)
        for row in range(0, value.shape[0], height)
        for column in range(0, value.shape[1], width)
    ]
    for number, (index, row, column) in enumerate(pieces):
        # An uneven count makes the first piece reuse the slot of the previous tile's last.
        in_flight = 0 if number == 0 and len(pieces) % count else count - 1
        plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
        slot = slots.at[number % count]
        piece = values[index][row : row + height, column : column + width]
        slot[...] = piece.astype(slots.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(slot, destination(index, row, column))
