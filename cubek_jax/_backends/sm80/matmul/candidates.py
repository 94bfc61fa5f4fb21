"""Lists a matmul's blueprints on `mma.sync`: the usual warp arrangements, at two step depths."""

import itertools

from cubek_jax._core import (
    ITEMSIZE,
    Choice,
    TileMatmulKind,
    TileSize,
    ceil_div,
    find_instruction_size,
    up_to,
)
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.tiled.search import OPEN, Search

# This maps a block's warps, along m and n, to a warp's tiles. CUTLASS's large ones come first.
_PARTITIONS = {
    (4, 2): [(4, 8), (4, 4), (2, 8), (2, 4)],
    (2, 4): [(4, 8), (4, 4), (2, 4)],
    (2, 2): [(4, 8), (4, 4), (2, 8), (2, 4), (1, 2)],
    (1, 4): [(2, 4), (1, 4), (1, 2), (1, 1)],
    (4, 1): [(2, 16), (2, 4), (1, 8), (1, 4), (1, 2), (1, 1)],
}
_STEP_BYTES = 32, 64, 128


def choices(search: Search) -> list[Choice[MatmulBlueprint]]:
    if not (tile := _tile(search)):
        return []
    size, itemsize = search.problem.layout.size, ITEMSIZE[search.dtype]
    depths = [ceil_div(x, tile.k * itemsize) for x in up_to(_STEP_BYTES, size.k * itemsize)]
    # Shorter steps, and blocks that mostly overhang, are tried only if nothing else is legal.
    for tried, overhang in (depths[-2:], 2), (depths, None):
        drafts = dict.fromkeys(
            search.draft(TileMatmulKind.MMA, tile, (*own, k), (*x, 1))
            for x, partitions in _PARTITIONS.items()
            for own, k in itertools.product(partitions, tried)
        )
        snug = (x for x in drafts if not overhang or _is_snug(x.tiling.block, size, overhang))
        if found := list(filter(None, map(search.complete, snug))):
            return found
    return []


def least_demanding(search: Search) -> MatmulBlueprint:
    usual = next(iter(search.device.arch.mma_sizes(search.dtype)), TileSize(16, 8, 8))
    return search.draft(TileMatmulKind.MMA, usual, (1, 1, 1), (2, 2, 1))


def _tile(search: Search) -> TileSize | None:
    """Picks the deepest `mma.sync` tile, unless the contracted axis would fill only half of it."""
    sizes = search.device.arch.mma_sizes(search.dtype)
    return find_instruction_size(
        search.problem.layout.size,
        search.hints.tile or OPEN,
        lambda *size: size in sizes,
        lambda: sizes,
        ladder=lambda problem: (x for x in sizes if 2 * problem.k > x.k or x is sizes[-1]),
    )


def _is_snug(block: TileSize, size: TileSize, overhang: int) -> bool:
    return all(x < overhang * max(y, 32) for x, y in zip(block[:2], size[:2], strict=True))
