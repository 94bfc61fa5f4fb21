"""Lays a matmul's arrays out, and puts its kernel together from the parts that it needs."""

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
from cubek_jax._kernels.sm90.gemm import gemm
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
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90.geometry import SPLIT, Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.sm90.register.direct import DirectKernel
from cubek_jax._ops.matmul.sm90.register.geometry import DirectGeometry, StagedGeometry
from cubek_jax._ops.matmul.sm90.search import geometry_of
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[MatmulProblem, MatmulBlueprint], *operands: jax.Array) -> jax.Array:
    problem, others = plan.problem, operands[2:]
    geometry = geometry_of(problem, plan.device, plan.blueprint)
    a, b = (_laid_out(geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    vectors = _lay_out_for_epilogue(geometry, others)
    out: Any = jax.ShapeDtypeStruct(geometry.padded_shape(geometry.out), geometry.written_dtype)
    if isinstance(geometry, PipelinedGeometry):
        epilogue = _with_tail(geometry, _epilogue(geometry, vectors, out))
        out = gemm(plan.name, _scheduler(geometry), _mainloop(geometry, a, b), epilogue).out.gmem
    else:
        assert isinstance(geometry, DirectGeometry)
        out = DirectKernel(geometry).launch(plan.name, a, b, vectors, out)
    out = out[tuple(map(slice, geometry.out.shape))]
    if plan.blueprint.splits > 1:
        out = out.sum(0)
    out = from_view(out, problem.layout.out.view, problem.product.output, problem.sizes)
    return out if geometry.fuses_epilogue else reference.apply_epilogue(problem, out, *others)


def _scheduler(geometry: PipelinedGeometry) -> PersistentScheduler:
    blueprint = geometry.blueprint
    fields: dict[str, Any] = dict(
        stack=((SPLIT, blueprint.splits), *geometry.layout.batch),
        sides=(geometry.out.rows, geometry.out.columns),
        grid=geometry.cluster_grid(blueprint.cluster),
        cluster=blueprint.cluster,
        band=blueprint.band,
        k_steps=geometry.steps,
        sm_count=geometry.device.sm_count,
    )
    parts = geometry.tail_parts
    return TailScheduler(**fields, parts=parts) if parts > 1 else PersistentScheduler(**fields)


def _mainloop(geometry: PipelinedGeometry, a: Any, b: Any) -> Mainloop:
    block, cluster = geometry.tiling.block, geometry.blueprint.cluster
    shared: dict[str, Any] = dict(
        a=_staged(geometry, a, geometry.lhs, (block.m, geometry.step_k)),
        b=_staged(geometry, b, geometry.rhs, (geometry.step_k, block.n)),
        pipeline=Pipeline.create(
            stages=geometry.blueprint.pipeline_depth,
            copies=2,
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
        return FmaMainloop(**shared, threads=geometry.threads)
    assert isinstance(geometry, WgmmaGeometry)
    shared["instruction_n"] = geometry.tiling.tile.n
    if not any(geometry.converts):
        return (PromotingMainloop if geometry.is_fp8 else WgmmaMainloop)(**shared)
    kind = ConvertingFp8Mainloop if geometry.is_fp8 else ConvertingMainloop
    return kind(**shared, conversions=[_conversion(geometry, side) for side in (0, 1)])


def _staged(
    geometry: PipelinedGeometry, x: Any, matrices: Matrices, tile: tuple[int, int]
) -> Operand:
    shape = geometry.blueprint.pipeline_depth, *(tile[::-1] if matrices.transposed else tile)
    dtype, is_tiled = geometry.loaded_dtype(matrices), isinstance(geometry, WgmmaGeometry)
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


def _epilogue(geometry: PipelinedGeometry, operands: Sequence[jax.Array], out: Any) -> TmaEpilogue:
    shape = geometry.consumers, mosaic.STORE_STAGES, *geometry.subtile
    smem = tma.buffer(shape, out.dtype, geometry.store_swizzle, tiled=False)
    is_unaligned = isinstance(geometry, WgmmaGeometry) and geometry.stores_unaligned
    views, problem = geometry.epilogue_views, geometry.problem
    return (UnalignedEpilogue if is_unaligned else TmaEpilogue)(
        out=Operand(gmem=out, smem=smem, matrices=geometry.out, tile=geometry.subtile),
        epilogue=geometry.epilogue,
        operands=[_epilogue_operand(geometry, *x) for x in zip(operands, views, strict=True)],
        dtype=problem.epilogue_dtype if geometry.fuses_epilogue else out.dtype.name,
    )


def _with_tail(geometry: PipelinedGeometry, whole: TmaEpilogue) -> TmaEpilogue | TailEpilogue:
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


def _laid_out(geometry: Geometry, array: Matrices, operands: Sequence[jax.Array]) -> Any:
    problem, number = geometry.problem, geometry.number_of(array)
    x, dtype = operands[number], geometry.loaded_dtype(array)
    if part := geometry.slice_of(array):
        return Sliced(whole=x.reshape(part.whole), box=part.box)
    if x.dtype != dtype:
        x = reference.as_given(problem, number, x).astype(dtype)
    elif part := problem.slice_of(number):
        x = x[part.box]
    is_tf32 = isinstance(geometry, WgmmaGeometry) and dtype == "float32" and geometry.itemsize == 4
    if is_tf32 and array in geometry.copied and not geometry.device.is_interpreted:
        x = lax.reduce_precision(x, 8, 10)  # A copy can round at no cost.
    x = to_view(x, problem.product.inputs[number], array.view)
    return pad_to(x, geometry.padded_shape(array))


def _lay_out_for_epilogue(geometry: Geometry, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The epilogue's operands, if the kernel applies it."""
    arrays = zip(operands, geometry.problem.epilogue_axes, geometry.epilogue_views, strict=False)
    return [
        pad_to(
            jnp.broadcast_to(to_view(x, axes, view), geometry.layout.out.shape_of(view)),
            geometry.epilogue_shape(view),
        )
        for x, axes, view in arrays
    ]
