"""Lays a matmul's arrays out, and makes the parts of a kernel that its geometry describes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import mosaic
from cubek_jax._core import View
from cubek_jax._kernels.common.launch import Semaphores, Sliced
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, TailScheduler
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.conversion import Conversion, ConvertingFp8Mainloop, ConvertingMainloop
from cubek_jax._kernels.sm90.epilogue import Broadcast, Source, TmaEpilogue, UnalignedEpilogue
from cubek_jax._kernels.sm90.mainloop import (
    FmaMainloop,
    Mainloop,
    Operand,
    PromotingMainloop,
    WgmmaMainloop,
)
from cubek_jax._kernels.sm90.pipeline import Pipeline
from cubek_jax._kernels.sm90.tail import TailEpilogue
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.sm90.geometry import SPLIT, Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.sm90.register.geometry import StagedGeometry
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry


def scheduler_fields(geometry: PipelinedGeometry) -> dict[str, Any]:
    blueprint = geometry.blueprint
    return dict(
        stack=((SPLIT, blueprint.splits), *geometry.layout.batch),
        sides=(geometry.out.rows, geometry.out.columns),
        grid=geometry.cluster_grid(blueprint.cluster),
        cluster=blueprint.cluster,
        band=blueprint.band,
        k_steps=geometry.steps,
        sm_count=geometry.device.sm_count,
    )


def scheduler(geometry: PipelinedGeometry) -> PersistentScheduler:
    fields, parts = scheduler_fields(geometry), geometry.tail_parts
    return TailScheduler(**fields, parts=parts) if parts > 1 else PersistentScheduler(**fields)


def mainloop_fields(geometry: PipelinedGeometry, a: Any, b: Any) -> dict[str, Any]:
    block, cluster = geometry.tiling.block, geometry.blueprint.cluster
    shared: dict[str, Any] = dict(
        a=staged(geometry, a, geometry.lhs, (block.m, geometry.step_k)),
        b=staged(geometry, b, geometry.rhs, (geometry.step_k, block.n)),
        pipeline=Pipeline.create(
            stages=geometry.blueprint.pipeline_depth,
            copies=len(geometry.stage_bytes),
            consumers=math.prod(geometry.warpgroups),
            clustered=cluster != (1, 1),
            teams=geometry.teams,
        ),
        k_grid=tuple(geometry.k_grid.items()),
        cluster=cluster,
        consumers=geometry.warpgroups,
        teams=geometry.teams,
        accumulator=geometry.problem.numerics.accumulator,
    )
    if isinstance(geometry, StagedGeometry):
        return shared | {"threads": geometry.threads}
    assert isinstance(geometry, WgmmaGeometry)
    if any(geometry.converts):
        shared["conversions"] = [_conversion(geometry, side) for side in (0, 1)]
    return shared | {"instruction_n": geometry.tiling.tile.n}


def mainloop(geometry: PipelinedGeometry, a: Any, b: Any) -> Mainloop:
    fields = mainloop_fields(geometry, a, b)
    if not isinstance(geometry, WgmmaGeometry):
        return FmaMainloop(**fields)
    if any(geometry.converts):
        return (ConvertingFp8Mainloop if geometry.is_fp8 else ConvertingMainloop)(**fields)
    return (PromotingMainloop if geometry.is_fp8 else WgmmaMainloop)(**fields)


def staged(
    geometry: PipelinedGeometry, x: Any, matrices: Matrices, tile: tuple[int, int]
) -> Operand:
    shape = geometry.blueprint.pipeline_depth, *(tile[::-1] if matrices.transposed else tile)
    dtype = (x.whole if isinstance(x, Sliced) else x).dtype
    is_tiled = isinstance(geometry, WgmmaGeometry)
    if isinstance(geometry, WgmmaGeometry) and geometry.has_ragged_rows(matrices):
        smem = tma.any_rows_buffer(shape, dtype, geometry.swizzle(matrices))
    else:
        smem = tma.buffer(shape, dtype, geometry.swizzle(matrices), tiled=is_tiled)
    return Operand(gmem=x, smem=smem, matrices=matrices, tile=tile, is_tiled=is_tiled)


def _conversion(geometry: WgmmaGeometry, side: int) -> Conversion | None:
    if not geometry.converts[side]:
        return None
    multiplied, dtypes = geometry.multiplied[side], geometry.problem.numerics.operands
    shape = geometry.consumers, 2, *geometry.part_shape(side, multiplied)
    return Conversion(
        smem=tma.buffer(shape, dtypes[geometry.numbers[side]], geometry.shared_swizzle, tiled=True),
        transposes=multiplied.transposed != geometry.arrays[side].transposed,
        rounds=geometry.itemsize == 4 and not geometry.device.is_interpreted,
    )


def written(geometry: Geometry) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(geometry.padded_shape(geometry.out), geometry.written_dtype)


def epilogue(geometry: PipelinedGeometry, operands: Sequence[jax.Array]) -> TmaEpilogue:
    out = written(geometry)
    shape = geometry.consumers, mosaic.STORE_STAGES, *geometry.subtile
    smem = tma.buffer(shape, out.dtype, geometry.store_swizzle, tiled=False)
    is_unaligned = isinstance(geometry, WgmmaGeometry) and geometry.stores_unaligned
    views, problem = geometry.epilogue_views, geometry.problem
    return (UnalignedEpilogue if is_unaligned else TmaEpilogue)(
        out=Operand(gmem=out, smem=smem, matrices=geometry.out, tile=geometry.subtile),
        epilogue=geometry.epilogue,
        operands=[_epilogue_operand(geometry, *x) for x in zip(operands, views, strict=True)],
        dtype=problem.epilogue_dtype if geometry.fuses_epilogue else out.dtype.name,
        further=[out] * (geometry.results - 1),
    )


def with_tail(geometry: PipelinedGeometry, whole: TmaEpilogue) -> TmaEpilogue | TailEpilogue:
    if geometry.tail_parts == 1:
        return whole
    (rows, columns), width = geometry.warpgroup_tile, geometry.subtile[1]
    slots = geometry.tail_tiles * math.prod([*geometry.blueprint.cluster, *geometry.warpgroups])
    shape = slots, geometry.tail_parts, columns // width, rows, width
    return TailEpilogue(
        whole=whole,
        partials=jax.ShapeDtypeStruct(shape, geometry.problem.numerics.accumulator),
        counters=Semaphores(slots),
        arrivals=plgpu.SMEM((geometry.consumers,), jnp.int32),
    )


def _epilogue_operand(geometry: PipelinedGeometry, x: jax.Array, view: View) -> Broadcast | Source:
    out, stages = geometry.out, geometry.consumers * mosaic.STORE_STAGES
    if not (isinstance(geometry, WgmmaGeometry) and geometry.is_source(view)):
        sides = {out.rows: 0, out.columns: 1}
        return Broadcast(gmem=x, view=view, side=sides.get(view[-1]) if view else None)
    swizzle = geometry.subtile_swizzle(x.dtype.itemsize)
    smem = tma.buffer((stages, *geometry.subtile), x.dtype, swizzle, tiled=False)
    matrices = replace(out, view=view, shape=x.shape)
    return Source(
        operand=Operand(gmem=x, smem=smem, matrices=matrices, tile=geometry.subtile),
        full=plgpu.Barrier(num_barriers=stages),
    )


def laid_out(geometry: Geometry, array: Matrices, operands: Sequence[jax.Array]) -> Any:
    problem, number = geometry.problem, geometry.number_of(array)
    x, dtype = operands[number], geometry.loaded_dtype(array)
    if part := geometry.slice_of(array):
        return Sliced(whole=x.reshape(part.whole), box=part.box)
    if x.dtype != dtype:
        x = reference.as_given(problem, number, x).astype(dtype)
    elif part := problem.slice_of(number):
        x = x[part.box]
    x = to_view(rounded_if_copied(geometry, array, x), problem.product.inputs[number], array.view)
    return pad_to(x, geometry.padded_shape(array))


def rounded_if_copied(geometry: Geometry, array: Matrices, x: jax.Array) -> jax.Array:
    """To TF32, which a copy can do at no cost."""
    is_tf32 = (
        isinstance(geometry, WgmmaGeometry) and x.dtype == "float32" and geometry.itemsize == 4
    )
    is_rounded = is_tf32 and array in geometry.copied and not geometry.device.is_interpreted
    return lax.reduce_precision(x, 8, 10) if is_rounded else x


def lay_out_for_epilogue(geometry: Geometry, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The epilogue's operands, if the kernel applies it."""
    arrays = zip(operands, geometry.problem.epilogue_axes, geometry.epilogue_views, strict=False)
    return [
        pad_to(
            jnp.broadcast_to(to_view(x, axes, view), geometry.layout.out.shape_of(view)),
            geometry.epilogue_shape(view),
        )
        for x, axes, view in arrays
    ]


def as_product(geometry: Geometry, out: jax.Array) -> jax.Array:
    """What a kernel wrote, without its padding and with its splits added up."""
    problem, out = geometry.problem, out[tuple(map(slice, geometry.out.shape))]
    out = out.sum(0) if geometry.blueprint.splits > 1 else out
    return from_view(out, problem.layout.out.view, problem.product.output, problem.sizes)
