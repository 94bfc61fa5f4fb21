"""Lays the arrays out for the blueprint's kernel, runs it, and finishes what it leaves."""

import jax
import jax.numpy as jnp

from cubek_jax._core.plan import KernelPlan
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90.geometry import Geometry
from cubek_jax._ops.matmul.sm90.register.direct import DirectKernel
from cubek_jax._ops.matmul.sm90.register.geometry import DirectGeometry, StagedGeometry
from cubek_jax._ops.matmul.sm90.register.staged import StagedKernel
from cubek_jax._ops.matmul.sm90.routines import geometry_of
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry
from cubek_jax._ops.matmul.sm90.wgmma.mainloop import WgmmaKernel

_KERNELS: dict[type, type] = {
    WgmmaGeometry: WgmmaKernel,
    StagedGeometry: StagedKernel,
    DirectGeometry: DirectKernel,
}


def run(
    plan: KernelPlan[MatmulProblem, MatmulBlueprint], a: jax.Array, b: jax.Array, *bias: jax.Array
) -> jax.Array:
    problem, layout = plan.problem, plan.problem.layout
    geometry = geometry_of(problem, plan.blueprint)
    operands = _factors(geometry, a, b) + ([_bias(geometry, *bias)] if geometry.bias_view else [])
    written = jax.ShapeDtypeStruct(geometry.padded_shape(geometry.out), geometry.written_dtype)
    out = _KERNELS[type(geometry)](geometry, plan.device).launch(plan.name, operands, written)
    out = out[tuple(map(slice, geometry.out.shape))]
    if plan.blueprint.splits > 1:
        out = out.sum(0)
    out = from_view(out, layout.out.view, problem.product.output, problem.sizes)
    return out if geometry.fuses_epilogue else reference.finish(problem, out, *bias)


def _factors(geometry: Geometry, a: jax.Array, b: jax.Array) -> list[jax.Array]:
    problem = geometry.problem
    inputs = list(zip((a, b), problem.product.inputs, problem.numerics.operands, strict=True))
    return [
        pad_to(to_view(x.astype(dtype), axes, array.view), geometry.padded_shape(array))
        for (x, axes, dtype), array in zip(
            inputs[::-1] if geometry.layout.swapped else inputs,
            (geometry.lhs, geometry.rhs),
            strict=True,
        )
    ]


def _bias(geometry: Geometry, bias: jax.Array) -> jax.Array:
    assert geometry.bias_view
    bias = to_view(bias, geometry.problem.signature.inputs[2], geometry.bias_view)
    bias = jnp.broadcast_to(bias, (*bias.shape[:-1], geometry.layout.size.n))
    return pad_to(bias, (*bias.shape[:-1], geometry.padded_bias_length()))
