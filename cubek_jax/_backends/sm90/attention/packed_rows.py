"""Moves a tile that holds a few queries of several heads, as FlashAttention-3's PackGQA does.

Its rows are not evenly spaced in device memory, so TMA cannot address them. Threads do.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common import indexing, inline_ptx
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.online_softmax import TILE
from cubek_jax._kernels.common.registers import varying_zero


def load_query(consumer: Any) -> None:
    (smem,), axes = consumer.own_parts("query"), consumer.geometry.problem.axes("query")
    places = _places(consumer, axes, smem.shape)
    smem[...] = inline_ptx.load_where(consumer.scheduler.operands["query"], *places, TILE)
    plgpu.commit_smem()


def store(consumer: Any, gmem: Ref, matrix: jax.Array) -> None:
    places = _places(consumer, consumer.geometry.problem.signature.output, matrix.shape)
    inline_ptx.store_where(gmem, matrix.astype(gmem.dtype), *places, TILE)


def _places(consumer: Any, axes: str, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns each element's offset in an array with these axes, and whether it is in bounds."""
    geometry = consumer.geometry
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, x, layout=TILE) for x in (0, 1))
    zero = varying_zero(consumer.assignment.steps_before)  # This keeps the offsets in the loop.
    row, column = row + consumer.tile_at(consumer.position) * shape[0] + zero, column + zero
    head, query = indexing.divide(row, geometry.extent("t"))
    at, offsets = consumer.position | {"g": head, "t": query}, column
    for number, axis in enumerate(axes[:-1]):
        offsets += at.get(axis, 0) * geometry.extent(axes[number + 1 :])
    is_inside = lax.bitwise_and(row < geometry.extent("gt"), column < geometry.extent(axes[-1]))
    return offsets, is_inside
