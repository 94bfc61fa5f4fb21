"""The primitive of a matmul with a quantised weight. It is linear in x."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._arch import SM90
from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._ops.matmul.quantised import reference
from cubek_jax._ops.matmul.quantised.problem import QuantisedProblem
from cubek_jax._ops.matmul.quantised.sm90 import selector
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.shard import summed_over_shards


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (x, weight, scale), (dx, d_weight, d_scale) = primals, tangents
    problem = _QUANTISED.problem(primals, **params)
    dense = params | {"signature": problem.widened.signature, "strategy": Inferred()}

    # Widened again in the backward pass, so that the only residuals are the operands.
    @jax.checkpoint
    def through_weight(x: jax.Array, *factors: jax.Array) -> jax.Array:
        return bind(matmul_p, *reference.widened(problem, x, *factors), **dense)

    terms = [] if type(dx) is ad.Zero else [bind(quantised_p, dx, weight, scale, **params)]
    pairs = (
        pair for pair in ((d_weight, scale), (weight, d_scale)) if ad.Zero not in map(type, pair)
    )
    first, *others = *terms, *(through_weight(x, *pair) for pair in pairs)
    return bind(quantised_p, *primals, **params), sum(others, first)


def _transpose(cotangent: Any, x: Any, *others: jax.Array, **params: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None] * 3
    (own, *inputs, out), dtype = params["signature"].arrays, x.aval.dtype
    params |= {"signature": Signature((out, *inputs), own), "out_dtype": dtype.name}
    params["strategy"] = Inferred()
    # Or XLA could keep the forward pass's wide copy of the weight for this one.
    operands = jax.lax.optimization_barrier((cotangent.astype(dtype), *others))
    return [bind(quantised_p, *operands, **params), None, None]


_QUANTISED = Operation(
    name="quantised_matmul",
    problem_type=QuantisedProblem,
    hints_type=MatmulHints,
    blueprint_type=MatmulBlueprint,
    selectors={SM90.name: selector},
    reference=reference.reference,
    per_shard=summed_over_shards,
)
quantised_p: Primitive = define(_QUANTISED, jvp=_jvp, transpose=_transpose)
