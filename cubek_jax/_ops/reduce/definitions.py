"""What each reduction is: an identity, a way to combine, and a way to finish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclass(frozen=True)
class Reduction:
    identity: Callable[[Any], float]  # Of the accumulator's dtype.
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    along: Callable[[jax.Array, tuple[int, ...]], jax.Array]  # `combine`, along some axes.
    finish: Callable[[jax.Array, Any], jax.Array] = lambda total, count: total


def lowest(dtype: Any) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min)
    if dtype == jnp.bool_:
        return False
    has_infinity = np.isinf(np.array(-np.inf).astype(dtype))  # Some 8-bit floats have none.
    return -np.inf if has_infinity else float(jnp.finfo(dtype).min)


def _average(total: jax.Array, count: Any) -> jax.Array:
    return total / (float(count) if isinstance(count, int) else count)


REDUCTIONS = {
    "sum": Reduction(lambda dtype: 0, lax.add, lax.reduce_sum),
    "mean": Reduction(lambda dtype: 0, lax.add, lax.reduce_sum, _average),
    "max": Reduction(lowest, lax.max, lax.reduce_max),
}
