"""This module defines the primitives of the norms and of their derivatives."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import Primitive

from cubek_jax._kernels.rows.blueprint import ReduceBlueprint, ReduceHints
from cubek_jax._ops.norm import selector
from cubek_jax._ops.norm.problem import NormProblem
from cubek_jax._ops.norm.reference import reference
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import Derivatives
from cubek_jax._runtime.operation import Operation, XlaRoutine
from cubek_jax._runtime.sharding.shard import summed_over_shards


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    results = bind(norm_p, *primals, **params)
    return results, _DERIVATIVES.tangents(primals, tangents, results, params["signature"], params)


_NORM = Operation(
    name="norm",
    problem_type=NormProblem,
    hints_type=ReduceHints,
    blueprint_type=ReduceBlueprint,
    selector=selector,
    reference=reference,
    per_shard=summed_over_shards,
    multiple_results=True,
)
norm_p: Primitive = define(_NORM, jvp=_jvp)
_DERIVATIVES = Derivatives(
    tangent=dataclasses.replace(
        _NORM,
        name="norm_tangent",
        xla_routine=XlaRoutine(lambda *_: "XLA fuses a norm's tangent", reference),
    ),
    gradient=dataclasses.replace(_NORM, name="norm_gradient"),
)
