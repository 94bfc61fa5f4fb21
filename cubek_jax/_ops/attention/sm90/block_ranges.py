"""Finds, with XLA, the blocks that segment ids and padding masks leave visible to each tile."""

import functools
import operator
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from cubek_jax._ops.attention.sm90.geometry import Geometry


def ranges(geometry: Geometry, vectors: Mapping[str, jax.Array]) -> jax.Array:
    """The fields of `band.Blocks`, for each tile. `vectors` are as the kernel gets them."""
    shape = *geometry.operands["ranges"].shape[:-1], geometry.tiles(geometry.columns)
    some, every = (
        jnp.broadcast_to(functools.reduce(operator.and_, answers), shape)
        for answers in zip(*_visibility(geometry, vectors), strict=True)
    )
    full_start, full_stop = _hull(every)
    is_unbroken = every.sum(-1, dtype=jnp.int32) == full_stop - full_start
    return jnp.stack([*_hull(some), full_start, full_stop * is_unbroken], -1)


def _visibility(
    geometry: Geometry, vectors: Mapping[str, jax.Array]
) -> Iterator[tuple[jax.Array, jax.Array]]:
    """For each mask and each pair of tile and block: may some be visible, and is all?"""

    def blocked(role: str) -> jax.Array:
        """[*stack, tiles or 1, blocks or 1, elements]"""
        *stack, side = geometry.operands[role].view
        order = geometry.operands["ranges"].view[:-2]
        x = vectors[role].transpose([*(stack.index(c) for c in order if c in stack), len(stack)])
        counts = (geometry.tiles(s) if s == side else 1 for s in (geometry.rows, geometry.columns))
        return x.reshape(*(geometry.extent(c) if c in stack else 1 for c in order), *counts, -1)

    if "keep" in geometry.vector_masks:
        keep = blocked("keep") != 0
        yield keep.any(-1), keep.all(-1)
    if "key_segments" in geometry.vector_masks:
        ids = blocked("query_segments"), blocked("key_segments")
        # Ids mostly rise along a row, but for padding of 0 or -1. So those are ranked both ways.
        for a, b in ids, *([(x - least).astype(jnp.uint32) for x in ids] for least in (0, 1)):
            low, high = jnp.maximum(a.min(-1), b.min(-1)), jnp.minimum(a.max(-1), b.max(-1))
            yield low <= high, (a.min(-1) == b.max(-1)) & (a.max(-1) == b.min(-1))


def _hull(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The start and stop of the shortest run that holds every True; zeros if there is none."""
    index = jnp.arange(count := chosen.shape[-1], dtype=jnp.int32)
    stop = ((index + 1) * chosen).max(-1)
    return jnp.minimum(count - ((count - index) * chosen).max(-1), stop), stop
