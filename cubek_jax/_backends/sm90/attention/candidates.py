"""Lists attention's blueprints on wgmma: the best width of a block, for each count of consumers."""

from dataclasses import replace

from cubek_jax._arch import WGMMA
from cubek_jax._backends.sm90.attention.backend import COLUMNS, FORWARD_ROWS, ROWS
from cubek_jax._core import Choice, TileSize, find_instruction_size, is_legal, ranked, up_to
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.options.band import UNLIMITED
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.planning.search import Search
from cubek_jax._ops.attention.planning.specs import FORWARD
from cubek_jax._ops.attention.problem import ROLES, AttentionProblem

# Dividing by 3 lengthens the main loop, which matters only where two warpgroups keep an SM busy.
_DEPTHS = {64: (4, 3, 2, 1), 128: (4, 2, 1), 256: (4, 2, 1)}
_USUAL_AREA = 128 * 128  # This is the best block in published timings, so it wins a tie.
_WGMMA_K = 16
_LARGE_TILE_REGISTERS = 128
_SMALL_DIM = 64  # Only up to here do blocks with a side of 256 win in published timings.


def choices(search: Search) -> list[Choice[AttentionBlueprint]]:
    if not search.device.arch.has_wgmma:  # A draft names no instruction, so it would be MMA's.
        return []
    heights = search.sizes(0, FORWARD_ROWS if _suits_two_slices(search) else ROWS)
    return [choice for rows in heights if (choice := _best(search, rows))]


def least_demanding(search: Search) -> AttentionBlueprint:
    rows, columns = search.sizes(0, ROWS)[0], search.sizes(1, COLUMNS)[0]
    return search.draft(rows, columns, search.hints.tile_matmul)


def _suits_two_slices(search: Search) -> bool:
    """Says whether to try the tallest block. It spills if its loop has a mask or other work."""
    problem = search.problem
    is_plain = problem.roles == ROLES[:3] and problem.window == UNLIMITED and not problem.mask
    is_long = problem.sizes["s"] > COLUMNS[-1]  # A shorter loop masks every block.
    return search.spec is FORWARD and is_plain and is_long and _suits_large_blocks(problem)


def _suits_large_blocks(problem: AttentionProblem) -> bool:
    is_small = max(problem.sizes[dim] for dim in "de") <= _SMALL_DIM
    return is_small and problem.parts == 1 and not problem.scores_are_logits


def _best(search: Search, rows: int) -> Choice[AttentionBlueprint] | None:
    legal = {n: choice for n in COLUMNS if (choice := _completed(search, rows, n))}

    def ladder(size: TileSize) -> list[TileSize]:
        useful = ranked(legal[n] for n in up_to(COLUMNS, size.n) if n in legal)
        return [_tile(search.geometry(x.blueprint).warpgroup_tile[1]) for x in useful]

    tile = find_instruction_size(
        (search.extent(search.rows), search.extent(search.columns), search.extent("d")),
        (None, search.hinted_sides[1], None),
        lambda m, n, k: _has_spare_registers(search.geometry(legal[n].blueprint)),
        lambda: map(_tile, legal),
        ladder=ladder,
    )
    return legal[tile.n] if tile else None


def _completed(search: Search, rows: int, columns: int) -> Choice[AttentionBlueprint] | None:
    """Gives a block size its best splits, and the deepest pipeline that is legal and of use."""
    draft, completed = search.draft(rows, columns, None), []
    for splits in search.useful_splits(search.geometry(draft), search.device.sm_count):
        could_persist = _could_persist(search.geometry(replace(draft, splits=splits)))
        for persistent in (False, True) if could_persist else (False,):
            each = replace(draft, splits=splits, persistent=persistent)
            deep = (replace(each, pipeline_depth=n) for n in _DEPTHS.get(rows, ()))
            legal = (x.backend for x in map(search.geometry, deep) if is_legal(x.backend.validate))
            if backend := next(legal, None):
                is_shallow = backend.blueprint.pipeline_depth == 1
                shape = abs(rows * columns - _USUAL_AREA), columns == COLUMNS[-1]
                complexity = is_shallow, splits, *shape, not persistent
                completed.append(Choice(backend.blueprint, backend.seconds(), complexity))
    return ranked(completed)[0] if completed else None


def _tile(columns: int) -> TileSize:
    return TileSize(WGMMA.m, columns, _WGMMA_K)


def _could_persist(geometry: Geometry) -> bool:
    """Says whether to try a persistent kernel, which keeps addresses in registers between tiles."""
    problem, is_worthwhile = geometry.problem, geometry.work_tiles > geometry.device.sm_count
    if geometry.spec is not FORWARD:
        return is_worthwhile
    is_wide = geometry.block("s") == COLUMNS[-1] and geometry.consumers > 1
    is_large = geometry.backend.accumulator_registers >= _LARGE_TILE_REGISTERS
    has_two_arrays = problem.has("keep") and problem.has("key_segments")
    has_work = problem.scores_are_logits or problem.mask or problem.has("keep")
    spills = (
        geometry.slices > geometry.consumers,
        is_wide and (problem.roles != ROLES[:3] or problem.window.left is not None),
        is_large and geometry.has_table and (geometry.has_lengths or has_two_arrays),
        geometry.block("s") > COLUMNS[0] and geometry.has_lengths and has_work,
    )
    return is_worthwhile and not any(spills)


def _has_spare_registers(geometry: Geometry) -> bool:
    """Says whether registers are left for work on the logits. If not, a legal tile would spill."""
    problem, registers = geometry.problem, geometry.backend.accumulator_registers
    columns = geometry.warpgroup_tile[1]
    if problem.parts > 2 and geometry.consumers > 1 and registers >= _LARGE_TILE_REGISTERS:
        return False
    if columns == COLUMNS[0]:
        return True
    # A user's arithmetic may be of any length, and f32's parts and tangents take registers too.
    if geometry.has_long_score_mod or problem.parts > 1 or geometry.spec.is_tangent:
        return False
    # A wide block would also skip less of a mask that the estimate knows nothing about.
    if columns == COLUMNS[-1] and (geometry.is_irregular or problem.dropout_rate):
        return False
    if columns == COLUMNS[-1] and geometry.spec is FORWARD and geometry.consumers > 1:
        return geometry.slices == geometry.consumers and _suits_large_blocks(problem)
    is_short = geometry.spec is not FORWARD and geometry.tiles(geometry.columns) < 3
    is_masked = geometry.is_irregular or (geometry.has_band and is_short)
    has_work = problem.scores_are_logits or problem.has("scale") or problem.dropout_rate
    return registers < WGMMA.max_accumulator_registers or not (has_work or is_masked)
