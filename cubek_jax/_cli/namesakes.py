"""The plain JAX function that one of our reductions is held against."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def namesake(op: str) -> Callable[..., jax.Array]:
    if op == "max_abs":
        return _max_abs
    return getattr(jax.nn if op in ("logsumexp", "softmax", "log_softmax") else jnp, op)


def _max_abs(x: jax.Array, axis: Any = None, **options: Any) -> jax.Array:
    return jnp.max(jnp.abs(x), axis, initial=0, **options)
