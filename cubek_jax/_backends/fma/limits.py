"""Checks the limits of one thread's tile and estimates its cycles, for both FMA kernels."""

from cubek_jax._core import TileSize, TilingScheme, require
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._ops.matmul.tiled.search import MAX_UNIT_SIDE

DIRECT_DEPTH = 1  # A blueprint of this depth reads device memory with no stages between.
MAX_DIRECT_FMAS = 256  # A step's operands are all in registers at once.
_MAX_ACCUMULATORS = 128


def thread_tile_size(tiling: TilingScheme) -> TileSize:
    """Returns the m, n and k that one thread multiplies in a step."""
    return TileSize(*(a * b for a, b in zip(tiling.tile, tiling.partition, strict=True)))


def validate_thread(geometry: Geometry, accumulators: int, fmas: int, max_fmas: int) -> None:
    tile, partition = tuple(geometry.tiling.tile), tuple(geometry.tiling.partition)
    cluster = geometry.blueprint.cluster
    require(cluster == (1, 1), "cluster", cluster, "register tiles take only (1, 1)")
    limit = f"a register tile's sides go up to {MAX_UNIT_SIDE}"
    require(max(tile) <= MAX_UNIT_SIDE, "tile", tile, limit)
    limit = f"with tile={tile} it needs {accumulators} accumulator registers a thread"
    is_held = accumulators <= _MAX_ACCUMULATORS
    require(is_held, "partition", partition, f"{limit}, and the limit is {_MAX_ACCUMULATORS}")
    limit = f"with tile={tile} a thread does {fmas} FMAs a step, and the limit is {max_fmas}"
    require(fmas <= max_fmas, "partition", partition, limit)


def arithmetic_cycles(geometry: Geometry, m: int, n: int, k: int) -> float:
    """Estimates a warp's cycles. Integers multiply at half rate, and narrow types need widening."""
    rate = 0.5 if geometry.problem.numerics.accumulator == "int32" else 1
    return k * (m * n / rate + (m + n if geometry.itemsize < 4 else 0))
