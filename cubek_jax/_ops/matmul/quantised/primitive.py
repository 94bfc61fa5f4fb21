"""This module defines the matmul with a quantised weight, which is linear in x."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Signature
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._ops.matmul.quantised import reference, selector
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import by_swapping, inherited_by
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.sharding.partitioning import spread_of
from cubek_jax._runtime.sharding.shard import summed_over_shards


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    (x, weight, scale), (dx, d_weight, d_scale) = primals, tangents
    problem = _QUANTISED.problem(primals, **params)
    (own, weight_axes, scale_axes), out = problem.signature.inputs, problem.signature.output
    terms = [] if type(dx) is ad.Zero else [bind(primitive, dx, weight, scale, **params)]
    wide = accumulator_dtype(x.dtype)
    shared = params | {"strategy": inherited_by(primitive, params)}
    if x.dtype == jnp.float16:  # The sums below lack the scale, and could overflow as they travel.
        shared["placement"] = dataclasses.replace(params["placement"], exchanged=wide.name)

    # These are recomputed in the backward pass, so that the only residuals are the operands.
    @jax.checkpoint
    def through_weight(x: jax.Array, *factors: jax.Array) -> jax.Array:
        """Multiplies by the dequantised weight. Its gradient may overflow f16, so x is widened."""
        x = x.astype(wide) if x.dtype == jnp.float16 else x
        dense = shared | {"signature": problem.widened.signature}
        return bind(matmul_p, *reference.widened(problem, x, *factors), **dense)

    def unscaled(x: jax.Array, weight: jax.Array) -> jax.Array:
        axes = "".join(c for c in out if c in own + weight_axes)
        changes = {"signature": Signature((own, weight_axes, ""), axes), "out_dtype": wide.name}
        product = bind(primitive, x, weight, jnp.ones((), wide), **shared | changes)
        return broadcast(product, axes, out, problem.result.shape)

    def scaled(product: jax.Array, factor: jax.Array) -> jax.Array:
        factor = broadcast(factor.astype(wide), scale_axes, out, product.shape)
        return (product * factor).astype(problem.out_dtype)

    @jax.checkpoint
    def through_columns(x: jax.Array, weight: jax.Array, d_scale: jax.Array) -> jax.Array:
        return scaled(unscaled(x, weight), d_scale)

    if type(d_weight) is not ad.Zero:
        terms.append(through_weight(x, d_weight, scale))
    if type(d_scale) is not ad.Zero:
        is_by_columns = set(scale_axes) <= set(out)
        if is_by_columns and _may_exchange(x, out, params["placement"]):
            # The product is kept, as in plain JAX, since computing it again would send it again.
            product = unscaled(x, weight)
            return scaled(product, scale), sum(terms, scaled(product, d_scale))
        terms.append((through_columns if is_by_columns else through_weight)(x, weight, d_scale))
    return bind(primitive, *primals, **params), functools.reduce(jnp.add, terms)


def _may_exchange(x: jax.Array, out: str, placement: Placement) -> bool:
    """Says whether devices may share the sums of a product whose result has the axes `out`."""
    mesh = jax.typeof(x).sharding.mesh
    return spread_of(mesh, 1, placement).is_auto or any(c not in out for c, _ in placement.split)


def _transposed(primitive: Primitive, at: int, x: Any, *others: Any, **params: Any) -> Any:
    if at:
        raise NotImplementedError("linear with a weight_scale can be transposed only in x")
    # Without this barrier, XLA could keep the forward pass's dequantised weight in memory.
    operands = jax.lax.optimization_barrier((x.astype(params["out_dtype"]), *others))
    return bind(primitive, *operands, **params)


_QUANTISED = Operation(
    name="quantised_matmul",
    problem_type=QuantisedProblem,
    selector=selector,
    reference=reference.reference,
    per_shard=summed_over_shards,
    scatters=True,
    defers=True,
    summed_in=lambda problem: accumulator_dtype(problem.out_dtype),
    saves_memory=selector.always_unpacks,
)
quantised_p = define(_QUANTISED, jvp=_jvp, transpose=by_swapping(_transposed))
