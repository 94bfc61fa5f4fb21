"""Defines the limits, buffers and waits of the backward kernel that adds up dQ beside dK and dV."""

from cubek_jax._arch import WGMMA, Buffer, mosaic
from cubek_jax._core import ITEMSIZE, MAX_EXTENT, require, require_one_of
from cubek_jax._ops.attention.planning.arrays import PART, head_width
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.planning.specs import DS_SUMS

DQ_PART = 64  # In each step, one consumer computes a square of dQ with this side.
_MAX_LISTED = 2**28  # With more blocks, a block's number and its turn may not fit in one word.

_TURN_SECONDS = 1.5e-6  # guessed: from one block's add to dQ until the next one's
_OUTER_SLOWDOWN = 1.5  # replayed: `test_turns.py` plays the turns through


def buffers(geometry: Geometry) -> dict[str, Buffer]:
    """Returns the two buffers of dS^T, and those from which the halves of dQ are stored."""
    swizzle, blueprint = mosaic.SWIZZLE_BYTES[0], geometry.blueprint
    ds = Buffer((blueprint.block_keys, blueprint.block_queries), geometry.problem.dtype, swizzle)
    dq = Buffer.one_swizzle_wide((DQ_PART, swizzle // ITEMSIZE["float32"]), "float32")
    found = {"ds": ds.repeated(2), "dq": dq.repeated(geometry.consumers * DQ_PART // dq.shape[1])}
    if geometry.spec.per_query:
        keys = blueprint.block_keys // geometry.size(PART)
        found["shares"] = Buffer((1, WGMMA.n_step, keys), geometry.problem.dtype, swizzle)
        found[DS_SUMS] = Buffer((geometry.consumers, DQ_PART), "float32")
    return found


def halves(geometry: Geometry) -> int:
    """Counts the half blocks of dQ. Each has a semaphore."""
    return geometry.extent(geometry.stack) * geometry.tiles("t") * geometry.consumers


def queueing_seconds(geometry: Geometry) -> float:
    """Estimates how long the first wave's tiles queue for their first block of dQ."""
    tiles = min(geometry.tiles("s"), geometry.device.sm_count / geometry.heads_in_flight)
    if (left := geometry.problem.window.left) is not None and not geometry.problem.has("left"):
        tiles = min(tiles, max(left, 0) / geometry.block("s") + 1)  # Others start elsewhere.
    return (tiles - 1) * _TURN_SECONDS


def slowdown(geometry: Geometry) -> float:
    """Estimates the time with turns over that with none, once the first wave has started.

    A tile that walks its blocks more than once must wait each time for the longest tile before it.
    """
    return _OUTER_SLOWDOWN if geometry.outer_repeats and not geometry.has_equal_tiles else 1.0


def _why_dq_is_apart(geometry: Geometry) -> str | None:
    """Says why no kernel can add up dQ beside dK and dV, or returns None if one can."""
    problem = geometry.problem
    if not geometry.device.can.use_semaphores:
        return "this implementation has no semaphores"
    if problem.has("bias") or problem.score_mod or problem.dropout_rate or problem.parts > 1:
        return "it has no registers left for a bias, a score function, dropout or f32"
    if geometry.has_table and geometry.tiles("t") * geometry.tiles("s") > _MAX_LISTED:
        return "its table of blocks would be too large"
    if problem.has("key_lengths") and set(problem.axes("key_lengths")) & set(geometry.repeats):
        return "matrices that share their keys have different key lengths"
    if head_width(problem.sizes["d"]) not in (DQ_PART, 2 * DQ_PART):
        return "it takes head dims of about 64 or 128"
    is_crowded = problem.weight_parts > 1 and (geometry.is_irregular or geometry.has_lengths)
    if is_crowded and head_width(problem.sizes["d"]) == DQ_PART:
        return "at head dims of about 64 it has no registers for masks beside weights of two parts"
    if set(geometry.stack) - set(problem.signature.outputs[2]):
        return "several matrices share their queries"
    return None


def validate(geometry: Geometry) -> None:
    blueprint, reason = geometry.blueprint, _why_dq_is_apart(geometry)
    require(not reason, "blueprint", blueprint, f"dQ needs a kernel of its own, as {reason}")
    queries = 2 * DQ_PART**2 // head_width(geometry.problem.sizes["d"])
    wanted = {"block_keys": 2 * DQ_PART, "block_queries": queries, "splits": 1, "persistent": False}
    for field, value in wanted.items():
        require_one_of(field, getattr(blueprint, field), [value])
    turns = halves(geometry)
    require(turns <= MAX_EXTENT, "block_queries", queries, f"it makes {turns} blocks of dQ")
