"""This module defines the two routed matmuls. The plain one's transposes are calls of itself."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Signature
from cubek_jax._ops.mixture_of_experts.routed import selector
from cubek_jax._ops.mixture_of_experts.routed.problem import RoutedGateProblem, RoutedProblem
from cubek_jax._ops.mixture_of_experts.routed.reference import ScaledGate, reference
from cubek_jax._ops.ragged_dot.primitive import transposed
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import (
    bilinear_jvp,
    by_swapping,
    inherited_by,
    product_rule,
    tangent_of,
)
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard, summed_over_shards

_UP, _SCALES = 6, 7  # These are positions among the gated matmul's operands.

_PLAIN: Operation[Any, Any, Any] = Operation(
    name="experts_matmul",
    problem_type=RoutedProblem,
    selector=selector,
    reference=reference,
    per_shard=summed_over_shards,
    saves_memory=lambda problem: True,  # Every GPU runs it, as XLA would loop over the experts.
)
routed_matmul_p = define(_PLAIN, jvp=bilinear_jvp, transpose=by_swapping(transposed))


def _gate_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    signature, axes = params["signature"], params["signature"].output
    saving = Signature(signature.inputs, axes, (axes, axes))
    out, *products = results = bind(primitive, *primals, **params | {"signature": saving})
    shared = {name: params[name] for name in ("precision", "placement", "out_dtype")}
    shared["strategy"] = inherited_by(routed_matmul_p, params)

    def change(at: int) -> Any:
        numbers = 0, at, *range(2, _UP)
        inputs = tuple(signature.inputs[n] for n in numbers)
        own = Signature(inputs, "".join(c for c in axes if c in "".join(inputs)))
        pairs = ([x[n] for n in numbers] for x in (primals, tangents))
        if not (terms := product_rule(routed_matmul_p, *pairs, signature=own, **shared)):
            return ad.Zero(jax.typeof(out).to_tangent_aval())
        return broadcast(functools.reduce(jnp.add, terms), own.output, axes, out.shape)

    def gate(gate: jax.Array, up: jax.Array, scales: jax.Array) -> jax.Array:
        scales = broadcast(scales, signature.inputs[_SCALES], axes, out.shape)
        wide = (x.astype(scales.dtype) for x in (gate, up))
        return ScaledGate(params["activation"], False).plain(*wide, scales)[0].astype(out.dtype)

    # Without the checkpoint, the backward pass would keep the gate's every step, in f32.
    through_gate = jax.checkpoint(functools.partial(tangent_of, gate), prevent_cse=False)
    changes = [change(1), change(_UP)]
    d_out = through_gate([*products, primals[_SCALES]], [*changes, tangents[_SCALES]])
    count = len(signature.outputs)
    return results[:count], [d_out, *changes][:count]


def _gate_per_shard(shard: Shard[RoutedGateProblem], *operands: jax.Array) -> list[jax.Array]:
    """Runs one shard, which gives zeros for the rows of other shards' experts."""
    return lax.psum(shard.run(*operands), shard.mesh_axes_lacking(shard.problem.signature.output))


routed_gate_p = define(
    dataclasses.replace(
        _PLAIN,
        name="experts_gate",
        problem_type=RoutedGateProblem,
        per_shard=_gate_per_shard,
        multiple_results=True,
    ),
    jvp=_gate_jvp,
)
