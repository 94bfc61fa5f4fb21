"""What JAX keeps to itself about types, precisions and the insides of jaxprs."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src.lax import lax

# Named one by one, since the inside of some others, such as a Pallas kernel, must stay as it is.
CONTAINERS = {
    *("jit", "closed_call", "eval_jaxpr", "scan", "while", "cond", "remat2", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "remat_opt"),
}
RULES_THAT_GIVE_A_JAXPR = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"


def resolve_precision(precision: Any) -> Any:
    """A pair of `Precision`s or a dot algorithm, with `jax.default_matmul_precision` applied."""
    return lax.canonicalize_precision(precision) or (lax.Precision.DEFAULT,) * 2


def make_weak(x: jax.Array) -> jax.Array:
    return lax._convert_element_type(x, x.dtype, weak_type=True)


def has_constraints(call: Any) -> bool:
    """Whether an inner `jit` asks for a sharding or a layout, so that it is more than its body."""
    shardings = (x for name in ("in", "out") for x in call.params.get(f"{name}_shardings", ()))
    layouts = (x for name in ("in", "out") for x in call.params.get(f"{name}_layouts", ()))
    return any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts)


def may_inline(arrays: Sequence[Any]) -> bool:
    """Before 0.12, an eager gradient runs an inlined `jit`'s backward pass one step at a time."""
    if jax.__version_info__ >= (0, 12):
        return True
    tracers = [x for x in arrays if isinstance(x, jax.core.Tracer)]
    return not tracers or any(x.to_concrete_value() is None for x in tracers)


def bind_again(primitive: Any, inputs: Sequence[Any], params: dict[str, Any]) -> Any:
    """Binds with the parameters that an equation holds."""
    return primitive.bind(*inputs, **primitive.get_bind_params(params))
