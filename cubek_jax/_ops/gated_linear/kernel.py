"""The matmul kernel, with a main loop that makes two products and an epilogue that joins them."""

from dataclasses import replace

import jax

from cubek_jax._kernels.sm80 import mainloop as sm80
from cubek_jax._kernels.sm90 import mainloop as sm90
from cubek_jax._ops.gated_linear.problem import GatedProblem
from cubek_jax._ops.gated_linear.reference import Gate, aligned
from cubek_jax._ops.gated_linear.selector import GatedGeometry
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[GatedProblem, MatmulBlueprint], *operands: jax.Array) -> list[jax.Array]:
    problem, geometry = plan.problem, GatedGeometry.of(plan.problem, plan.device, plan.blueprint)
    x, gate, up = aligned(problem, *operands)
    a, b = (parts.laid_out(geometry, each, [x, gate]) for each in (geometry.lhs, geometry.rhs))
    fields, side = parts.mainloop_fields(geometry, a, b), int(geometry.weight is geometry.rhs)
    second = parts.second_factor(geometry, parts.laid_out(geometry, geometry.weight, [x, up]))
    mainloop = (sm90 if geometry.uses_tma else sm80).DualMainloop(
        **fields, second=second, side=side
    )
    epilogue = Gate(problem.activation, saves=len(problem.results) > 1)
    writer = replace(parts.epilogue(geometry, []), epilogue=epilogue, dtype="float32")
    outs = parts.gemm(plan.name, parts.scheduler(geometry), mainloop, writer)
    return [parts.as_product(geometry, out) for out in outs]
