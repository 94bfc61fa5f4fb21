"""Whether an attention kernel can be built from a blueprint."""

from cubek_jax._arch import WGMMA, Device
from cubek_jax._core import MAX_EXTENT, require, require_one_of
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.fused.arrays import Arrays, head_width
from cubek_jax._ops.attention.fused.validation import named_sides, validate_any
from cubek_jax._ops.attention.problem import BAND, AttentionProblem
from cubek_jax._ops.attention.sm90.geometry import COLUMNS, DQ_PART, ROWS, Geometry


def validate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> None:
    geometry = Geometry(problem, blueprint, device)
    limit = f"it needs compute capability 9.0, and {device} has {device.arch.compute_capability}"
    require(device.arch.has_wgmma, "tile_matmul", blueprint.tile_matmul, limit)
    rows, columns = named_sides(geometry)
    require_one_of(*rows, ROWS)
    require_one_of(*columns, COLUMNS)
    used, most = geometry.accumulator_registers, WGMMA.max_accumulator_registers
    cause = f"the accumulators would take {used} registers a thread"
    require(used <= most, *columns, f"{cause}, and the limit is {most}")
    validate_any(geometry)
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
