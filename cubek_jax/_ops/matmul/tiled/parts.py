"""Lays a matmul's arrays out, and makes the parts of a kernel that its geometry describes."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Sliced
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import Writer
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, TailScheduler
from cubek_jax._kernels.gemm.subtiles import Broadcast, Source
from cubek_jax._kernels.sm80 import gemm as sm80
from cubek_jax._kernels.sm90 import gemm as sm90
from cubek_jax._kernels.sm90.mainloop import (
    TmaMainloop,
)
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.tiled import sm80_parts, sm90_parts
from cubek_jax._ops.matmul.tiled.geometry import SPLIT, Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry


def scheduler_fields(geometry: PipelinedGeometry) -> dict[str, Any]:
    blueprint = geometry.blueprint
    return dict(
        stack=((SPLIT, blueprint.splits), *geometry.layout.batch),
        sides=(geometry.out.rows, geometry.out.columns),
        grid=geometry.cluster_grid(blueprint.cluster),
        cluster=blueprint.cluster,
        band=blueprint.band,
        k_steps=geometry.steps,
        sm_count=geometry.device.sm_count if geometry.uses_tma else None,
    )


def scheduler(geometry: PipelinedGeometry) -> PersistentScheduler:
    fields, parts = scheduler_fields(geometry), geometry.tail_parts
    return TailScheduler(**fields, parts=parts) if parts > 1 else PersistentScheduler(**fields)


def _family(geometry: PipelinedGeometry) -> ModuleType:
    return sm90_parts if geometry.uses_tma else sm80_parts


def mainloop_fields(geometry: PipelinedGeometry, a: Any, b: Any) -> dict[str, Any]:
    return _family(geometry).mainloop_fields(geometry, a, b) | dict(
        k_grid=tuple(geometry.k_grid.items()),
        consumers=geometry.warpgroups,
        accumulator=geometry.problem.numerics.accumulator,
    )


def second_factor(geometry: PipelinedGeometry, x: Any) -> Any:
    """The further operand of a main loop that makes two products."""
    return _family(geometry).staged(geometry, 2, x)


def mainloop(geometry: PipelinedGeometry, a: Any, b: Any) -> Any:
    return _family(geometry).mainloop(geometry, mainloop_fields(geometry, a, b))


def epilogue(geometry: PipelinedGeometry, operands: Sequence[jax.Array]) -> Any:
    out, problem = written(geometry), geometry.problem
    whole = _family(geometry).epilogue(
        geometry,
        out,
        epilogue=geometry.epilogue,
        operands=[_epilogue_operand(geometry, *x) for x in enumerate(operands)],
        dtype=problem.epilogue_dtype if geometry.fuses_epilogue else out.dtype.name,
        further=[out] * (geometry.results - 1),
    )
    return whole if geometry.tail_parts == 1 else sm90_parts.with_tail(geometry, whole)


def _epilogue_operand(geometry: PipelinedGeometry, number: int, x: jax.Array) -> Broadcast | Source:
    out, view = geometry.out, geometry.epilogue_views[number]
    if isinstance(geometry, TensorCoreGeometry) and geometry.is_source(view):
        return _family(geometry).source(geometry, number, x, replace(out, view=view, shape=x.shape))
    sides = {out.rows: 0, out.columns: 1}
    return Broadcast(gmem=x, view=view, side=sides.get(view[-1]) if view else None)


def gemm(
    name: str, scheduler: PersistentScheduler, mainloop: Any, epilogue: Writer
) -> list[jax.Array]:
    """Launches the kernel that `mainloop` is for."""
    family = sm90 if isinstance(mainloop, TmaMainloop) else sm80
    return family.gemm(name, scheduler, mainloop, epilogue)


def written(geometry: Geometry) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(geometry.padded_shape(geometry.out), geometry.written_dtype)


def laid_out(geometry: Geometry, array: Matrices, operands: Sequence[jax.Array]) -> Any:
    problem, number = geometry.problem, geometry.number_of(array)
    x, dtype = operands[number], geometry.loaded_dtype(array)
    if part := geometry.slice_of(array):
        return Sliced(whole=x.reshape(part.whole), box=part.box)
    if x.dtype != dtype:
        x = reference.as_given(problem, number, x).astype(dtype)
    elif part := problem.slice_of(number):
        x = x[part.box]
    x = to_view(rounded_for_wgmma(geometry, array, x), problem.product.inputs[number], array.view)
    return pad_to(x, geometry.padded_shape(array))


def rounded_for_wgmma(geometry: Geometry, array: Matrices, x: jax.Array) -> jax.Array:
    """JAX's interpreter multiplies f32 exactly."""
    is_rounded = geometry.is_rounded_by_xla(array) and not geometry.device.is_interpreted
    # A flat array has one layout. Else XLA transposes each branch of the rounding in its own pass.
    return tile_ops.to_nearest_tf32(x.ravel()).reshape(x.shape) if is_rounded else x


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
