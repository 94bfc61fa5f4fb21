"""Lists the FMA matmul's blueprints, which stage operands in shared memory or read directly."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cubek_jax._arch import VECTOR_BYTES, WARP_THREADS, WARPGROUP_THREADS, mosaic
from cubek_jax._arch.thread_tile import DEFAULT_LOADS, fits
from cubek_jax._backends.fma.limits import DIRECT_DEPTH, MAX_DIRECT_FMAS
from cubek_jax._core import ITEMSIZE, Choice, TileMatmulKind, TileSize, up_to
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.tiled.pipeline import MIN_DEPTH
from cubek_jax._ops.matmul.tiled.search import MAX_UNIT_SIDE, Search

type Levels = tuple[Sequence[int], Sequence[int], Sequence[int]]  # (tile, partition, stage)

M, N, K = range(3)
_SIDES = (1, 2, 4, 8)  # Beside more than 8 x 8 sums, the operands may spill.
_K_TILES = 4
_STEP_FMAS = 1024  # These hide a step's barriers. More only take longer to compile.
_SKINNY = 32
_MAX_DIRECT_ACCUMULATORS = 64  # More leave room for too few blocks on an SM.
# Each order says which sides get threads first, and at most how many.
_THREAD_ORDERS = (
    ((N, WARPGROUP_THREADS), (M, WARPGROUP_THREADS)),
    ((K, WARPGROUP_THREADS), (N, WARPGROUP_THREADS), (M, WARPGROUP_THREADS)),
    ((K, WARP_THREADS), (N, WARPGROUP_THREADS), (M, WARPGROUP_THREADS)),
    ((N, WARP_THREADS), (M, WARPGROUP_THREADS), (K, WARPGROUP_THREADS)),
    ((N, WARP_THREADS), (K, WARPGROUP_THREADS)),
)


def choices(search: Search) -> list[Choice[MatmulBlueprint]]:
    found = _completed(search, _staged_levels(search), MIN_DEPTH)
    found = found or _completed(search, _smallest_staged_levels(), MIN_DEPTH)
    if found and not search.is_thin:
        return found
    direct = _completed(search, _direct_levels(search), DIRECT_DEPTH)
    return found + (direct or _completed(search, [((1, 1, 1),) * 3], DIRECT_DEPTH))


def least_demanding(search: Search) -> MatmulBlueprint:
    return search.draft(TileMatmulKind.REGISTER, (1, 1, 1), (1, 1, 1), (8, 16, 1))


def _completed(
    search: Search, candidates: Iterable[Levels], depth: int
) -> list[Choice[MatmulBlueprint]]:
    drafts = dict.fromkeys(search.draft(TileMatmulKind.REGISTER, *x) for x in candidates)
    completed = (search.complete(replace(x, pipeline_depth=depth, band=1)) for x in drafts)
    return list(filter(None, completed))


def _staged_levels(search: Search) -> Iterator[Levels]:
    size = search.problem.layout.size
    stages = [(16, 16, 1)] + [(4, 64, 1)] * (size.m <= _SKINNY) + [(64, 4, 1)] * (size.n <= _SKINNY)
    deepest = mosaic.SWIZZLE_BYTES[0] // ITEMSIZE[search.dtype]
    for stage in stages:
        # Sides of 1 and 2 do little for each load, and serve only where no more would fit.
        heights = up_to(_SIDES, size.m / stage[M])[-3:]
        widths = up_to(_SIDES, size.n / stage[N])[-3:]
        for rows, columns in itertools.product(heights, widths):
            depth = min(_STEP_FMAS // (rows * columns), deepest)
            k = up_to([k for k in _SIDES if k * _K_TILES <= depth], size.k / _K_TILES)[-1]
            yield (rows, columns, k), (1, 1, _K_TILES), stage


def _smallest_staged_levels() -> Iterator[Levels]:
    """Yields fallback tilings, for hints that rule out all the usual ones."""
    for threads, log_n, side in itertools.product((128, 256), range(8), (1, 4, 8, 16)):
        stage = threads >> log_n, 1 << log_n, 1
        yield (side if stage[M] < 16 else 1, side if stage[N] < 16 else 1, 1), (1, 1, 1), stage


def _direct_levels(search: Search) -> Iterator[Levels]:
    layout = search.problem.layout
    contiguous = {array.view[-1] for array in layout.arrays}
    sides = layout.lhs.rows, layout.rhs.columns, layout.lhs.columns
    runs = (
        _runs(extent, VECTOR_BYTES // ITEMSIZE[search.dtype] if side in contiguous else 1)
        for side, extent in zip(sides, layout.size, strict=True)
    )
    for tile, order in itertools.product(itertools.product(*runs), _THREAD_ORDERS):
        stage = [1, 1, 1]
        for side, most in order:
            most = min(most, WARPGROUP_THREADS // math.prod(stage))
            stage[side] = _most(most, tile[side], layout.size[side])
        kept = tile[M] * tile[N] * (tile[K] if stage[K] > 1 else 1)
        if kept <= _MAX_DIRECT_ACCUMULATORS and math.prod(tile) <= MAX_DIRECT_FMAS:
            yield tile, _repeats(layout.size, tile, stage), stage


def _runs(extent: int, widest: int) -> list[int]:
    """Lists how many adjacent elements a thread may take: one load's, a few, or a short side."""
    whole = [extent] if extent <= MAX_UNIT_SIDE else []
    return sorted({math.gcd(extent, widest), *(whole or [4 if widest == 1 else 1])})


def _repeats(size: TileSize, tile: Sequence[int], stage: Sequence[int]) -> list[int]:
    """Picks a thread's repeats, to put several loads in flight: along k, then the longer side."""
    repeats = [1, 1, 1]
    left = min(DEFAULT_LOADS, MAX_DIRECT_FMAS // 2 // math.prod(tile))
    for side in K, M if size.m > size.n else N:
        repeats[side] = _most(left, tile[side] * stage[side], size[side])
        left = min(left // repeats[side], _MAX_DIRECT_ACCUMULATORS // 2 // (tile[M] * tile[N]))
    return repeats


def _most(limit: int, size: int, extent: int) -> int:
    """Returns the largest power of two, up to `limit`, by which `size` can grow within `extent`."""
    powers = (1 << n for n in reversed(range(limit.bit_length())))
    return next((n for n in powers if fits(n * size, extent)), 1)
