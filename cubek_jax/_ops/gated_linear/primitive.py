"""This module defines `gated_linear`, whose derivative chains those of the matmuls and the gate."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.gated_linear import reference, selector
from cubek_jax._ops.gated_linear.problem import GatedProblem, GateProblem
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._runtime.define import OPERATIONS, bind, define
from cubek_jax._runtime.derivatives import (
    Derivatives,
    inherited_by,
    jvp_by_reference,
    no_tangent,
    product_rule,
)
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    signature, axes = params["signature"], params["signature"].output
    saving = Signature(signature.inputs, axes, (axes, axes))
    out, *products = results = bind(primitive, *primals, **params | {"signature": saving})
    shared = {name: params[name] for name in ("precision", "placement", "out_dtype")}
    shared["strategy"] = inherited_by(matmul_p, params)

    def change(at: int) -> Any:
        inputs = signature.inputs[0], signature.inputs[at]
        own = Signature(inputs, "".join(c for c in axes if c in "".join(inputs)))
        pairs = ([x[0], x[at]] for x in (primals, tangents))
        terms = product_rule(matmul_p, *pairs, signature=own, **shared)
        if not terms:
            return no_tangent(out)
        return broadcast(functools.reduce(jnp.add, terms), own.output, axes, out.shape)

    changes = [change(1), change(2)]
    of_gate = {name: params[name] for name in ("activation", "placement")}
    d_out = _GATE.tangents(products, changes, [out], Signature((axes, axes), axes), of_gate)
    count = len(signature.outputs)
    return results[:count], [*d_out, *changes][:count]


def _per_shard(shard: Shard[GatedProblem], *operands: jax.Array) -> list[jax.Array]:
    """Runs one shard. If the contracted axis is sharded, it sums both products before the gate."""
    problem = shard.problem
    if not shard.mesh_axes_lacking(problem.signature.output):
        return shard.run(*operands)
    x, *weights = reference.aligned(problem, *operands)
    own = problem.product(shard.exchanged)
    product = Shard(matmul_p, own, shard.split, Inferred(), shard.placement)
    totals = (shard.summed(product.run(x, weight)) for weight in weights)
    return reference.gated(problem, *(y.astype(accumulator_dtype(y.dtype)) for y in totals))


_GATED: Operation[Any, Any, Any] = Operation(
    name="gated_linear",
    problem_type=GatedProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=_per_shard,
    multiple_results=True,
    scatters=True,
    defers=True,
    summed_in=lambda problem: accumulator_dtype(problem.out_dtype),
)
gated_linear_p = define(_GATED, jvp=_jvp)
_GATE = Derivatives(
    dataclasses.replace(
        _GATED,
        name="gate",
        problem_type=GateProblem,
        scatters=False,
        summed_in=None,
        reference=reference.derivative_reference,
        why_xla=lambda *_: "it is elementwise, and follows no matmul of ours that would gain by it",
    )
)
gate_gradient_p = _GATE.gradient_p

# Fusion makes this from a matmul and the gate's gradient, after autodiff has run.
matmul_and_gate_gradient_p = define(
    dataclasses.replace(OPERATIONS[matmul_p], name="matmul_gate_gradient", multiple_results=True),
    jvp=jvp_by_reference,
)
