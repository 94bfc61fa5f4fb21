"""What kernels need of Pallas that is private, or differs between versions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.mosaic import gpu as mosaic_gpu
from jax.experimental.pallas import mosaic_gpu as plgpu


def store(ref: Any, value: jax.Array) -> None:
    """A store that need not be perfectly coalesced, or free of bank conflicts."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def tiled_layout(
    tiles: Sequence[Sequence[int]], warp_dims: Sequence[Any], lane_dims: Sequence[Any]
) -> Any:
    """Mosaic accepts only a layout's canonical form, and only a private flag gets there."""
    tiling = plgpu.Tiling(tuple(map(tuple, tiles)))
    layout = mosaic_gpu.TiledLayout(
        tiling, tuple(warp_dims), tuple(lane_dims), -1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


# Before 0.12 Mosaic can multiply along an axis, but Pallas has no rule that asks it to.
if jax.__version_info__ < (0, 12):
    from jax._src.pallas.mosaic_gpu import lowering

    _rule = functools.partial(lowering._reduce_lowering_rule, "prod")
    lowering.register_lowering_rule(lax.reduce_prod_p, plgpu.LoweringSemantics.Lane)(_rule)
    lowering._register_resource_estimator(lax.reduce_prod_p)(lowering._reduce_resource_estimator)


def read_only_ref() -> Any:
    """For an argument of `inline_mgpu`. From 0.12 on, an operand may only be passed as one."""
    flags: Any = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(**flags)


def ref_type(transforms: Sequence[Any]) -> Any:
    """For an argument of `inline_mgpu` that was allocated with these."""
    return plgpu.RefType(transforms=tuple(transforms))
