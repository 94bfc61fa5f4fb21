"""The limits on an attention blueprint that hold for either instruction."""

from cubek_jax._arch import mosaic
from cubek_jax._core import MAX_EXTENT, require
from cubek_jax._ops.attention.fused.geometry import Geometry
from cubek_jax._ops.attention.fused.specs import DBIAS_PER_DIAGONAL


def named_sides(geometry: Geometry) -> list[tuple[str, int]]:
    """The blueprint's fields for the rows and for the columns, with their values."""
    blueprint = geometry.blueprint
    sides = [("block_queries", blueprint.block_queries), ("block_keys", blueprint.block_keys)]
    return sides[::-1] if geometry.spec.holds_keys else sides


def validate_any(geometry: Geometry) -> None:
    blueprint, device = geometry.blueprint, geometry.device
    depth, (rows, columns) = blueprint.pipeline_depth, named_sides(geometry)
    limit = mosaic.MAX_PIPELINE_DEPTH
    require(depth <= limit, "pipeline_depth", depth, f"the limit is {limit}")
    used, limit = geometry.shared_memory_bytes, device.arch.shared_memory_bytes
    blamed, *others = (("pipeline_depth", depth), rows, columns)[depth == 1 :]
    cause = f"with {' and '.join(f'{name}={x}' for name, x in others)} it takes {used} bytes"
    cause += f" of shared memory, and the limit is {limit} on {device}"
    require(used <= limit, *blamed, cause)
    limit = MAX_EXTENT - device.sm_count * blueprint.persistent  # Each block asks for one too many.
    cause = f"it makes {geometry.work_tiles} blocks, and the limit is {limit}"
    require(geometry.work_tiles <= limit, "splits", blueprint.splits, cause)
    if geometry.spec is DBIAS_PER_DIAGONAL:
        require(
            columns[1] <= rows[1], *columns, f"a diagonal's blocks must be no wider than {rows[0]}"
        )
