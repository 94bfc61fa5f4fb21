"""Makes the parts of a matmul that TMA feeds."""

import math
from dataclasses import astuple
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.launch import Semaphores
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import Mainloop
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.conversion import Conversion, ConvertingFp8Mainloop, ConvertingMainloop
from cubek_jax._kernels.sm90.epilogue import TmaEpilogue, TmaSource, UnalignedEpilogue
from cubek_jax._kernels.sm90.mainloop import (
    FmaMainloop,
    Operand,
    PromotingMainloop,
    WgmmaMainloop,
)
from cubek_jax._kernels.sm90.pipeline import Pipeline
from cubek_jax._kernels.sm90.tail import TailEpilogue
from cubek_jax._ops.matmul.tiled.geometry import PipelinedGeometry
from cubek_jax._ops.matmul.tiled.register.geometry import StagedGeometry
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry
from cubek_jax._ops.matmul.tiled.wgmma.geometry import WgmmaGeometry


def mainloop_fields(geometry: PipelinedGeometry, a: Any, b: Any) -> dict[str, Any]:
    cluster = geometry.blueprint.cluster
    shared: dict[str, Any] = dict(
        a=staged(geometry, 0, a),
        b=staged(geometry, 1, b),
        pipeline=Pipeline.create(
            stages=geometry.blueprint.pipeline_depth,
            copies=len(geometry.stage_bytes),
            consumers=math.prod(geometry.warpgroups),
            clustered=cluster != (1, 1),
            teams=geometry.teams,
        ),
        cluster=cluster,
        teams=geometry.teams,
    )
    if isinstance(geometry, StagedGeometry):
        return shared | {"unit_tiles": geometry.threads}
    assert isinstance(geometry, WgmmaGeometry)
    if any(geometry.converts):
        shared["conversions"] = [_conversion(geometry, side) for side in (0, 1)]
    return shared | {"instruction_n": geometry.tiling.tile.n}


def mainloop(geometry: PipelinedGeometry, fields: dict[str, Any]) -> Mainloop:
    if not isinstance(geometry, WgmmaGeometry):
        return FmaMainloop(**fields)
    if any(geometry.converts):
        return (ConvertingFp8Mainloop if geometry.is_fp8 else ConvertingMainloop)(**fields)
    return (PromotingMainloop if geometry.is_fp8 else WgmmaMainloop)(**fields)


def staged(geometry: PipelinedGeometry, number: int, x: Any) -> Operand:
    """The factor that the `number`th copy of each step loads."""
    side, (shape, dtype) = geometry.sides[number], astuple(geometry.buffer(f"stages {number}"))
    matrices, tile = geometry.arrays[side], geometry.factor_tile(side)
    is_tiled = isinstance(geometry, WgmmaGeometry)
    if isinstance(geometry, WgmmaGeometry) and geometry.has_ragged_rows(matrices):
        smem = tma.any_rows_buffer(shape, dtype, geometry.swizzle(matrices))
    else:
        smem = tma.buffer(shape, dtype, geometry.swizzle(matrices), tiled=is_tiled)
    return Operand(gmem=x, smem=smem, matrices=matrices, tile=tile, is_tiled=is_tiled)


def _conversion(geometry: WgmmaGeometry, side: int) -> Conversion | None:
    if not geometry.converts[side]:
        return None
    multiplied, buffer = geometry.multiplied[side], geometry.buffer(f"converted {side}")
    return Conversion(
        smem=tma.buffer(buffer.shape, buffer.dtype, geometry.shared_swizzle, tiled=True),
        transposes=multiplied.transposed != geometry.arrays[side].transposed,
        rounds=geometry.itemsize == 4 and not geometry.device.is_interpreted,
    )


def epilogue(geometry: PipelinedGeometry, out: Any, **fields: Any) -> TmaEpilogue:
    buffer = geometry.buffer("result")
    smem = tma.buffer(buffer.shape, buffer.dtype, geometry.store_swizzle, tiled=False)
    is_unaligned = isinstance(geometry, WgmmaGeometry) and geometry.stores_unaligned
    staged = Operand(gmem=out, smem=smem, matrices=geometry.out, tile=geometry.subtile)
    return (UnalignedEpilogue if is_unaligned else TmaEpilogue)(out=staged, **fields)


def with_tail(geometry: PipelinedGeometry, whole: TmaEpilogue) -> TailEpilogue:
    (rows, columns), width = geometry.warpgroup_tile, geometry.subtile[1]
    slots = geometry.tail_tiles * math.prod([*geometry.blueprint.cluster, *geometry.warpgroups])
    shape = slots, geometry.tail_parts, columns // width, rows, width
    arrivals = geometry.buffer("arrivals")
    return TailEpilogue(
        whole=whole,
        partials=jax.ShapeDtypeStruct(shape, geometry.problem.numerics.accumulator),
        counters=Semaphores(slots),
        arrivals=plgpu.SMEM(arrivals.shape, jnp.dtype(arrivals.dtype)),
    )


def source(
    geometry: TensorCoreGeometry, number: int, x: jax.Array, matrices: Matrices
) -> TmaSource:
    buffer, swizzle = geometry.buffer(f"source {number}"), geometry.subtile_swizzle(x.itemsize)
    stages = math.prod(buffer.shape[:2])
    smem = tma.buffer((stages, *buffer.shape[2:]), buffer.dtype, swizzle, tiled=False)
    return TmaSource(
        operand=Operand(gmem=x, smem=smem, matrices=matrices, tile=geometry.subtile),
        full=plgpu.Barrier(num_barriers=stages),
    )
