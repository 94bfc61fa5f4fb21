"""Defines a call that JAX can transpose in its linear operands, though its steps cannot be.

Attention is linear in its values. But the logsumexp comes from the same primitive, so JAX takes
whatever is computed from that to depend on the values too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from cubek_jax._compat.sharding import as_in_shard_map

transposable_p = core.Primitive("cubek_transposable")


def transposable(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls `function`, which must close over no traced array."""
    return transposable_p.bind(*arrays, jaxpr=jax.make_jaxpr(function)(*arrays))


def _run(*arrays: jax.Array, jaxpr: Any) -> jax.Array:
    # An empty row's logsumexp is -inf, which is no fault of the caller's.
    with as_in_shard_map(jaxpr.in_avals), jax.debug_infs(False):
        return core.jaxpr_as_fun(jaxpr)(*arrays)[0]


def _function_of(moving: Sequence[int], arrays: Sequence[Any], jaxpr: Any) -> Callable[..., Any]:
    def function(*moved: jax.Array) -> jax.Array:
        operands = dict(enumerate(arrays)) | dict(zip(moving, moved, strict=True))
        return _run(*operands.values(), jaxpr=jaxpr)

    return function


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any) -> tuple[jax.Array, jax.Array]:
    moving = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero]
    function = _function_of(moving, primals, jaxpr)
    return jax.jvp(function, [primals[at] for at in moving], [tangents[at] for at in moving])


def _transpose(cotangent: Any, *operands: Any, jaxpr: Any) -> list[jax.Array | None]:
    """A linear function's transpose is its gradient at any point, such as zero."""
    moving = [at for at, x in enumerate(operands) if ad.is_undefined_primal(x)]
    zeros = (ad.instantiate_zeros(ad.Zero(operands[at].aval)) for at in moving)
    _, pullback = jax.vjp(_function_of(moving, operands, jaxpr), *zeros)
    gradients = dict(zip(moving, pullback(ad.instantiate_zeros(cotangent)), strict=True))
    return [gradients.get(at) for at in range(len(operands))]


def _batch(axis_data: Any, arrays: Any, positions: Any, *, jaxpr: Any) -> tuple[jax.Array, Any]:
    if all(x is None for x in positions):
        return transposable_p.bind(*arrays, jaxpr=jaxpr), None
    function = _function_of(range(len(arrays)), arrays, jaxpr)
    mapped = jax.vmap(function, tuple(positions), spmd_axis_name=axis_data.spmd_name)
    return transposable(mapped, *arrays), 0


transposable_p.def_impl(_run)
transposable_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])
ad.primitive_jvps[transposable_p] = _jvp
ad.primitive_transposes[transposable_p] = _transpose
batching.fancy_primitive_batchers[transposable_p] = _batch
mlir.register_lowering(transposable_p, mlir.lower_fun(_run, multiple_results=False))
