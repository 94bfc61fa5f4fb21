"""This module defines the primitives of the norms and of their derivatives."""

from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive

from cubek_jax._arch import Device
from cubek_jax._core import Inferred
from cubek_jax._ops.norm import selector
from cubek_jax._ops.norm.problem import FEATURES, NormProblem
from cubek_jax._ops.norm.reference import reference
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import Derivatives
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Split, choose_split
from cubek_jax._runtime.sharding.shard import Shard, summed_over_shards


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    results = bind(primitive, *primals, **params)
    return results, _DERIVATIVES.tangents(primals, tangents, results, params["signature"], params)


def _per_shard(shard: Shard[NormProblem], *operands: jax.Array) -> list[jax.Array]:
    if axes := shard.mesh_axes(FEATURES):
        problem = replace(shard.problem, feature_axes=axes)
        shard = replace(shard, problem=problem, strategy=Inferred())
    return summed_over_shards(shard, *operands)


def _split_for(problem: NormProblem, specs: Any, result_spec: Any, mesh_sizes: Any) -> Split:
    """Gathers a sharded scale or bias if the rows are whole, so that those keep their kernel."""
    rows = [() if 0 < n < len(problem.roles) else x for n, x in enumerate(specs)]
    is_divided = FEATURES in choose_split(problem.signature, rows)
    split = choose_split(problem.signature, specs, result_spec)
    return {c: axes for c, axes in split.items() if c != FEATURES or is_divided}


def _why_xla(problem: NormProblem, device: Device) -> str | None:
    return "the devices exchange each row's statistics" if problem.feature_axes else None


_NORM = Operation(
    name="norm",
    problem_type=NormProblem,
    selector=selector,
    reference=reference,
    per_shard=_per_shard,
    multiple_results=True,
    scatters=True,
    defers=True,
    choose_split=_split_for,
    why_xla=_why_xla,
)
norm_p = define(_NORM, jvp=_jvp)
_DERIVATIVES = Derivatives(_NORM, why_xla=lambda *_: "XLA fuses a norm's tangent")
