"""The matmul's primitive. It is bilinear, and its transposes are matmuls of the same arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from cubek_jax._ops.matmul import blueprint, kernel, reference, selector
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._plan.signature import Signature
from cubek_jax._plan.strategy import Inferred
from cubek_jax._primitive.define import bind, define
from cubek_jax._primitive.operation import Operation


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (a, b), (da, db) = primals, tangents
    terms = [
        bind(matmul_p, *factors, **params)
        for factors in ((da, b), (a, db))
        if ad.Zero not in map(type, factors)
    ]
    return bind(matmul_p, a, b, **params), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Any, a: Any, b: Any, *, signature: Signature, **params: Any
) -> list[jax.Array | None]:
    """Only the signature changes, so the kernel reads the other operand in place."""
    if type(cotangent) is ad.Zero:
        return [None, None]
    lhs, rhs, out = signature.arrays

    def product(linear: Any, signature: Signature, *operands: jax.Array) -> jax.Array:
        changed = {"out_dtype": linear.aval.dtype.name, "strategy": Inferred()}
        return bind(matmul_p, *operands, signature=signature, **params | changed)

    if ad.is_undefined_primal(a):
        return [product(a, Signature((out, rhs), lhs), cotangent, b), None]
    return [None, product(b, Signature((lhs, out), rhs), a, cotangent)]


matmul_p = define(
    Operation(
        name="matmul",
        problem_type=MatmulProblem,
        hints_type=blueprint.MatmulHints,
        blueprint_type=blueprint.MatmulBlueprint,
        infer=selector.infer,
        validate=blueprint.validate,
        estimate=selector.estimate,
        kernel=kernel.run,
        reference=reference.reference,
    ),
    jvp=_jvp,
    transpose=_transpose,
)
