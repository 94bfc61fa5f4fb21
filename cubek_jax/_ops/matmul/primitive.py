"""This module defines `matmul` and `linear`. A matmul's transposes are again matmuls."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.epilogues import ACTIVATIONS, BiasActivation, Elementwise
from cubek_jax._ops.matmul.problem import LinearProblem, MatmulProblem
from cubek_jax._ops.matmul.tiled import selector
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import bilinear_jvp, by_swapping, product_rule
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard, exchange_dtype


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
    # They are added before they are widened, so that their transposes share one cotangent.
    terms = [(functools.reduce(jnp.add, products), product.output)] if products else []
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
    """Runs one shard. A sharded contraction is summed before the epilogue."""
    problem = shard.problem
    if not shard.mesh_axes_lacking(problem.signature.output):
        return shard.run(a, b, *others)
    dtype = shard.exchanged or exchange_dtype(problem.out_dtype)
    partial = shard.run(a, b, signature=problem.product, out_dtype=dtype, epilogue=Epilogue())
    total = shard.summed(partial, axes=problem.product.output)
    # XLA merges the exchanges of terms that are added, but not if they are widened first.
    is_sum = isinstance(problem.epilogue, Elementwise) and problem.epilogue.only_adds
    if not (is_sum and {x.dtype.name for x in others} | {problem.out_dtype} == {dtype}):
        total = total.astype(accumulator_dtype(dtype))
    return reference.apply_epilogue(problem, total, *others)


_MATMUL = Operation(
    name="matmul",
    problem_type=MatmulProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=_per_shard,
    is_dot=True,
    scatters=True,
    defers=True,
    summed_in=reference.product_dtype,
)
_LINEAR = dataclasses.replace(_MATMUL, name="linear", problem_type=LinearProblem)
matmul_p = define(_MATMUL, jvp=bilinear_jvp, transpose=by_swapping())
linear_p = define(_LINEAR, jvp=_linear_jvp)
