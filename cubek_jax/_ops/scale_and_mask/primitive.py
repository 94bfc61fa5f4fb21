"""The masked scale's primitive. Where visible it is bilinear in x and the scale."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from cubek_jax._core.signature import Signature
from cubek_jax._core.strategy import Inferred
from cubek_jax._ops.reduce.primitive import sum_to
from cubek_jax._ops.scale_and_mask import blueprint, kernel, reference, selector
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem
from cubek_jax._runtime.arguments import accumulator_dtype
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.shard import Shard

_ZERO = (0.0).hex()


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (x, scale, *keep), (dx, dscale, *_) = primals, tangents
    linear = params | {"fill": _ZERO}
    terms = [
        bind(scale_and_mask_p, *factors, *keep, **linear)
        for factors in ((dx, scale), (x, dscale))
        if ad.Zero not in map(type, factors)
    ]
    return bind(scale_and_mask_p, *primals, **params), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Any, *operands: Any, signature: Signature, **params: Any
) -> list[jax.Array | None]:
    results: list[jax.Array | None] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    linear = 0 if ad.is_undefined_primal(operands[0]) else 1
    others = [i for i in range(len(operands)) if i != linear]
    axes, dtype = signature.inputs[linear], operands[linear].aval.dtype
    is_shared = len(axes) < len(signature.output)
    # Products that are still to be summed are partial results, and so at least f32.
    product_dtype = accumulator_dtype(cotangent.dtype) if is_shared else dtype
    product_axes = signature.output if is_shared else axes
    product = bind(
        scale_and_mask_p,
        cotangent,
        *(operands[i] for i in others),
        signature=Signature(
            (signature.output, *(signature.inputs[i] for i in others)), product_axes
        ),
        **params | {"out_dtype": product_dtype.name, "fill": _ZERO, "strategy": Inferred()},
    )
    if is_shared:
        product = sum_to(product, product_axes, axes, dtype, params["placement"])
    results[linear] = product
    return results


def _per_shard(shard: Shard[ScaleAndMaskProblem], *operands: jax.Array) -> jax.Array:
    shard, local = shard.with_local_mask(operands)
    return shard.run(*local)


scale_and_mask_p = define(
    Operation(
        name="scale_and_mask",
        problem_type=ScaleAndMaskProblem,
        hints_type=blueprint.ScaleAndMaskHints,
        blueprint_type=blueprint.ScaleAndMaskBlueprint,
        infer=selector.infer,
        validate=blueprint.validate,
        estimate=selector.estimate,
        kernel=kernel.run,
        reference=reference.reference,
        per_shard=_per_shard,
    ),
    jvp=_jvp,
    transpose=_transpose,
)
