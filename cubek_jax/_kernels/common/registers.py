"""Moves tiles between device memory and registers, for memory-bound kernels.

These have no hardware bounds check, so a tile never overhangs. The last one along a ragged axis
is moved back to fit, and overlaps its neighbour.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import WARP_THREADS, WARPGROUP_WARPS, ThreadTile
from cubek_jax._arch.thread_tile import MAX_TILE_SPAN, tile_span
from cubek_jax._compat import pallas
from cubek_jax._core import FP8
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import BLOCK, Ref

type Starts = dict[int, Index]  # Where a tile begins, along each of its axes.


def fill(shape: tuple[int, ...], value: Any, dtype: Any, layout: Any) -> jax.Array:
    """Makes a tile of one value. `layout` is None for a scalar."""
    tile = lax.full(shape, value, dtype)
    return tile if layout is None else plgpu.layout_cast(tile, layout)


def thread_layout(tile: ThreadTile, axes: Sequence[int]) -> Any:
    """Returns the register layout of a value that has these of the tile's axes, in this order."""
    warps, lanes, vectors = (
        [level[axis] for axis in axes] for level in (tile.warps, tile.lanes, tile.vectors)
    )
    per_warp = [count * vector for count, vector in zip(lanes, vectors, strict=True)]
    per_block = [count * size for count, size in zip(warps, per_warp, strict=True)]
    # Tiled, the axes end in (*warps, *lanes, *runs, vector).
    rank = len(axes)
    return pallas.tiled_layout(
        [per_block, per_warp, vectors, [tile.vector]],
        [*_copies(WARPGROUP_WARPS, warps), *range(-3 * rank - 1, -2 * rank - 1)],
        [*_copies(WARP_THREADS, lanes), *range(-2 * rank - 1, -rank - 1)],
    )


@dataclass(frozen=True)
class Registers:
    """Loads, reduces and stores a `ThreadTile`. Values omit the axes where the tile has size 1."""

    tile: ThreadTile

    def __post_init__(self) -> None:
        # A breach passes the compiler, and is wrong on a GPU.
        tile = self.tile
        assert tile.extents[-1] % tile.vector == 0, f"misaligned vectors: {tile}"

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.tile.shape) if size > 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.tile.shape if size > 1)

    @property
    def layout(self) -> Any:
        return thread_layout(self.tile, self.axes) if self.axes else None

    def full(self, value: Any, dtype: Any) -> jax.Array:
        return fill(self.shape, value, dtype, self.layout)

    def offsets(self, axis: int) -> jax.Array:
        """Returns each element's index along `axis`, counted from the start of the tile."""
        if axis not in self.axes:
            return self.full(0, jnp.int32)
        dimension = self.axes.index(axis)
        return plgpu.broadcasted_iota(jnp.int32, self.shape, dimension, layout=self.layout)

    def load(
        self,
        gmem: Ref,
        starts: Starts,
        axes: Sequence[int],
        dtype: Any = None,
        *,
        without: int | None = None,
    ) -> jax.Array:
        """Reads an array that has only `axes`, and broadcasts it along the rest but `without`."""
        part, dtype = self.load_reduced(gmem, starts, axes), gmem.dtype if dtype is None else dtype
        kept = [axis for axis in self.axes if axis != without]
        shape, layout = tuple(self.tile.shape[axis] for axis in kept), self._layout_of(kept)
        present = tuple(i for i, axis in enumerate(kept) if axis in axes)
        if not present:
            return fill(shape, _convert_scalar(part, dtype), dtype, layout)
        part = part.astype(dtype)
        if len(present) == len(kept):
            return part
        return plgpu.layout_cast(lax.broadcast_in_dim(part, shape, present), layout)

    def load_reduced(self, gmem: Ref, starts: Starts, axes: Sequence[int]) -> jax.Array:
        """Reads an array that has only `axes`, as a reduction along the others would leave it."""
        window, layout = self._window(gmem, starts, axes), self._layout_of(axes)
        return window[...] if layout is None else plgpu.load(window, layout=layout, optimized=False)

    def store(self, gmem: Ref, starts: Starts, axes: Sequence[int], value: jax.Array) -> None:
        pallas.store(self._window(gmem, starts, axes), value.astype(gmem.dtype))

    def reduce(self, op: Callable[..., jax.Array], value: jax.Array, axis: int) -> jax.Array:
        """Applies `op`, such as `lax.reduce_sum`, along one of the tile's axes."""
        if axis not in self.axes:
            return value
        at, threads = self.axes.index(axis), self.tile.lanes[axis] * self.tile.warps[axis]
        if op is lax.reduce_sum and value.dtype == jnp.float32 and value.shape[at] <= threads:
            # A lane would fuse its own product into the first sum, and take its neighbour's
            # rounded. Lanes then store different totals to one place. This rounds both.
            value += 0.0
        return op(value, (at,))

    def broadcast(self, value: jax.Array, axis: int, size: int | None = None) -> jax.Array:
        """Broadcasts a value that lacks `axis` along it, to the tile's size or to `size`."""
        if axis not in self.axes:
            return value
        others = [i for i, each in enumerate(self.axes) if each != axis]
        shape = [size if size and a == axis else self.tile.shape[a] for a in self.axes]
        return plgpu.layout_cast(lax.broadcast_in_dim(value, shape, others), self.layout)

    def start(self, axis: int, number: Index) -> Index:
        """Returns the index at which tile `number` begins along `axis`."""
        size, extent = self.tile.shape[axis], self.tile.extents[axis]
        if extent % size == 0:
            return number * size
        unit = math.gcd(size, extent)  # Multiplying last shows the compiler the alignment.
        return jnp.minimum(number * (size // unit), (extent - size) // unit) * unit

    def repeated(self, axis: int, number: Index) -> jax.Array | None:
        """Marks where tile `number` overlaps the one before. Returns None if no tile does."""
        if self.tile.whole_tiles[axis] == self.tile.covering_tiles[axis]:
            return None
        return self.offsets(axis) < number * self.tile.shape[axis] - self.start(axis, number)

    def visit_own(self, numbers: dict[int, Index], visit: Callable[[Starts], None]) -> None:
        """Visits the tile with these numbers, one of `tile.whole_tiles` along each axis.

        The owner of the last whole tile of a ragged axis also takes the overlapping one after it,
        so no element has two writers.
        """

        def descend(axes: Sequence[int], starts: Starts) -> None:
            if not axes:
                return visit(starts)
            axis, number = axes[0], numbers[axes[0]]
            whole = self.tile.whole_tiles[axis]

            def take(step: Index) -> None:
                descend(axes[1:], starts | {axis: self.start(axis, number + step)})

            if whole == self.tile.covering_tiles[axis]:
                take(0)
            else:
                pl.loop(0, 2 if whole == 1 else 1 + (number == whole - 1).astype(jnp.int32))(take)

        descend(list(numbers), {})

    def _layout_of(self, axes: Sequence[int]) -> Any:
        """Returns the layout of a value that has only these axes, or None for a scalar."""
        absent = tuple(i for i, axis in enumerate(self.axes) if axis not in axes)
        if len(absent) == len(self.axes):
            return None
        return self.layout.reduce(absent) if absent else self.layout

    def _window(self, gmem: Ref, starts: Starts, axes: Sequence[int]) -> Ref:
        if not axes:
            return gmem
        sizes = self.tile.shape
        span = tile_span([sizes[axis] for axis in axes], gmem.shape)
        assert span <= MAX_TILE_SPAN, f"offsets overflow: {self.tile}"
        window = gmem.at[
            tuple(pl.ds(starts[a], sizes[a]) if sizes[a] > 1 else starts[a] for a in axes)
        ]
        present = [axis for axis in axes if sizes[axis] > 1]
        if present == sorted(present):
            return window
        return window.transpose(tuple(map(present.index, sorted(present))))


def _convert_scalar(x: jax.Array, dtype: Any) -> jax.Array:
    """Casts a scalar. Mosaic converts fp8 only in a tile, so that becomes a one-element tile."""
    if x.dtype.name not in FP8:
        return x.astype(dtype)
    layout = thread_layout(ThreadTile((1,), repeats=(1,), warps=(1,), lanes=(1,)), [0])
    return fill((1,), x, x.dtype, layout).astype(dtype).sum(0)


def _copies(available: int, used: Sequence[int]) -> list[Any]:
    spare = available // math.prod(used)
    return [plgpu.Replicated(spare)] if spare > 1 else []


def varying_zero(step: Index) -> Index:
    """Returns a zero that, to the compiler, seems to change with `step`.

    The compiler cannot hoist what is computed from it, such as wgmma descriptors, which would
    otherwise stay in registers through the loop and spill.
    """
    return lax.shift_right_logical(
        lax.optimization_barrier(step | lax.axis_index(BLOCK)), jnp.int32(31)
    )
