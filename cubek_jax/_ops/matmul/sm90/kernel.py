"""Lays a matmul's arrays out, and puts its kernel together from the parts that it needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._arch import mosaic
from cubek_jax._core import FP8
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.gemm import TmaEpilogue, gemm
from cubek_jax._kernels.sm90.mainloop import (
    FmaMainloop,
    Mainloop,
    Operand,
    PromotingMainloop,
    WgmmaMainloop,
)
from cubek_jax._kernels.sm90.pipeline import Pipeline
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
    (a, b), vectors = _lay_out_operands(geometry, operands[:2]), _lay_out_vectors(geometry, others)
    out: Any = jax.ShapeDtypeStruct(geometry.padded_shape(geometry.out), geometry.written_dtype)
    if isinstance(geometry, PipelinedGeometry):
        parts = _scheduler(geometry), _mainloop(geometry, a, b), _epilogue(geometry, vectors, out)
        out = gemm(plan.name, *parts).out.gmem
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
    return PersistentScheduler(
        stack=((SPLIT, blueprint.splits), *geometry.layout.batch),
        sides=(geometry.out.rows, geometry.out.columns),
        grid=geometry.cluster_grid(blueprint.cluster),
        cluster=blueprint.cluster,
        band=blueprint.band,
        k_steps=geometry.steps,
        sm_count=geometry.device.sm_count,
    )


def _mainloop(geometry: PipelinedGeometry, a: jax.Array, b: jax.Array) -> Mainloop:
    block, cluster = geometry.tiling.block, geometry.blueprint.cluster
    stages, is_tiled = geometry.blueprint.pipeline_depth, isinstance(geometry, WgmmaGeometry)

    def staged(x: jax.Array, matrices: Matrices, tile: tuple[int, int]) -> Operand:
        shape = stages, *(tile[::-1] if matrices.transposed else tile)
        smem = tma.buffer(shape, x.dtype, geometry.swizzle(matrices), tiled=is_tiled)
        return Operand(gmem=x, smem=smem, matrices=matrices, tile=tile, is_tiled=is_tiled)

    shared: dict[str, Any] = dict(
        a=staged(a, geometry.lhs, (block.m, geometry.step_k)),
        b=staged(b, geometry.rhs, (geometry.step_k, block.n)),
        pipeline=Pipeline.create(
            stages=stages, copies=2, consumers=geometry.consumers, clustered=cluster != (1, 1)
        ),
        k_grid=tuple(geometry.k_grid.items()),
        cluster=cluster,
        consumers=geometry.warpgroups,
        accumulator=geometry.problem.numerics.accumulator,
    )
    if isinstance(geometry, StagedGeometry):
        return FmaMainloop(**shared, threads=geometry.threads)
    kind = PromotingMainloop if a.dtype.name in FP8 else WgmmaMainloop
    return kind(**shared, instruction_n=geometry.tiling.tile.n)


def _epilogue(geometry: PipelinedGeometry, vectors: Sequence[jax.Array], out: Any) -> TmaEpilogue:
    shape = geometry.consumers, mosaic.STORE_STAGES, *geometry.subtile
    smem = tma.buffer(shape, out.dtype, geometry.store_swizzle, tiled=False)
    return TmaEpilogue(
        out=Operand(gmem=out, smem=smem, matrices=geometry.out, tile=geometry.subtile),
        epilogue=geometry.epilogue,
        operands=vectors,
        views=geometry.epilogue_views,
    )


def _lay_out_operands(geometry: Geometry, pair: Sequence[jax.Array]) -> Iterator[jax.Array]:
    problem = geometry.problem
    inputs = list(zip(pair, problem.product.inputs, problem.numerics.operands, strict=True))
    inputs = inputs[::-1] if geometry.layout.swapped else inputs
    for (x, axes, dtype), array in zip(inputs, (geometry.lhs, geometry.rhs), strict=True):
        yield pad_to(to_view(x.astype(dtype), axes, array.view), geometry.padded_shape(array))


def _lay_out_vectors(geometry: Geometry, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The epilogue's operands, if the kernel applies it."""
    viewed = map(to_view, operands, geometry.problem.epilogue_axes, geometry.epilogue_views)
    whole = (jnp.broadcast_to(x, (*x.shape[:-1], geometry.layout.size.n)) for x in viewed)
    return [pad_to(x, (*x.shape[:-1], geometry.epilogue_columns())) for x in whole]
