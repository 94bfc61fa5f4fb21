"""Makes the parts of a matmul that `cp.async` feeds."""

import math
from dataclasses import replace
from typing import Any

import jax

from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import Mainloop
from cubek_jax._kernels.sm80.epilogue import DirectSource, StagedEpilogue
from cubek_jax._kernels.sm80.mainloop import (
    FmaMainloop,
    MmaMainloop,
    Operand,
    PromotingMainloop,
    Windows,
)
from cubek_jax._kernels.sm80.mma import Warps
from cubek_jax._kernels.sm80.stages import Stages
from cubek_jax._kernels.sm80.threads import Threads
from cubek_jax._ops.matmul.tiled.geometry import PipelinedGeometry
from cubek_jax._ops.matmul.tiled.mma.geometry import MmaGeometry
from cubek_jax._ops.matmul.tiled.register.geometry import StagedGeometry
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry


def mainloop_fields(geometry: PipelinedGeometry, a: Any, b: Any) -> dict[str, Any]:
    is_interpreted = geometry.device.is_interpreted
    shared: dict[str, Any] = dict(
        a=staged(geometry, 0, a),
        b=staged(geometry, 1, b),
        threads=Threads.create(geometry.consumers, is_interpreted=is_interpreted),
        depth=geometry.blueprint.pipeline_depth,
    )
    if isinstance(geometry, StagedGeometry):
        return shared | {"unit_tiles": geometry.threads}
    assert isinstance(geometry, MmaGeometry)
    warps = Warps(geometry.warps, is_interpreted)
    return shared | {"warps": warps, "instruction_k": geometry.tiling.tile.k}


def mainloop(geometry: PipelinedGeometry, fields: dict[str, Any]) -> Mainloop:
    if not isinstance(geometry, MmaGeometry):
        return FmaMainloop(**fields)
    return (PromotingMainloop if geometry.is_fp8 else MmaMainloop)(**fields)


def staged(geometry: PipelinedGeometry, number: int, x: Any) -> Operand:
    """The factor that the `number`th copy of each step loads."""
    side, buffer = geometry.sides[number], geometry.buffer(f"stages {number}")
    matrices, tile = geometry.arrays[side], geometry.factor_tile(side)
    is_mma = isinstance(geometry, MmaGeometry)
    stages = Stages.create(buffer.shape, buffer.dtype, geometry.swizzle(matrices), is_tiled=is_mma)
    interleaves = is_mma and stages.itemsize == 4 and matrices.transposed != side
    return Operand(
        gmem=x,
        stages=replace(stages, interleaves=interleaves),
        matrices=matrices,
        tile=tile,
        block=tile,
    )


def epilogue(geometry: PipelinedGeometry, out: Any, **fields: Any) -> StagedEpilogue:
    buffer = geometry.buffer("result")
    shape = math.prod(buffer.shape[:2]), *buffer.shape[2:]
    stages = Stages.create(shape, buffer.dtype, geometry.store_swizzle, is_tiled=False)
    is_interpreted, warps = geometry.device.is_interpreted, None
    if isinstance(geometry, MmaGeometry):
        warps = Warps(geometry.warps, is_interpreted)
        stages = replace(stages, interleaves=stages.itemsize == 4)
    return StagedEpilogue(
        out=Operand(gmem=out, stages=stages, **_subtiles(geometry, geometry.out)),
        threads=Threads.create(1, is_interpreted=is_interpreted),
        warps=warps,
        **fields,
    )


def source(
    geometry: TensorCoreGeometry, number: int, x: jax.Array, matrices: Matrices
) -> DirectSource:
    operand = Windows(gmem=x, **_subtiles(geometry, matrices))
    return DirectSource(operand=operand, is_interpreted=geometry.device.is_interpreted)


def _subtiles(geometry: PipelinedGeometry, matrices: Matrices) -> dict[str, Any]:
    return dict(matrices=matrices, tile=geometry.subtile, block=geometry.tiling.block[:2])
