"""Puts a matmul's kernel together from the parts that it needs, and runs it."""

from typing import Any

import jax

from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import PipelinedGeometry
from cubek_jax._ops.matmul.tiled.register.direct import DirectKernel
from cubek_jax._ops.matmul.tiled.register.geometry import DirectGeometry
from cubek_jax._ops.matmul.tiled.search import geometry_of
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[MatmulProblem, MatmulBlueprint], *operands: jax.Array) -> Any:
    """One array, or a list if the epilogue has several results."""
    problem, others = plan.problem, operands[2:]
    geometry = geometry_of(problem, plan.device, plan.blueprint)
    a, b = (parts.laid_out(geometry, x, operands) for x in (geometry.lhs, geometry.rhs))
    vectors = parts.lay_out_for_epilogue(geometry, others)
    if isinstance(geometry, PipelinedGeometry):
        epilogue = parts.epilogue(geometry, vectors)
        outs = parts.gemm(
            plan.name, parts.scheduler(geometry), parts.mainloop(geometry, a, b), epilogue
        )
    else:
        assert isinstance(geometry, DirectGeometry)
        outs = [DirectKernel(geometry).launch(plan.name, a, b, vectors, parts.written(geometry))]
    out, *further = (parts.as_product(geometry, x) for x in outs)
    if not geometry.fuses_epilogue:
        return reference.apply_epilogue(problem, out, *others)
    return [out, *further] if further else out
