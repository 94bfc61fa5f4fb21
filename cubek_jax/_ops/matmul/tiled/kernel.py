"""Runs a plain matmul's kernel, between XLA's copies before it and after it."""

from typing import Any

import jax

from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[MatmulProblem, MatmulBlueprint], *operands: jax.Array) -> Any:
    """Returns one array, or a list if the epilogue has several results."""
    problem, others = plan.problem, operands[2:]
    geometry = Geometry(problem, plan.device, plan.blueprint)
    a, b = (parts.laid_out(geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    vectors = parts.lay_out_for_epilogue(geometry, others)
    outs = geometry.backend.kernel.matmul(geometry, plan.name, a, b, vectors)
    out, *further = (parts.as_product(geometry, x) for x in outs)
    if not geometry.fuses_epilogue:
        return reference.apply_epilogue(problem, out, *others)
    return [out, *further] if further else out
