"""Copies tiles between device memory and shared memory with TMA."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import VECTOR_BYTES, Buffer, mosaic
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import shared_memory, tile_ops
from cubek_jax._kernels.common.indexing import Index, divide
from cubek_jax._kernels.common.launch import CLUSTER, Part, Ref
from cubek_jax._kernels.common.shared_memory import operand_part as operand_part
from cubek_jax._kernels.common.shared_memory import span as span


class _Aliased(Part):
    union: Any


def allocate(buffer: Buffer) -> object:
    """Allocates a buffer. Ragged rows add an untiled view, which TMA fills from any row count.

    The two agree only if a row is one swizzle wide. `as_read` and `as_copied` each pick one.
    """
    if not (buffer.has_ragged_rows and buffer.swizzle):
        return shared_memory.allocate(buffer)
    assert buffer.shape[-1] * jnp.dtype(buffer.dtype).itemsize == buffer.swizzle
    both: Any = [shared_memory.allocate(buffer._replace(is_tiled=x)) for x in (True, False)]
    return _Aliased(union=plgpu.RefUnion(*both))


def as_read(smem: Ref) -> Ref:
    return smem.union[0] if isinstance(smem, _Aliased) else smem


def as_copied(smem: Ref) -> Ref:
    return smem.union[1] if isinstance(smem, _Aliased) else smem


def window(gmem: Ref, parts: Sequence[tuple[Index, int | None]], *, tiled: bool) -> Ref:
    """Slices each axis by `span(number, size)`, or indexes it by `number` if the size is None."""
    granules = [mosaic.SWIZZLE_ROWS if tiled else 1] * (len(parts) - 1)
    granules.append(VECTOR_BYTES // gmem.dtype.itemsize)
    return gmem.at[
        tuple(
            span(number, size, granule) if size else number
            for (number, size), granule in zip(parts, granules, strict=True)
        )
    ]


def load(gmem: Ref, smem: Ref, barrier: Ref, *, multicast: bool = False) -> None:
    """Starts a copy. What lies past the array's edge arrives as zeros."""
    plgpu.copy_gmem_to_smem(gmem, smem, barrier, collective_axes=CLUSTER if multicast else None)


def strip_layout(width: int) -> Any:
    """Returns a register layout for eight rows of a buffer whose swizzle has `width` elements."""
    tiles = (mosaic.SWIZZLE_ROWS, width), (2, width), (1, width // 16)
    return pallas.tiled_layout(tiles, [-6], [-4, -3])


def zero_rows_from(smem: Ref, first: Index, swizzle: int, stop: Index | None = None) -> None:
    """Zeroes rows `first` to `stop` or the end, eight at a time, to take few registers."""
    height, width = shape = mosaic.SWIZZLE_ROWS, swizzle // smem.dtype.itemsize
    layout = strip_layout(width)

    @pl.loop(
        divide(first, height)[0],
        smem.shape[0] // height if stop is None else divide(stop + height - 1, height)[0],
    )
    def _(down: Index) -> None:
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
        is_past = row >= first - down * height
        is_past = is_past if stop is None else is_past & (row < stop - down * height)
        for across in range(0, smem.shape[1], width):
            strip = smem.at[span(down, height), across : across + width]
            values = plgpu.load(strip, layout=layout, optimized=False)
            pallas.store(strip, tile_ops.mask(values, is_past, 0))


def store_subtile(
    subtile: jax.Array,
    stages: Ref,
    number: int,
    count: int,
    send: Callable[[Ref], None],
    *,
    conflict_free: bool = True,
) -> None:
    """Writes the `number`th of a tile's `count` subtiles to a stage, and calls `send(stage)`.

    One stage is filled while TMA empties the other, and the last copies outlast the tile. Mosaic
    avoids bank conflicts if `conflict_free`, and refuses a layout for which it cannot.

    TMA drops what lies past the array's edge, unless the stages are unswizzled and a destination
    is contiguous. Such a destination must not overhang.
    """
    depth = stages.shape[0]
    # An uneven count makes the first subtile reuse the stage of the previous tile's last.
    plgpu.wait_smem_to_gmem(0 if number == 0 and count % depth else depth - 1, wait_read_only=True)
    stage = stages.at[number % depth]
    pallas.store(stage, subtile.astype(stages.dtype), conflict_free=conflict_free)
    plgpu.commit_smem()
    send(stage)
