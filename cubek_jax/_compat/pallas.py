"""Wraps the parts of Pallas that are private, or that differ between JAX versions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mosaic_gpu
from jax.experimental.pallas import mosaic_gpu as plgpu


def store(ref: Any, value: jax.Array, *, conflict_free: bool = False) -> None:
    """Stores `value`. It may be uncoalesced or have bank conflicts, unless `conflict_free`.

    An assignment would also emit a load of the old value, which only ptxas removes.
    """
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=conflict_free)
    else:
        ref[...] = value


def tiled_layout(
    tiles: Sequence[Sequence[int]], warp_dims: Sequence[Any], lane_dims: Sequence[Any]
) -> Any:
    """Builds a tiled layout in the canonical form that Mosaic requires, using a private flag."""
    tiling = plgpu.Tiling(tuple(map(tuple, tiles)))
    layout = mosaic_gpu.TiledLayout(
        tiling, tuple(warp_dims), tuple(lane_dims), -1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def read_only_ref() -> Any:
    """Types a kernel's operand for `inline_mgpu`, which from 0.12 on may only read operands."""
    flags: Any = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(**flags)


def ref_type(transforms: Sequence[Any]) -> Any:
    """Types a buffer that was allocated with `transforms`, for `inline_mgpu`."""
    return plgpu.RefType(transforms=tuple(transforms))
