"""The matmul kernel, with a main loop that makes two products and an epilogue that joins them."""

from dataclasses import replace

import jax

from cubek_jax._kernels.sm90.gemm import gemm
from cubek_jax._kernels.sm90.mainloop import DualMainloop
from cubek_jax._ops.gated_linear.problem import GatedProblem
from cubek_jax._ops.gated_linear.reference import Gate, aligned
from cubek_jax._ops.gated_linear.sm90.selector import GatedGeometry
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.sm90 import parts
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[GatedProblem, MatmulBlueprint], *operands: jax.Array) -> list[jax.Array]:
    problem, geometry = plan.problem, GatedGeometry(plan.problem, plan.device, plan.blueprint)
    x, gate, up = aligned(problem, *operands)
    a, b = (parts.laid_out(geometry, each, [x, gate]) for each in (geometry.lhs, geometry.rhs))
    fields, side = parts.mainloop_fields(geometry, a, b), int(geometry.weight is geometry.rhs)
    second = replace(fields["ab"[side]], gmem=parts.laid_out(geometry, geometry.weight, [x, up]))
    mainloop = DualMainloop(**fields, second=second, side=side)
    epilogue = Gate(problem.activation, saves=len(problem.results) > 1)
    writer = replace(parts.epilogue(geometry, []), epilogue=epilogue, dtype="float32")
    outs = gemm(plan.name, parts.scheduler(geometry), mainloop, writer)
    return [parts.as_product(geometry, out) for out in outs]
