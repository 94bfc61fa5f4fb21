"""Chooses an attention kernel's blueprint: a tile for each count of consumers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cubek_jax._arch import WGMMA, Device
from cubek_jax._core import (
    Choice,
    TileSize,
    find_instruction_size,
    is_legal,
    ranked,
    up_to,
)
from cubek_jax._ops.attention.blueprint import AttentionBlueprint, AttentionHints
from cubek_jax._ops.attention.fused.arrays import Arrays
from cubek_jax._ops.attention.fused.search import hinted_sides, useful_splits
from cubek_jax._ops.attention.fused.specs import FORWARD
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm90.estimates import estimate
from cubek_jax._ops.attention.sm90.geometry import COLUMNS, ROWS, Geometry
from cubek_jax._ops.attention.sm90.validation import validate

# Dividing by 3 lengthens the main loop, which matters only where two warpgroups keep an SM busy.
_DEPTHS = (4, 3, 2, 1), (4, 2, 1)
_USUAL_AREA = 128 * 128  # The best block in published timings, which wins a tie.
_WGMMA_K = 16
_LARGE_TILE_REGISTERS = 128


def infer(problem: AttentionProblem, device: Device, hints: AttentionHints) -> AttentionBlueprint:
    if found := choices(problem, device, hints):
        return found[0].blueprint
    arrays = Arrays(problem)
    rows, columns = (wanted or COLUMNS[0] for wanted in hinted_sides(arrays, hints))
    draft = _Arrangement(arrays, device, hints, rows).draft(columns)
    return replace(draft, tile_matmul=hints.tile_matmul)


def choices(
    problem: AttentionProblem, device: Device, hints: AttentionHints
) -> list[Choice[AttentionBlueprint]]:
    """Best first. A remainder has no say, so the output's bits do not depend on it."""
    arrays = Arrays(problem.tuned_as)
    wanted, _ = hinted_sides(arrays, hints)
    arrangements = (
        _Arrangement(arrays, device, hints, rows)
        for rows in ([wanted] if wanted else up_to(ROWS, arrays.extent(arrays.rows)))
    )
    return ranked(choice for each in arrangements if (choice := each.best()))


@dataclass(frozen=True)
class _Arrangement:
    """A block's rows, in search of their columns."""

    arrays: Arrays
    device: Device
    hints: AttentionHints
    rows: int

    def best(self) -> Choice[AttentionBlueprint] | None:
        arrays, (_, wanted) = self.arrays, hinted_sides(self.arrays, self.hints)
        legal = {n: choice for n in COLUMNS if (choice := self._complete(self.draft(n)))}

        def ladder(size: TileSize) -> Iterator[TileSize]:
            useful = (legal[n] for n in up_to(COLUMNS, size.n) if n in legal)
            for choice in ranked(useful):
                yield _tile(self._geometry(choice.blueprint).warpgroup_tile[1])

        tile = find_instruction_size(
            (arrays.extent(arrays.rows), arrays.extent(arrays.columns), arrays.extent("d")),
            (None, wanted, None),
            lambda m, n, k: _has_spare_registers(self._geometry(legal[n].blueprint)),
            lambda: map(_tile, legal),
            ladder=ladder,
        )
        return legal[tile.n] if tile else None

    def draft(self, columns: int) -> AttentionBlueprint:
        queries, keys = (
            (columns, self.rows) if self.arrays.spec.holds_keys else (self.rows, columns)
        )
        return AttentionBlueprint(
            block_queries=queries,
            block_keys=keys,
            pipeline_depth=1,
            splits=self.hints.splits or 1,
        )

    def _complete(self, draft: AttentionBlueprint) -> Choice[AttentionBlueprint] | None:
        """The best splits, each with the deepest pipeline that is legal and of use."""
        problem, completed = self.arrays.problem, []
        for splits in useful_splits(self._geometry(draft), self.hints, self.device.sm_count):
            could_persist = _could_persist(self._geometry(replace(draft, splits=splits)))
            for persistent in (False, True)[: 1 + could_persist]:
                each = replace(draft, splits=splits, persistent=persistent)
                deep = (replace(each, pipeline_depth=n) for n in _DEPTHS[self.rows > ROWS[0]])
                legal = (x for x in deep if is_legal(validate, problem, self.device, x))
                if blueprint := next(legal, None):
                    area = blueprint.block_queries * blueprint.block_keys
                    is_shallow = blueprint.pipeline_depth == 1
                    complexity = is_shallow, splits, abs(area - _USUAL_AREA), not persistent
                    seconds = estimate(problem, self.device, blueprint)
                    completed.append(Choice(blueprint, seconds, complexity))
        return ranked(completed)[0] if completed else None

    def _geometry(self, blueprint: AttentionBlueprint) -> Geometry:
        return Geometry(self.arrays.problem, blueprint, self.device)


def _tile(columns: int) -> TileSize:
    return TileSize(WGMMA.m, columns, _WGMMA_K)


def _could_persist(geometry: Geometry) -> bool:
    """Beside a large forward tile, a table's counts would spill from tile to tile."""
    is_large = geometry.accumulator_registers >= _LARGE_TILE_REGISTERS
    spills = geometry.spec is FORWARD and geometry.has_table and is_large
    return geometry.work_tiles > geometry.device.sm_count and not spills


def _has_spare_registers(geometry: Geometry) -> bool:
    """A wide tile that fills the registers is legal, but spills if the logits need more."""
    problem = geometry.problem
    columns = geometry.warpgroup_tile[1]
    # A user's arithmetic may be of any length, and parts and tangents take registers too.
    if columns > COLUMNS[0] and (
        geometry.has_long_score_mod or problem.parts > 1 or geometry.spec.is_tangent
    ):
        return False
    if (
        problem.parts > 2
        and geometry.consumers > 1
        and geometry.accumulator_registers >= _LARGE_TILE_REGISTERS
    ):
        return False
    if columns == COLUMNS[-1] and (problem.mask or problem.dropout_rate):
        return False
    is_short = geometry.spec is not FORWARD and geometry.tiles(geometry.columns) < 3
    is_masked = geometry.is_irregular or (geometry.has_band and is_short)
    return not (
        columns > COLUMNS[0]
        and geometry.accumulator_registers == WGMMA.max_accumulator_registers
        and (problem.scores_are_logits or problem.has("scale") or problem.dropout_rate or is_masked)
    )
