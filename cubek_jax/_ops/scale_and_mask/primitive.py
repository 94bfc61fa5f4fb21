"""This module defines `scale_and_mask`, which is bilinear in x and the scale where not masked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._core import Signature
from cubek_jax._ops.reduce.primitive import bind_and_sum
from cubek_jax._ops.scale_and_mask import reference, selector
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import by_swapping, product_rule
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard

_ZERO = (0.0).hex()


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    terms = product_rule(primitive, primals, tangents, **params | {"fill": _ZERO})
    return bind(primitive, *primals, **params), functools.reduce(jnp.add, terms)


def _transposed(primitive: Primitive, at: int, *operands: Any, **params: Any) -> Any:
    """Binds the transpose, with the cotangent in the place of x even for the scale's gradient."""
    *inputs, out = params["signature"].arrays
    order = at, 1 - at, *range(2, len(operands))
    params |= {"signature": Signature(tuple(inputs[n] for n in order), out), "fill": _ZERO}
    return bind_and_sum(primitive, *(operands[n] for n in order), axes=inputs[at], **params)


def _per_shard(shard: Shard[ScaleAndMaskProblem], *operands: jax.Array) -> jax.Array:
    shard, local = shard.with_local_mask(operands)
    return shard.run(*local)


scale_and_mask_p = define(
    Operation(
        name="scale_and_mask",
        problem_type=ScaleAndMaskProblem,
        selector=selector,
        reference=reference.reference,
        per_shard=_per_shard,
    ),
    jvp=_jvp,
    transpose=by_swapping(_transposed),
)
