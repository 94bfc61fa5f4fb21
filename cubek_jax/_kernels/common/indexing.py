"""Which tiles a block works on, and in what order."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.launch import BLOCK, Index


def divide(index: Index, size: int) -> tuple[Index, Index]:
    """`divmod` for indices, which are never negative. Unsigned, it takes fewer instructions."""
    if isinstance(index, int):
        return divmod(index, size)
    unsigned, divisor = index.astype(jnp.uint32), jnp.uint32(size)
    return lax.div(unsigned, divisor).astype(jnp.int32), lax.rem(unsigned, divisor).astype(
        jnp.int32
    )


def unravel(index: Index, shape: Sequence[int]) -> list[Index]:
    """The row-major coordinates of `index`. Along an axis of size 1 that is a plain 0."""
    coordinates: list[Index] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(axes[1:]):
        index, coordinates[axis] = divide(index, shape[axis])
    if axes:
        coordinates[axes[0]] = index
    return coordinates


def banded(index: Index, grid: tuple[int, int], band: int) -> Sequence[Index]:
    """Walks `grid` in bands of `band` rows, so that tiles in flight share operands in L2."""
    if 1 in grid:
        return unravel(index, grid)
    return plgpu.planar_snake(index, grid, 0, min(band, grid[0]))


def share(items: int, workers: int, worker: Index) -> Index:
    """How many of `items` fall to `worker` when they are dealt out in turn."""
    each, extra = divmod(items, workers)
    return each + (worker < extra).astype(jnp.int32) if extra else each


def stretch(items: int, workers: int, worker: Index) -> tuple[Index, Index]:
    """The first and the count of `worker`'s items, when each takes neighbouring ones."""
    each, extra = divmod(items, workers)
    first = worker * each + (jnp.minimum(worker, extra) if extra else 0)
    return first, share(items, workers, worker)


def persistent_loop[C](tiles: int, blocks: int, visit: Callable[[Index, C], C], carry: C) -> C:
    """Passes `carry` through `visit(tile, carry)` for every `blocks`th tile."""
    block = lax.axis_index(BLOCK)
    count = share(tiles, blocks, block)
    return lax.fori_loop(0, count, lambda n, carry: visit(block + n * blocks, carry), carry)
