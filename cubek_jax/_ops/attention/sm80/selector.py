"""Chooses and validates the blueprint of an attention kernel on `mma.sync`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from cubek_jax._arch import Device
from cubek_jax._core import (
    MAX_EXTENT,
    Choice,
    TileMatmulKind,
    is_legal,
    ranked,
    require,
    require_one_of,
    up_to,
)
from cubek_jax._ops.attention.blueprint import AttentionBlueprint, AttentionHints
from cubek_jax._ops.attention.fused.arrays import Arrays
from cubek_jax._ops.attention.fused.search import hinted_sides, useful_splits
from cubek_jax._ops.attention.fused.validation import named_sides, validate_any
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm80 import estimates
from cubek_jax._ops.attention.sm80.geometry import COLUMNS, MAX_ACCUMULATOR_REGISTERS, ROWS
from cubek_jax._ops.attention.sm80.geometry import MmaGeometry as Geometry

_DEPTHS = 1, 2, 3


def infer(problem: AttentionProblem, device: Device, hints: AttentionHints) -> AttentionBlueprint:
    """A remainder has no say, so the output's bits do not depend on it."""
    problem = problem.tuned_as
    arrays = Arrays(problem)
    rows, columns = hinted_sides(arrays, hints)
    sides = itertools.product(
        [rows] if rows else up_to(ROWS, arrays.extent(arrays.rows)),
        [columns] if columns else up_to(COLUMNS, arrays.extent(arrays.columns)),
    )
    drafts = [_draft(arrays, hints, *x) for x in sides]
    legal = [Geometry(problem, x, device) for x in drafts if is_legal(validate, problem, device, x)]
    if not legal:
        return drafts[0]
    excesses = [max(x.excess_registers(x.consumer_rows), 0) for x in legal]
    lean = [x for x, excess in zip(legal, excesses, strict=True) if excess == min(excesses)]
    return ranked(choice for x in lean for choice in _completed(x, hints))[0].blueprint


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    geometry = Geometry(problem, blueprint, device)
    rows, columns = named_sides(geometry)
    require(not geometry.spec.adds_dq, "blueprint", blueprint, "dQ needs a kernel of its own")
    require_one_of(*rows, ROWS)
    require_one_of(*columns, COLUMNS)
    used = geometry.accumulator_registers
    cause = f"the accumulators would take {used} registers a thread"
    limit = MAX_ACCUMULATOR_REGISTERS
    require(used <= limit, *columns, f"{cause}, and the limit is {limit}")
    validate_any(geometry)
    require(not blueprint.persistent, "persistent", True, "only TileMatmulKind.WGMMA takes it")
    for array in (geometry.results[name] for name in geometry.spec.results):
        if geometry.rows in array.view:
            height, *inner = array.shape[array.view.index(geometry.rows) :]
            span = min(height, geometry.consumer_rows) * math.prod(inner)
            cause = f"a tile of a result spans {span} elements, and the limit is {MAX_EXTENT}"
            require(span <= MAX_EXTENT, *rows, cause)


def estimate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> float:
    return estimates.seconds(Geometry(problem, blueprint, device))


def _draft(arrays: Arrays, hints: AttentionHints, rows: int, columns: int) -> AttentionBlueprint:
    queries, keys = (columns, rows) if arrays.spec.holds_keys else (rows, columns)
    return AttentionBlueprint(
        block_queries=queries,
        block_keys=keys,
        pipeline_depth=1,
        splits=hints.splits or 1,
        tile_matmul=TileMatmulKind.MMA,
    )


def _completed(draft: Geometry, hints: AttentionHints) -> Iterator[Choice[AttentionBlueprint]]:
    """With each depth that is legal, and each count of splits that may be of use."""
    problem, device = draft.problem, draft.device
    for depth in _DEPTHS:
        deep = replace(draft, blueprint=replace(draft.blueprint, pipeline_depth=depth))
        for splits in useful_splits(deep, hints, device.sm_count * min(deep.blocks_on_an_sm, 2)):
            if is_legal(validate, problem, device, x := replace(deep.blueprint, splits=splits)):
                complexity = splits, -x.block_queries * x.block_keys, abs(depth - 2)
                yield Choice(x, estimate(problem, device, x), complexity)
