"""This module defines `scale_and_mask`, which is bilinear in x and the scale where not masked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.reduce.primitive import sum_to
from cubek_jax._ops.scale_and_mask import reference, selector
from cubek_jax._ops.scale_and_mask.blueprint import ScaleAndMaskBlueprint, ScaleAndMaskHints
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem
from cubek_jax._runtime.define import bind, define, product_rule
from cubek_jax._runtime.derivatives import linear_in_one_operand
from cubek_jax._runtime.frontend.arguments import accumulator_dtype
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard

_ZERO = (0.0).hex()


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    terms = product_rule(scale_and_mask_p, primals, tangents, **params | {"fill": _ZERO})
    return bind(scale_and_mask_p, *primals, **params), functools.reduce(jnp.add, terms)


@linear_in_one_operand
def _transpose(cotangent: Any, *operands: Any, signature: Signature, **params: Any) -> jax.Array:
    linear = 0 if ad.is_undefined_primal(operands[0]) else 1
    others = [i for i in range(len(operands)) if i != linear]
    axes, dtype = signature.inputs[linear], operands[linear].aval.dtype
    is_shared = len(axes) < len(signature.output)
    # Products that are still to be summed are partial results, and so at least f32.
    product_dtype = accumulator_dtype(cotangent.dtype) if is_shared else dtype
    product_axes = signature.output if is_shared else axes
    inputs = signature.output, *(signature.inputs[i] for i in others)
    params |= {"signature": Signature(inputs, product_axes), "out_dtype": product_dtype.name}
    params |= {"fill": _ZERO, "strategy": Inferred()}
    product = bind(scale_and_mask_p, cotangent, *(operands[i] for i in others), **params)
    return sum_to(product, product_axes, axes, dtype, params["placement"])


def _per_shard(shard: Shard[ScaleAndMaskProblem], *operands: jax.Array) -> jax.Array:
    shard, local = shard.with_local_mask(operands)
    return shard.run(*local)


scale_and_mask_p = define(
    Operation(
        name="scale_and_mask",
        problem_type=ScaleAndMaskProblem,
        hints_type=ScaleAndMaskHints,
        blueprint_type=ScaleAndMaskBlueprint,
        selector=selector,
        reference=reference.reference,
        per_shard=_per_shard,
    ),
    jvp=_jvp,
    transpose=_transpose,
)
