"""This module defines `ragged_dot`. Its transposes are the same primitive with other signatures."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Signature, inherited
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.ragged_dot import selector
from cubek_jax._ops.ragged_dot.problem import GROUPS, ROWS, RaggedProblem
from cubek_jax._ops.ragged_dot.reference import reference
from cubek_jax._runtime.define import bilinear_jvp, bind, define
from cubek_jax._runtime.derivatives import linear_in_one_operand
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard, summed_over_shards


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    return bilinear_jvp(ragged_dot_p, primals, tangents, **params)


@linear_in_one_operand
def _transpose(cotangent: Any, *operands: Any, **params: Any) -> jax.Array:
    (*inputs, out), linear = params["signature"].arrays, int(ad.is_undefined_primal(operands[1]))
    factors = [(operands[1 - linear], inputs[1 - linear]), (cotangent, out)]
    (a, lhs), (b, rhs) = sorted(factors, key=lambda factor: GROUPS in factor[1])
    params["signature"] = Signature((lhs, rhs, *inputs[2:]), inputs[linear])
    params["out_dtype"] = operands[linear].aval.dtype.name
    params["strategy"] = inherited(params["strategy"], MatmulHints)
    return bind(ragged_dot_p, a, b, *operands[2:], **params)


def _per_shard(shard: Shard[RaggedProblem], a: jax.Array, b: jax.Array, *bounds: jax.Array) -> Any:
    """If the groups are sharded, each shard gives zeros for the rows of the others' groups."""
    local = (jnp.clip(x - shard.start(ROWS), 0, shard.problem.sizes[ROWS]) for x in bounds)
    return summed_over_shards(shard, a, b, *local)


ragged_dot_p: Primitive = define(
    Operation(
        name="ragged_dot",
        problem_type=RaggedProblem,
        hints_type=MatmulHints,
        blueprint_type=MatmulBlueprint,
        selector=selector,
        reference=reference,
        per_shard=_per_shard,
        saves_memory=lambda problem: True,  # XLA makes a masked copy of the rows for every group.
    ),
    jvp=_jvp,
    transpose=_transpose,
)
