"""Makes the parts of a matmul that `cp.async` feeds."""

from dataclasses import replace
from typing import Any

import jax

from cubek_jax._arch import mosaic
from cubek_jax._kernels.common.launch import Sliced
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N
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
        a=_staged(geometry, a, M),
        b=_staged(geometry, b, N),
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


def _staged(geometry: PipelinedGeometry, x: Any, side: int) -> Operand:
    matrices, size = geometry.arrays[side], geometry.tiling.block[side]
    tile = (geometry.step_k, size) if side == N else (size, geometry.step_k)
    shape = geometry.blueprint.pipeline_depth, *(tile[::-1] if matrices.transposed else tile)
    dtype, is_mma = (
        (x.whole if isinstance(x, Sliced) else x).dtype,
        isinstance(geometry, MmaGeometry),
    )
    stages = Stages.create(shape, dtype, geometry.swizzle(matrices), is_tiled=is_mma)
    interleaves = is_mma and dtype.itemsize == 4 and matrices.transposed != side
    return Operand(
        gmem=x,
        stages=replace(stages, interleaves=interleaves),
        matrices=matrices,
        tile=tile,
        block=tile,
    )


def epilogue(geometry: PipelinedGeometry, out: Any, **fields: Any) -> StagedEpilogue:
    shape = geometry.consumers * mosaic.STORE_STAGES, *geometry.subtile
    stages = Stages.create(shape, out.dtype, geometry.store_swizzle, is_tiled=False)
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


def source(geometry: TensorCoreGeometry, x: jax.Array, matrices: Matrices) -> DirectSource:
    operand = Windows(gmem=x, **_subtiles(geometry, matrices))
    return DirectSource(operand=operand, is_interpreted=geometry.device.is_interpreted)


def _subtiles(geometry: PipelinedGeometry, matrices: Matrices) -> dict[str, Any]:
    return dict(matrices=matrices, tile=geometry.subtile, block=geometry.tiling.block[:2])
