"""Checks what wgmma and TMA require of a GPU and of an array, for matmuls and attention."""

from collections.abc import Mapping, Sequence

from cubek_jax._arch import VECTOR_BYTES, Buffer, Device, mosaic
from cubek_jax._core import ITEMSIZE, Slice, TileMatmulKind, require, round_up

TICKETS = Buffer((2,), "int32")  # A producer passes tile numbers to its consumers through this.


def require_wgmma(device: Device, kind: TileMatmulKind | None) -> None:
    limit = f"it needs compute capability 9.0, and {device} has {device.arch.compute_capability}"
    is_offered = TileMatmulKind.WGMMA in device.arch.tensor_cores
    require(is_offered, "tile_matmul", kind, f"{limit}; use TileMatmulKind.MMA")


def padded(
    shape: Sequence[int], row_axis: int, dtype: str, swizzle: int, *, any_rows: bool = False
) -> tuple[int, ...]:
    """Pads `shape` by the least that lets TMA copy it into a wgmma operand's buffer.

    Mosaic cuts the array into tiles of 8 rows by one swizzle width, so each side must be a
    multiple of that, or smaller than it. Rows must start on 16-byte boundaries in any case.
    A buffer that is one tile wide can be filled as if it had no tiles, and so takes `any_rows`.
    """
    shape, width = list(shape), swizzle // ITEMSIZE[dtype]
    if not any_rows and shape[row_axis] >= mosaic.SWIZZLE_ROWS:
        shape[row_axis] = round_up(shape[row_axis], mosaic.SWIZZLE_ROWS)
    shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype] if shape[-1] < width else width)
    return tuple(shape)


def is_ragged(rows: int) -> bool:
    """Says whether an array of `rows` rows makes TMA fill a buffer as if it had no tiles."""
    return rows > mosaic.SWIZZLE_ROWS and rows % mosaic.SWIZZLE_ROWS != 0


def can_read(
    part: Slice,
    row_axis: int,
    dtype: str,
    swizzle: int,
    tiles: Mapping[int, int],
    *,
    any_rows: bool,
) -> bool:
    """Says whether TMA can copy tiles out of a slice.

    `tiles` has a tile's size along each axis on which an overhang must read zeros. Those come only
    after the end of the whole array.
    """
    return (
        padded(part.whole, row_axis, dtype, swizzle, any_rows=any_rows) == part.whole
        and part.starts[row_axis] % mosaic.SWIZZLE_ROWS == 0
        and part.starts[-1] * ITEMSIZE[dtype] % swizzle == 0
        and all(
            part.shape[x] % n == 0 or part.box[x].stop == part.whole[x] for x, n in tiles.items()
        )
    )
