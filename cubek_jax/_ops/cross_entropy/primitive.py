"""This module defines the primitives of the fused cross-entropy and of its derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from cubek_jax._core import Signature
from cubek_jax._ops.cross_entropy import selector
from cubek_jax._ops.cross_entropy.problem import VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.cross_entropy.reference import merged_over, reference
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import Derivatives, no_tangent
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard, summed_over_shards


def _jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    results, signature = bind(primitive, *primals, **params), params["signature"]
    tokens = signature.output
    signature = Signature((*signature.inputs, tokens, tokens), tokens, (tokens,))
    fixed, moving = [*primals, *results[1:]], results[:2]
    changes = _DERIVATIVES.tangents(fixed, tangents[:2], moving, signature, params)
    return results, [*changes, no_tangent(results[2])]


def per_shard(shard: Shard[CrossEntropyProblem], *operands: jax.Array) -> list[jax.Array]:
    """Runs one shard. Vocabulary shards exchange three numbers per token, or dx in a gradient."""
    x, weight, labels, *others = with_local_labels(shard, *operands)
    if shard.problem.wrt or not (axes := shard.mesh_axes(VOCABULARY)):
        return summed_over_shards(shard, x, weight, labels, *others)
    return merged_over(axes, shard.run(x, weight, labels))


def with_local_labels(shard: Shard[Any], *operands: jax.Array) -> list[jax.Array]:
    x, weight, labels, *others = operands
    return [x, weight, jnp.maximum(labels, -1) - shard.start(VOCABULARY), *others]


_CROSS_ENTROPY = Operation(
    name="cross_entropy",
    problem_type=CrossEntropyProblem,
    selector=selector,
    reference=reference,
    per_shard=per_shard,
    multiple_results=True,
    saves_memory=lambda problem: True,
)
cross_entropy_p = define(_CROSS_ENTROPY, jvp=_jvp)
_DERIVATIVES = Derivatives(_CROSS_ENTROPY)
cross_entropy_gradient_p = _DERIVATIVES.gradient_p
