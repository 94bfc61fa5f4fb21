"""The reductions' primitive."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from cubek_jax._ops.reduce import blueprint, kernel, reference, selector
from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._ops.reduce.problem import ReduceProblem
from cubek_jax._plan.signature import Signature
from cubek_jax._plan.strategy import Inferred
from cubek_jax._primitive.arguments import accumulator_dtype
from cubek_jax._primitive.define import bind, define
from cubek_jax._primitive.operation import Operation


def sum_to(x: jax.Array, axes: str, kept: str, dtype: Any, implementation: str) -> jax.Array:
    """The sum over the letters that `kept` lacks, for use in derivative rules."""
    return bind(
        reduce_p,
        x,
        signature=Signature((axes,), kept),
        out_dtype=jnp.dtype(dtype).name,
        strategy=Inferred(),
        implementation=implementation,
        reduction="sum",
    )


def _spread(result: jax.Array, signature: Signature, shape: tuple[int, ...]) -> jax.Array:
    """Repeats a result along the reduced axes. XLA fuses that into whatever reads it."""
    return lax.broadcast_in_dim(
        result, shape, [signature.inputs[0].index(c) for c in signature.output]
    )


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    (x,), (dx,) = primals, tangents
    result = bind(reduce_p, x, **params)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if params["reduction"] != "max":
        return result, bind(reduce_p, dx, **params)
    signature, wide = params["signature"], accumulator_dtype(x.dtype)
    loses = x < _spread(result, signature, x.shape)
    total, ties = (
        sum_to(term, signature.inputs[0], signature.output, wide, params["implementation"])
        for term in (lax.select(loses, lax.full_like(x, 0), dx), ~loses)
    )
    # Ties share the gradient. That of a NaN is NaN, as in JAX.
    return result, (total / jnp.where(jnp.isnan(result), jnp.nan, ties)).astype(result.dtype)


def _transpose(
    cotangent: Any, x: Any, *, signature: Signature, reduction: str, **_: Any
) -> list[jax.Array | None]:
    if type(cotangent) is ad.Zero:
        return [None]
    sizes = zip(signature.inputs[0], x.aval.shape, strict=True)
    count = math.prod(size for c, size in sizes if c not in signature.output)
    share = REDUCTIONS[reduction].finish(
        cotangent.astype(accumulator_dtype(cotangent.dtype)), count
    )
    return [_spread(share.astype(x.aval.dtype), signature, x.aval.shape)]


reduce_p = define(
    Operation(
        name="reduce",
        problem_type=ReduceProblem,
        hints_type=blueprint.ReduceHints,
        blueprint_type=blueprint.ReduceBlueprint,
        infer=selector.infer,
        validate=blueprint.validate,
        estimate=selector.estimate,
        kernel=kernel.run,
        reference=reference.reference,
    ),
    jvp=_jvp,
    transpose=_transpose,
)
