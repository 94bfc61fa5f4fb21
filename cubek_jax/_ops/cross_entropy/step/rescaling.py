"""This kernel turns the forward kernel's kept weights into the logits' gradient, in place."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._arch import VECTOR_BYTES, WARP_THREADS, WARPGROUP_WARPS, ThreadTile
from cubek_jax._arch.thread_tile import DEFAULT_LOADS
from cubek_jax._kernels.common import indexing, launch, tile_ops
from cubek_jax._kernels.common.launch import Part, Ref, Updated
from cubek_jax._kernels.common.registers import Registers
from cubek_jax._ops.cross_entropy.statistics import unpacked
from cubek_jax._ops.cross_entropy.step.schedule import ROW_GRANULE

_ROW, _COLUMN = 0, 1


class _Arrays(Part):
    kept: Ref  # It is [rows, columns], whose last ones are padding and may hold anything.
    scales: Ref  # It is [tiles, rows], with a factor for each row of the forward kernel's tiles.
    labels: Ref
    at_label: Ref  # The gradient of a label's logit replaces its scaled weight.
    sums: Ref  # It is [blocks along a row, rows].
    width: int  # This is the width of the forward kernel's tiles.
    words: int


def rescaled(
    name: str, kept: jax.Array, *vectors: jax.Array, width: int, words: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient, with zeros for padding, and the sum of each of its rounded rows.

    `vectors` are the `scales`, `labels` and `at_label` of `_Arrays`.
    """
    # Blocks must not overlap, and each must lie within one of the forward kernel's tiles.
    vector = VECTOR_BYTES // kept.dtype.itemsize
    lanes = math.gcd(width // vector, kept.shape[_COLUMN] // vector, WARP_THREADS)
    rows = WARPGROUP_WARPS * WARP_THREADS // lanes
    repeats = min(DEFAULT_LOADS, ROW_GRANULE // rows), 1
    tile = ThreadTile(
        kept.shape, repeats, (WARPGROUP_WARPS, 1), (WARP_THREADS // lanes, lanes), vector
    )
    assert tile.whole_tiles == tile.covering_tiles
    (scales, labels, at_label), blocks = vectors, tile.whole_tiles[_COLUMN]
    (arrays,) = launch.launch(
        functools.partial(_body, Registers(tile)),
        _Arrays(
            kept=Updated(kept),
            scales=scales,
            labels=labels,
            at_label=at_label,
            sums=jax.ShapeDtypeStruct((blocks, len(kept)), jnp.float32),
            width=width,
            words=words,
        ),
        name=name,
        blocks=math.prod(tile.whole_tiles),
    )
    return arrays.kept, arrays.sums.sum(0)


def _body(registers: Registers, arrays: _Arrays) -> None:
    numbers = indexing.unravel(lax.axis_index(launch.BLOCK), registers.tile.whole_tiles)
    starts = {axis: registers.start(axis, number) for axis, number in enumerate(numbers)}
    own = indexing.divide(starts[_COLUMN], arrays.width)[0]
    scales = arrays.scales.at[jnp.minimum(own, arrays.scales.shape[0] - 1)]
    scale, label, at_label = (
        registers.load(x, starts, [_ROW]) for x in (scales, arrays.labels, arrays.at_label)
    )
    weights = unpacked(registers.load(arrays.kept, starts, [_ROW, _COLUMN]))
    column = registers.offsets(_COLUMN) + starts[_COLUMN]
    dz = tile_ops.select(column == label, at_label, weights * scale)
    if arrays.words < arrays.kept.shape[_COLUMN]:
        dz = tile_ops.mask(dz, column >= arrays.words, 0)
    dz = dz.astype(arrays.kept.dtype)
    registers.store(arrays.kept, starts, [_ROW, _COLUMN], dz)
    total = registers.reduce(lax.reduce_sum, dz.astype(jnp.float32), _COLUMN)
    registers.store(arrays.sums.at[numbers[_COLUMN]], starts, [_ROW], total)
