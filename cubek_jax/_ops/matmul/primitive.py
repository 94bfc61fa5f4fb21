"""This module defines `matmul` and `linear`. A matmul's transposes are again matmuls."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.epilogues import ACTIVATIONS, BiasActivation
from cubek_jax._ops.matmul.problem import LinearProblem, MatmulProblem
from cubek_jax._ops.matmul.tiled import selector
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import bilinear_jvp, by_swapping, product_rule
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard


def _linear_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    """Builds the tangent from plain matmuls, so that `linear` itself is never transposed."""
    signature, activation = params["signature"], params["epilogue"].activation
    # The slope of relu shows in its result. The others need their argument.
    is_fused = activation in (None, "relu")
    z = bind(primitive, *primals, **params | ({} if is_fused else {"epilogue": BiasActivation()}))
    wide, product = accumulator_dtype(z.dtype), _LINEAR.problem(primals, **params).product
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


def _per_shard(shard: Shard[Any], a: jax.Array, b: jax.Array, *others: jax.Array) -> jax.Array:
    """Runs one shard. A sharded contraction is summed before the epilogue and the rounding."""
    problem = shard.problem
    if not (axes := shard.mesh_axes_lacking(problem.signature.output)):
        return shard.run(a, b, *others)
    wide = accumulator_dtype(problem.out_dtype)
    wide = wide if jnp.issubdtype(wide, jnp.floating) else jnp.dtype(jnp.int32)
    partial = shard.run(a, b, signature=problem.product, out_dtype=wide.name, epilogue=Epilogue())
    for letter, own in shard.scatter.items():
        at = problem.product.output.index(letter)
        partial = lax.psum_scatter(partial, own, scatter_dimension=at, tiled=True)
        axes = tuple(axis for axis in axes if axis not in own)
    return reference.apply_epilogue(problem, lax.psum(partial, axes), *others)


_MATMUL = Operation(
    name="matmul",
    problem_type=MatmulProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=_per_shard,
    is_dot=True,
)
_LINEAR = dataclasses.replace(_MATMUL, name="linear", problem_type=LinearProblem)
matmul_p = define(_MATMUL, jvp=bilinear_jvp, transpose=by_swapping())
linear_p = define(_LINEAR, jvp=_linear_jvp)
