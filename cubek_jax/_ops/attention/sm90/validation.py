"""Whether an attention kernel can be built from a blueprint."""

from cubek_jax._arch import WARPGROUP_THREADS, Arch, Device, mosaic
from cubek_jax._core import FLOATS, MAX_EXTENT, Problem, require, require_one_of
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.problem import BAND, MAX_HEAD_DIM, AttentionProblem, DerivativeProblem
from cubek_jax._ops.attention.score_mod.program import TABLES
from cubek_jax._ops.attention.sm90.arrays import Arrays, head_width
from cubek_jax._ops.attention.sm90.geometry import DQ_PART, Geometry
from cubek_jax._ops.attention.sm90.specs import DBIAS_PER_DIAGONAL
from cubek_jax._ops.attention.sm90.tiles import COLUMNS, ROWS


def sums_keys_and_values_together(problem: AttentionProblem, arch: Arch) -> bool:
    """Whether dK and dV both fit in registers, beside the narrowest S and dP."""
    if problem.why_no_kernel():
        return True
    columns = (
        sum(head_width(problem.sizes[dim]) for dim in "de") + (2 + (problem.parts > 2)) * COLUMNS[0]
    )
    return arch.mma_m * columns // WARPGROUP_THREADS <= arch.max_accumulator_registers


def why_in_chunks(problem: AttentionProblem, device: Device) -> str | None:
    """Why XLA serves the problem, a few queries at a time, so that its memory is linear still."""
    how = "XLA takes a few queries at a time"
    if Problem.why_no_kernel(problem) or problem.dtype not in FLOATS:
        return None
    if problem.why_no_kernel():
        is_wide = max(problem.sizes[c] for c in "de") > MAX_HEAD_DIM
        return f"{problem.why_no_kernel()}; {how}" if is_wide and problem.parts > 1 else None
    if isinstance(problem, DerivativeProblem) and set(problem.wrt) & set(TABLES):
        return f"score_mod indexes an array by more than one of q, kv and kv - q; {how}"
    # The gradients go together: a kernel's must not start from XLA's statistics.
    largest = problem
    if isinstance(problem, DerivativeProblem) and not problem.is_tangent:
        largest = problem.giving(("query",), [problem.axes("query")], ["float32"])
    smallest = AttentionBlueprint(block_queries=ROWS[0], block_keys=COLUMNS[0], pipeline_depth=1)
    if Geometry(largest, smallest, device).shared_memory_bytes > device.arch.shared_memory_bytes:
        return f"a block of its operands does not fit in shared memory; {how}"
    return None


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    geometry, depth = Geometry(problem, blueprint, device), blueprint.pipeline_depth
    sides = ("block_queries", blueprint.block_queries), ("block_keys", blueprint.block_keys)
    rows, columns = sides[::-1] if geometry.spec.holds_keys else sides
    require_one_of(*rows, ROWS)
    require_one_of(*columns, COLUMNS)
    used, limit = geometry.accumulator_registers, device.arch.max_accumulator_registers
    cause = f"the accumulators would take {used} registers a thread"
    require(used <= limit, *columns, f"{cause}, and the limit is {limit}")
    limit = mosaic.MAX_PIPELINE_DEPTH
    require(depth <= limit, "pipeline_depth", depth, f"the limit is {limit}")
    used, limit = geometry.shared_memory_bytes, device.arch.shared_memory_bytes
    cause = f"with {rows[0]}={rows[1]} and {columns[0]}={columns[1]} it takes {used} bytes"
    cause += f" of shared memory, and the limit is {limit}"
    require(used <= limit, "pipeline_depth", depth, cause)
    limit = MAX_EXTENT - device.sm_count * blueprint.persistent  # Each block asks for one too many.
    cause = f"it makes {geometry.work_tiles} blocks, and the limit is {limit}"
    require(geometry.work_tiles <= limit, "splits", blueprint.splits, cause)
    if geometry.spec is DBIAS_PER_DIAGONAL:
        require(
            columns[1] <= rows[1], *columns, f"a diagonal's blocks must be no wider than {rows[0]}"
        )
    is_resident = not (geometry.spec.streams_rows and blueprint.persistent)
    require(is_resident, "persistent", True, "the kernel for a bias's gradient holds no rows")
    if geometry.spec.adds_dq:
        _validate_dq(geometry)


def why_dq_is_apart(problem: AttentionProblem, device: Device) -> str | None:
    """Why no kernel can add up dQ beside dK and dV.

    Tiles of keys take turns at each block of dQ. That needs the first to visit every block, and
    each of the others to visit none that the one before it skips.
    """
    arrays, (left, right) = Arrays(problem), problem.window
    limits = *BAND, "keep", "key_segments"
    if device.is_interpreted:
        return "JAX's interpreter has no semaphores"
    if left is not None or (right or 0) < 0 or any(map(problem.has, limits)):
        return "it takes no mask but a causal one"
    if problem.mask or problem.scores_are_logits or problem.dropout_rate or problem.parts > 1:
        return "it has no registers left for a mask object, a change to the scores, dropout or f32"
    if head_width(problem.sizes["d"]) not in (DQ_PART, 2 * DQ_PART):
        return "it takes head dims of about 64 or 128"
    if set(arrays.stack) - set(problem.signature.outputs[2]):
        return "several matrices share their queries"
    return None


def _validate_dq(geometry: Geometry) -> None:
    blueprint, reason = geometry.blueprint, why_dq_is_apart(geometry.problem, geometry.device)
    require(not reason, "blueprint", blueprint, f"dQ needs a kernel of its own, as {reason}")
    queries = 2 * DQ_PART**2 // head_width(geometry.problem.sizes["d"])
    wanted = {"block_keys": ROWS[-1], "block_queries": queries, "splits": 1, "persistent": False}
    for field, value in wanted.items():
        require_one_of(field, getattr(blueprint, field), [value])
    turns = geometry.dq_halves
    require(turns <= MAX_EXTENT, "block_queries", queries, f"it makes {turns} blocks of dQ")
