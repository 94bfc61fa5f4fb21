"""This module defines the primitives of the norms and of their derivatives."""

from typing import Any

from jax.extend.core import Primitive

from cubek_jax._ops.norm import selector
from cubek_jax._ops.norm.problem import NormProblem
from cubek_jax._ops.norm.reference import reference
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import Derivatives
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import summed_over_shards


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    results = bind(primitive, *primals, **params)
    return results, _DERIVATIVES.tangents(primals, tangents, results, params["signature"], params)


_NORM = Operation(
    name="norm",
    problem_type=NormProblem,
    selector=selector,
    reference=reference,
    per_shard=summed_over_shards,
    multiple_results=True,
    scatters=True,
    defers=True,
)
norm_p = define(_NORM, jvp=_jvp)
_DERIVATIVES = Derivatives(_NORM, why_xla=lambda *_: "XLA fuses a norm's tangent")
