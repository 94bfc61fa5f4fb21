"""Defines the limits and buffers of the backward kernel that adds up dQ beside dK and dV."""

from cubek_jax._arch import Buffer, mosaic
from cubek_jax._core import ITEMSIZE, MAX_EXTENT, require, require_one_of
from cubek_jax._ops.attention.planning.arrays import head_width
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.problem import BAND

DQ_PART = 64  # In each step, one consumer computes a square of dQ with this side.


def buffers(geometry: Geometry) -> dict[str, Buffer]:
    """Returns two stages of dS^T, and the subtiles from which the halves of dQ are stored."""
    swizzle, blueprint = mosaic.SWIZZLE_BYTES[0], geometry.blueprint
    ds = Buffer((blueprint.block_keys, blueprint.block_queries), geometry.problem.dtype, swizzle)
    dq = Buffer.one_swizzle_wide((DQ_PART, swizzle // ITEMSIZE["float32"]), "float32")
    return {"ds": ds.repeated(2), "dq": dq.repeated(geometry.consumers * DQ_PART // dq.shape[1])}


def halves(geometry: Geometry) -> int:
    """Counts the half blocks of dQ. Each has a semaphore."""
    return geometry.extent(geometry.stack) * geometry.tiles("t") * geometry.consumers


def _why_dq_is_apart(geometry: Geometry) -> str | None:
    """Says why no kernel can add up dQ beside dK and dV, or returns None if one can.

    Tiles of keys take turns at each block of dQ. That needs the first to visit every block, and
    each of the others to visit none that the one before it skips.
    """
    problem, (left, right) = geometry.problem, geometry.problem.window
    limits = *BAND, "keep", "key_segments"
    if not geometry.device.can.use_semaphores:
        return "this implementation has no semaphores"
    if left is not None or (right or 0) < 0 or any(map(problem.has, limits)):
        return "it takes no mask but a causal one"
    if problem.mask or problem.scores_are_logits or problem.dropout_rate or problem.parts > 1:
        return "it has no registers left for a mask object, a change to the scores, dropout or f32"
    if head_width(problem.sizes["d"]) not in (DQ_PART, 2 * DQ_PART):
        return "it takes head dims of about 64 or 128"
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
