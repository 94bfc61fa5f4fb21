"""This module defines the routed matmuls: a plain one, a pair, and the gated one."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from cubek_jax._core import Signature
from cubek_jax._ops.mixture_of_experts.routed import selector
from cubek_jax._ops.mixture_of_experts.routed.problem import (
    TOKENS,
    RoutedGateProblem,
    RoutedPairProblem,
    RoutedProblem,
)
from cubek_jax._ops.mixture_of_experts.routed.reference import ScaledGate, reference
from cubek_jax._ops.ragged_dot.primitive import keeping_matrices, transposed
from cubek_jax._runtime.define import bind, define
from cubek_jax._runtime.derivatives import (
    bilinear_jvp,
    by_swapping,
    inherited_by,
    no_tangent,
    tangent_of,
)
from cubek_jax._runtime.frontend.arguments import broadcast
from cubek_jax._runtime.lowering import warn_once
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Split
from cubek_jax._runtime.sharding.shard import Shard, summed_over_shards

# These are positions among the operands. The last is the gate's scales, or a pair's second A.
_ROUTES, _UP, _LAST = range(2, 6), 6, 7


def _choose_split(problem: RoutedProblem, specs: Any, *others: Any) -> Split:
    """XLA asks only if the layer saw no mesh, since it otherwise splits itself."""
    if any(map(any, specs)):
        warn_once(
            "cubek_jax runs mixture_of_experts with every token on every device, because it saw "
            "no mesh while it was traced; call it under jax.set_mesh"
        )
    return keeping_matrices(problem, specs, *others)


_PLAIN: Operation[Any, Any, Any] = Operation(
    name="experts_matmul",
    problem_type=RoutedProblem,
    selector=selector,
    reference=reference,
    per_shard=summed_over_shards,
    choose_split=_choose_split,
    saves_memory=lambda problem: True,  # Every GPU runs it, as XLA would loop over the experts.
)
routed_matmul_p = define(_PLAIN, jvp=bilinear_jvp, transpose=by_swapping(transposed))


def _product(operands: Any, a: int, b: int, signature: Signature, params: Any) -> jax.Array:
    """Binds the plain matmul on two of a call's operands, with the axes of that call's result."""
    numbers = a, b, *_ROUTES
    inputs, axes = tuple(signature.inputs[n] for n in numbers), signature.output
    own = Signature(inputs, "".join(c for c in axes if c in "".join(inputs)))
    product = bind(routed_matmul_p, *(operands[n] for n in numbers), signature=own, **params)
    pairs = zip(signature.inputs, operands, strict=True)
    sizes = {c: n for letters, x in pairs for c, n in zip(letters, jnp.shape(x), strict=True)}
    return broadcast(product, own.output, axes, tuple(map(sizes.__getitem__, axes)))


def _inherited(params: dict[str, Any]) -> dict[str, Any]:
    shared = {name: params[name] for name in ("precision", "placement", "out_dtype")}
    return shared | {"strategy": inherited_by(routed_matmul_p, params)}


def _pair_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    signature = params["signature"]

    def apart(*operands: jax.Array) -> list[jax.Array]:
        pairs = (0, 1), (_LAST if TOKENS in signature.output else 0, _UP)
        first, second = (_product(operands, *x, signature, _inherited(params)) for x in pairs)
        return [first + second] if TOKENS in signature.output else [first, second]

    return bind(primitive, *primals, **params), tangent_of(apart, primals, tangents)


def _pair_transpose(primitive: Primitive, cotangents: Any, *operands: Any, **params: Any) -> Any:
    """Transposes a pair in its tokens or its rows. Its matrices are never the linear operands."""
    signature, linear = params["signature"], (0, _LAST)[: len(operands) - _UP]
    (first, *second), fixed = map(ad.instantiate_zeros, cotangents), slice(1, _LAST)
    inputs = signature.output, *signature.inputs[fixed], *signature.further_outputs
    axes, *further = (signature.inputs[at] for at in linear)
    params["signature"] = Signature(inputs, axes, tuple(further))
    results = bind(primitive, first, *operands[fixed], *second, **params)
    found = dict(zip(linear, results, strict=True))
    return [found[at] if ad.is_undefined_primal(x) else None for at, x in enumerate(operands)]


def _per_shard(shard: Shard[RoutedProblem], *operands: jax.Array) -> list[jax.Array]:
    """Runs one shard, which gives zeros for the rows of other shards' experts."""
    return lax.psum(shard.run(*operands), shard.mesh_axes_lacking(shard.problem.signature.output))


_PAIR = dataclasses.replace(
    _PLAIN,
    name="experts_pair",
    problem_type=RoutedPairProblem,
    per_shard=_per_shard,
    multiple_results=True,
)
# Its transpose makes the tokens' gradient in one kernel, and so stores their rows only once.
_pair_p = define(_PAIR, jvp=_pair_jvp, transpose=_pair_transpose)


def _gate_jvp(primitive: Primitive, primals: Any, tangents: Any, **params: Any) -> Any:
    signature, axes = params["signature"], params["signature"].output
    saving = Signature(signature.inputs, axes, (axes, axes))
    out, *products = results = bind(primitive, *primals, **params | {"signature": saving})
    terms: list[list[jax.Array]] = [[], []]
    if type(tangents[0]) is not ad.Zero:
        inputs = signature.inputs[:_LAST]
        own = "".join(c for c in axes if c in "".join(inputs))
        options = _inherited(params) | {"signature": Signature(inputs, own, (own,))}
        pair = bind(_pair_p, tangents[0], *primals[1:_LAST], **options)
        terms = [[broadcast(x, own, axes, out.shape)] for x in pair]
    for each, at in zip(terms, (1, _UP), strict=True):
        if type(tangents[at]) is not ad.Zero:
            operands = *primals[:at], tangents[at], *primals[at + 1 :]
            each.append(_product(operands, 0, at, signature, _inherited(params)))
    changes = [functools.reduce(jnp.add, each) if each else no_tangent(out) for each in terms]

    def gate(gate: jax.Array, up: jax.Array, scales: jax.Array) -> jax.Array:
        scales = broadcast(scales, signature.inputs[_LAST], axes, out.shape)
        wide = (x.astype(scales.dtype) for x in (gate, up))
        return ScaledGate(params["activation"], False).plain(*wide, scales)[0].astype(out.dtype)

    # Without the checkpoint, the backward pass would keep the gate's every step, in f32.
    through_gate = jax.checkpoint(functools.partial(tangent_of, gate), prevent_cse=False)
    d_out = through_gate([*products, primals[_LAST]], [*changes, tangents[_LAST]])
    count = len(signature.outputs)
    return results[:count], [d_out, *changes][:count]


routed_gate_p = define(
    dataclasses.replace(_PAIR, name="experts_gate", problem_type=RoutedGateProblem), jvp=_gate_jvp
)
