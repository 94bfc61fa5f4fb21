"""Puts a grouped matmul's kernel together."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.groups import GroupSumScheduler, VisitScheduler
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import TiledMatrices
from cubek_jax._kernels.sm90 import grouped
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.ragged_dot import selector, visits
from cubek_jax._ops.ragged_dot.problem import GROUPS, RaggedProblem
from cubek_jax._ops.ragged_dot.reference import for_each_example
from cubek_jax._ops.ragged_dot.selector import GroupedGeometry, RaggedRowsGeometry
from cubek_jax._runtime.target import KernelPlan

type Plan = KernelPlan[RaggedProblem, MatmulBlueprint]


def run(plan: Plan, *operands: jax.Array) -> jax.Array:
    return for_each_example(plan.problem, functools.partial(_one, plan), operands)


def _one(plan: Plan, *operands: jax.Array) -> jax.Array:
    problem, geometry = (
        plan.problem,
        selector.geometry_of(plan.problem, plan.device, plan.blueprint),
    )
    a, b = (_laid_out(problem, geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    if isinstance(geometry, RaggedRowsGeometry):
        (out,) = parts.gemm(plan.name, *_for_rows(geometry, a, b, *operands[2:]))
    else:
        (out,) = parts.gemm(plan.name, *_for_sums(geometry, a, b, *operands[2:]))
    view = (GROUPS,) * problem.sums_rows + geometry.out.view
    out = out[tuple(map(slice, problem.shape_of(view)))]
    return from_view(out, view, problem.axes[2], problem.sizes)


def _for_rows(geometry: RaggedRowsGeometry, a: Any, b: Any, *bounds: jax.Array) -> tuple[Any, ...]:
    table = visits.listed(
        bounds[0], bounds[1], geometry.rows, geometry.tiling.block.m, geometry.most_visits
    )
    usual = parts.scheduler_fields(geometry)
    usual["grid"] = geometry.most_visits, usual["grid"][1]
    mainloop, epilogue = parts.mainloop(geometry, a, b), parts.epilogue(geometry, [])
    return (
        VisitScheduler(**usual, visits=table, groups=GROUPS),
        replace(mainloop, b=_stacked(mainloop.b, b)),
        grouped.GroupRowsEpilogue(**vars(epilogue))
        if geometry.uses_tma
        else replace(epilogue, out=replace(epilogue.out, is_grouped=True)),
    )


def _for_sums(geometry: GroupedGeometry, a: Any, b: Any, *bounds: jax.Array) -> tuple[Any, ...]:
    usual, epilogue = parts.scheduler_fields(geometry), parts.epilogue(geometry, [])
    usual["stack"] += ((GROUPS, geometry.groups),)
    out = epilogue.out.gmem
    return (
        GroupSumScheduler(**usual, bounds=jnp.stack(bounds), groups=GROUPS, step_k=geometry.step_k),
        _of_one_group(geometry, a, b),
        replace(
            epilogue, out=_stacked(epilogue.out, out.update(shape=(geometry.groups, *out.shape)))
        ),
    )


def _of_one_group(geometry: GroupedGeometry, a: Any, b: Any) -> Any:
    """The main loop. `cp.async` fills in zeros for the other groups' rows, which TMA cannot."""
    if not geometry.uses_tma:
        usual = parts.mainloop(geometry, a, b)
        return replace(
            usual, a=replace(usual.a, is_grouped=True), b=replace(usual.b, is_grouped=True)
        )
    consumers = math.prod(geometry.warpgroups)
    kind = (
        grouped.ConvertingGroupSumMainloop if any(geometry.converts) else grouped.GroupSumMainloop
    )
    return kind(
        **parts.mainloop_fields(geometry, a, b),
        swizzles=tuple(geometry.swizzle(x) for x in (geometry.lhs, geometry.rhs)),  # type: ignore[arg-type]
        zeroed=plgpu.Barrier(num_arrivals=consumers) if consumers > 1 else None,
    )


def _stacked(operand: TiledMatrices, gmem: Any) -> TiledMatrices:
    matrices = replace(operand.matrices, view=(GROUPS, *operand.matrices.view), shape=gmem.shape)
    return replace(operand, gmem=gmem, matrices=matrices)


def _laid_out(
    problem: RaggedProblem, geometry: GroupedGeometry, array: Matrices, operands: Any
) -> jax.Array:
    number = geometry.number_of(array)
    x, axes = operands[number].astype(geometry.loaded_dtype(array)), problem.axes[number]
    view = (GROUPS,) * (GROUPS in axes) + array.view
    x = to_view(parts.rounded_for_wgmma(geometry, array, x), axes, view)
    return pad_to(x, x.shape[:-2] + geometry.padded_shape(array))
