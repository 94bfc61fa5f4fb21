"""Copies between device memory and swizzled shared memory."""

import itertools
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


def span(number: Index, size: int) -> pl.Slice:
    """The `number`th run of `size` elements, which may overhang the array.

    Nothing checks an offset that is known only at run time, and a misaligned one reads the wrong
    data on a GPU alone. So every offset is made here, as a multiple of a size that is checked.
    """
    assert size % budgets.SWIZZLE_ROWS == 0, f"{size} is not a multiple of {budgets.SWIZZLE_ROWS}"
    if isinstance(number, int):  # Pallas lets a slice overhang only from a run-time start.
        number += 0 * lax.axis_index(BLOCK)
    return pl.Slice(number * size, size)


def load(gmem: Ref, smem: Ref, barrier: Ref, *, multicast: bool = False) -> None:
    """Starts a copy. What lies past the array's edge arrives as zeros."""
    plgpu.copy_gmem_to_smem(gmem, smem, barrier, collective_axes=CLUSTER if multicast else None)


def operand_part(smem: Ref, axis: int, number: Index, size: int, transposed: bool) -> Ref:
    """One worker's rows (`axis` 0) or columns (1) of a slot, which may hold the transpose."""
    stored_axis = 1 - axis if transposed else axis
    if size != smem.shape[stored_axis]:
        smem = smem.at[(slice(None),) * stored_axis + (span(number, size),)]
    return smem.transpose((1, 0)) if transposed else smem


def store_in_pieces(
    values: Sequence[jax.Array], slots: Ref, destination: Callable[[int, int], Ref]
) -> None:
    """Sends accumulators out piece by piece, filling one slot while TMA empties the other.

    `values` lie side by side, and `destination(row, column)`, counted in pieces, is where one
    goes. What lies past the array's edge is dropped.
    The last copies are still running when this returns.
    """
    count, height, width = slots.shape
    strips = [x[:, at : at + width] for x in values for at in range(0, x.shape[1], width)]
    pieces = list(itertools.product(range(len(values[0]) // height), range(len(strips))))
    for number, (row, column) in enumerate(pieces):
        # An uneven count makes the first piece reuse the slot of the previous tile's last.
        in_flight = 0 if number == 0 and len(pieces) % count else count - 1
        plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
        slot = slots.at[number % count]
        slot[...] = strips[column][row * height : (row + 1) * height].astype(slots.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(slot, destination(row, column))
