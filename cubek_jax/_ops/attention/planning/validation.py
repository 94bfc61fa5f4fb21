"""The limits on an attention blueprint that hold on every backend."""

from cubek_jax._arch import mosaic
from cubek_jax._core import MAX_EXTENT, require, require_one_of
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._ops.attention.planning.specs import DBIAS_PER_DIAGONAL


def named_sides(geometry: Geometry) -> list[tuple[str, int]]:
    """The blueprint's fields for the rows and for the columns, with their values."""
    blueprint = geometry.blueprint
    sides = [("block_queries", blueprint.block_queries), ("block_keys", blueprint.block_keys)]
    return sides[::-1] if geometry.spec.holds_keys else sides


def validate_block(geometry: Geometry) -> None:
    blueprint, device, backend = geometry.blueprint, geometry.device, geometry.backend
    depth, (rows, columns) = blueprint.pipeline_depth, named_sides(geometry)
    require_one_of(*rows, backend.rows)
    require_one_of(*columns, backend.columns)
    used, limit = backend.accumulator_registers, backend.max_accumulator_registers
    cause = f"the accumulators would take {used} registers a thread, and the limit is {limit}"
    require(used <= limit, *columns, cause)
    limit = mosaic.MAX_PIPELINE_DEPTH
    require(depth <= limit, "pipeline_depth", depth, f"the limit is {limit}")
    used, limit = geometry.shared_memory_bytes(backend.buffers), device.arch.shared_memory_bytes
    blamed, *others = [("pipeline_depth", depth), rows, columns] if depth > 1 else [rows, columns]
    cause = f"with {' and '.join(f'{name}={x}' for name, x in others)} it takes {used} bytes"
    cause += f" of shared memory, and the limit is {limit} on {device}"
    require(used <= limit, *blamed, cause)
    limit = MAX_EXTENT - device.sm_count * blueprint.persistent  # Each block asks for one too many.
    cause = f"it makes {geometry.work_tiles} blocks, and the limit is {limit}"
    require(geometry.work_tiles <= limit, "splits", blueprint.splits, cause)
    if geometry.spec is DBIAS_PER_DIAGONAL:
        cause = f"a diagonal's blocks must be no wider than {rows[0]}"
        require(columns[1] <= rows[1], *columns, cause)
