"""The primitives of cross-entropy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._ops.cross_entropy import selector
from cubek_jax._ops.cross_entropy.problem import VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.cross_entropy.reference import reference
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import Derivatives
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.shard import Shard, from_every_shard, summed_over_shards


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    results, signature = bind(cross_entropy_p, *primals, **params), params["signature"]
    signature = dataclasses.replace(signature, inputs=(*signature.inputs, signature.output))
    fixed = [*primals, results[0]]
    return results, _DERIVATIVES.tangents(fixed, tangents[:2], results, signature, params)


def _per_shard(shard: Shard[CrossEntropyProblem], *operands: jax.Array) -> list[jax.Array]:
    """Shards of the vocabulary exchange each token's two numbers, and in a gradient dx."""
    x, weight, labels, *others = operands
    labels = jnp.maximum(labels, -1) - shard.start(VOCABULARY)
    if shard.problem.wrt or not (axes := shard.mesh_axes(VOCABULARY)):
        return summed_over_shards(shard, x, weight, labels, *others)
    every = from_every_shard(jnp.stack(shard.run(x, weight, labels)), axes)
    return [jax.nn.logsumexp(every[:, 0], 0), every[:, 1].sum(0)]


_CROSS_ENTROPY = Operation(
    name="cross_entropy",
    problem_type=CrossEntropyProblem,
    hints_type=MatmulHints,
    blueprint_type=MatmulBlueprint,
    selector=selector,
    reference=reference,
    per_shard=_per_shard,
    multiple_results=True,
    saves_memory=lambda problem: True,
)
cross_entropy_p: Primitive = define(_CROSS_ENTROPY, jvp=_jvp)
_DERIVATIVES = Derivatives(
    tangent=dataclasses.replace(_CROSS_ENTROPY, name="cross_entropy_tangent"),
    gradient=dataclasses.replace(_CROSS_ENTROPY, name="cross_entropy_gradient"),
)
cross_entropy_gradient_p = _DERIVATIVES.gradient_p
