"""Reads the details of JAX's own primitives, which may differ between its releases."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

# The jaxprs inside these primitives may be rewritten. Others, such as a Pallas kernel, must stay.
CONTAINERS = {
    *("jit", "closed_call", "eval_jaxpr", "scan", "while", "cond", "remat2", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "remat_opt"),
}
RULES_THAT_GIVE_A_JAXPR = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"


def resolve_precision(precision: Any) -> Any:
    """Returns the pair of `Precision`s, or the algorithm, that `lax.dot` would use here."""
    dot = functools.partial(lax.dot_general, dimension_numbers=(((), ()),) * 2, precision=precision)
    traced = jax.make_jaxpr(dot)(0.0, 0.0)
    return traced.eqns[-1].params["precision"] or (lax.Precision.DEFAULT,) * 2


def make_weak(x: jax.Array) -> jax.Array:
    if jax.typeof(x).weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def has_constraints(call: Any) -> bool:
    """Says whether an inner `jit` asks for a sharding or a layout, which inlining would lose."""
    shardings = (x for name in ("in", "out") for x in call.params.get(f"{name}_shardings", ()))
    layouts = (x for name in ("in", "out") for x in call.params.get(f"{name}_layouts", ()))
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts)


def may_inline(arrays: Sequence[Any]) -> bool:
    """Says whether to inline a `jit`. Before JAX 0.12, an eager gradient then runs op by op."""
    if jax.__version_info__ >= (0, 12):
        return True
    tracers = [x for x in arrays if isinstance(x, jax.core.Tracer)]
    return not tracers or any(x.to_concrete_value() is None for x in tracers)


def bind_again(primitive: Any, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Binds a primitive with `params` in the form in which an equation holds them."""
    return primitive.bind(*inputs, **primitive.get_bind_params(params))
