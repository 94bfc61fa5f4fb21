"""What the two instructions' selectors share."""

import math

from cubek_jax._core import ceil_div
from cubek_jax._ops.attention.blueprint import AttentionHints
from cubek_jax._ops.attention.fused.arrays import Arrays
from cubek_jax._ops.attention.fused.geometry import Geometry

_FILL = 0.8  # With tiles for fewer of the SMs than this, splits are tried.
_MAX_SPLITS = 128


def hinted_sides(arrays: Arrays, hints: AttentionHints) -> tuple[int | None, int | None]:
    """For the rows and the columns."""
    queries, keys = hints.block_queries, hints.block_keys
    return (keys, queries) if arrays.spec.holds_keys else (queries, keys)


def useful_splits(geometry: Geometry, hints: AttentionHints, places: int) -> list[int]:
    """`places` counts the blocks that the device runs at once."""
    if hints.splits or geometry.blocks >= _FILL * places:
        return [geometry.blueprint.splits]
    steps = 1 if geometry.spec.streams_rows else geometry.tiles(geometry.columns)
    most = min(max(steps, math.prod(geometry.repeats.values())), _MAX_SPLITS)
    filling = places // geometry.blocks
    counts = 1, ceil_div(filling, 4), ceil_div(filling, 2), filling, 2 * places // geometry.blocks
    return sorted({min(count, most) for count in counts})
