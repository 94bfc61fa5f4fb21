"""Runs an attention kernel, between what XLA does before it and after."""

from typing import Any

import jax

from cubek_jax._ops.attention import selector
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.fused import finishing, inputs
from cubek_jax._ops.attention.fused.geometry import Geometry
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm80 import kernel as sm80
from cubek_jax._ops.attention.sm80.geometry import MmaGeometry
from cubek_jax._ops.attention.sm90 import kernel as sm90
from cubek_jax._runtime.target import KernelPlan


def run(
    plan: KernelPlan[AttentionProblem, AttentionBlueprint], *operands: jax.Array
) -> list[jax.Array]:
    problem = plan.problem
    geometry = selector.geometry_of(problem, plan.device, plan.blueprint)
    wholes = dict(zip(problem.roles, operands, strict=True))
    given = wholes | {
        role: wholes[role][part.box]
        for role, part in zip(problem.roles, problem.slices, strict=False)
        if part
    }
    launch: Any = sm80.run if isinstance(geometry, MmaGeometry) else sm90.run
    results = {name: _result(geometry, name) for name in geometry.results}
    written = launch(geometry, plan.name, inputs.laid_out(geometry, given, wholes), results)
    return finishing.results(geometry, given, written)


def _result(geometry: Geometry, name: str) -> jax.ShapeDtypeStruct:
    array, axes = geometry.results[name], geometry.problem.signature.output
    shape = geometry.flat_shape(axes) if name in geometry.moved_by_threads else array.shape
    return jax.ShapeDtypeStruct(shape, array.dtype)
