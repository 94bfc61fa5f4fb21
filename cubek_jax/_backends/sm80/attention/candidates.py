"""Lists attention's blueprints on `mma.sync`: the blocks that spill least, at each depth."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from cubek_jax._backends.sm80.attention.backend import COLUMNS, ROWS, MmaAttention
from cubek_jax._core import Choice, TileMatmulKind, is_legal
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.planning.search import Search

_DEPTHS = 1, 2, 3


def choices(search: Search) -> list[Choice[AttentionBlueprint]]:
    legal = [x for x in _drafts(search) if is_legal(x.validate)]
    excesses = [max(x.excess_registers(x.consumer_rows), 0) for x in legal]
    lean = (x for x, excess in zip(legal, excesses, strict=True) if excess == min(excesses))
    return [choice for x in lean for choice in _completed(search, x.blueprint)]


def least_demanding(search: Search) -> AttentionBlueprint:
    return next(_drafts(search)).blueprint


def _drafts(search: Search) -> Iterator[MmaAttention]:
    sides = itertools.product(search.sizes(0, ROWS), search.sizes(1, COLUMNS))
    return (_backend(search, search.draft(*x, TileMatmulKind.MMA)) for x in sides)


def _completed(search: Search, draft: AttentionBlueprint) -> Iterator[Choice[AttentionBlueprint]]:
    """Yields the draft with each legal pipeline depth, and each count of splits worth trying."""
    for depth in _DEPTHS:
        deep = _backend(search, replace(draft, pipeline_depth=depth))
        places = search.device.sm_count * min(deep.blocks_on_an_sm, 2)
        for splits in search.useful_splits(deep.geometry, places):
            backend = _backend(search, replace(deep.blueprint, splits=splits))
            if is_legal(backend.validate):
                complexity = splits, -draft.block_queries * draft.block_keys, abs(depth - 2)
                yield Choice(backend.blueprint, backend.seconds(), complexity)


def _backend(search: Search, blueprint: AttentionBlueprint) -> MmaAttention:
    return cast(MmaAttention, search.geometry(blueprint).backend)
