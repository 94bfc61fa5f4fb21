"""This module defines `matmul` and `linear`. A matmul's transposes are again matmuls."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from cubek_jax._core import Signature, inherited
from cubek_jax._ops.matmul import reference, shards
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.epilogues import ACTIVATIONS, BiasActivation
from cubek_jax._ops.matmul.problem import LinearProblem, MatmulProblem, product_signature
from cubek_jax._ops.matmul.tiled import selector
from cubek_jax._runtime.define import bilinear_jvp, bind, define, product_rule
from cubek_jax._runtime.derivatives import linear_in_one_operand
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    return bilinear_jvp(matmul_p, primals, tangents, **params)


@linear_in_one_operand
def _transpose(cotangent: Any, a: Any, b: Any, *, signature: Signature, **params: Any) -> jax.Array:
    """Only the signature changes, so the kernel reads the other operand in place."""
    lhs, rhs, out = signature.arrays
    params["strategy"] = inherited(params["strategy"], MatmulHints)
    if ad.is_undefined_primal(a):
        params |= {"signature": Signature((out, rhs), lhs), "out_dtype": a.aval.dtype.name}
        return bind(matmul_p, cotangent, b, **params)
    params |= {"signature": Signature((lhs, out), rhs), "out_dtype": b.aval.dtype.name}
    return bind(matmul_p, a, cotangent, **params)


def _linear_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    """The tangent is built from matmuls, so `linear` itself is never transposed."""
    signature, activation = params["signature"], params["epilogue"].activation
    # The slope of relu shows in its result. The others need their argument.
    is_fused = activation in (None, "relu")
    z = bind(linear_p, *primals, **params | ({} if is_fused else {"epilogue": BiasActivation()}))
    wide, product = accumulator_dtype(z.dtype), product_signature(signature)
    product_params = {name: params[name] for name in ("precision", "strategy", "placement")}
    product_params |= {"signature": product, "out_dtype": params["product_dtype"]}
    products = product_rule(matmul_p, primals[:2], tangents[:2], **product_params)
    terms = [(x, product.output) for x in products]
    terms += zip(tangents[2:], signature.inputs[2:], strict=True)
    dz = functools.reduce(
        jnp.add,
        (
            broadcast(x.astype(wide), axes, signature.output, z.shape)
            for x, axes in terms
            if type(x) is not ad.Zero
        ),
    )
    activate = ACTIVATIONS[activation]

    # The slope is recomputed in the backward pass, so that `z` is the only residual.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def slope_times(z: jax.Array, dz: jax.Array) -> jax.Array:
        return jax.jvp(activate, [z.astype(wide)], [dz])[1]

    result = z if is_fused else activate(z.astype(wide)).astype(z.dtype)
    return result, (slope_times(z, dz) if activation else dz).astype(z.dtype)


_MATMUL = Operation(
    name="matmul",
    problem_type=MatmulProblem,
    hints_type=MatmulHints,
    blueprint_type=MatmulBlueprint,
    selector=selector,
    reference=reference.reference,
    per_shard=shards.per_shard,
    is_dot=True,
)
matmul_p = define(_MATMUL, jvp=_jvp, transpose=_transpose)
linear_p = define(
    dataclasses.replace(_MATMUL, name="linear", problem_type=LinearProblem), jvp=_linear_jvp
)
