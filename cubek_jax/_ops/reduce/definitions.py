"""Each reduction is defined here by an identity, a way to combine and a way to finish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._kernels.common import exponentials, tile_ops
from cubek_jax._kernels.common.exponentials import Broadcast, Reduce
from cubek_jax._kernels.common.tile_ops import State


def lowest(dtype: Any) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min)
    if dtype == jnp.bool_:
        return False
    has_infinity = np.isinf(np.array(-np.inf).astype(dtype))  # Some 8-bit floats have none.
    return -np.inf if has_infinity else float(jnp.finfo(dtype).min)


def highest(dtype: Any) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).max)
    return True if dtype == jnp.bool_ else -lowest(dtype)


@dataclass(frozen=True)
class Reduction:
    """Defines a reduction whose state is one value. `plain` computes it in plain JAX."""

    identity: Callable[[Any], float]  # It maps a dtype to the element that changes nothing.
    op: Callable[[jax.Array, jax.Array], jax.Array]
    op_along: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    prepare: Callable[[jax.Array, Any], jax.Array] = lambda x, dtype: x.astype(dtype)
    finish: Callable[[jax.Array, Any], jax.Array] = lambda total, count: total

    extras: ClassVar[tuple[str, ...]] = ()  # Any further state has these dtypes, and starts at 0.

    def start(self, x: jax.Array, index: Callable[[], jax.Array]) -> State:
        return [x]

    def combine(self, earlier: State, later: State) -> State:
        return [self.op(earlier[0], later[0])]

    def along(self, state: State, reduce: Reduce, broadcast: Broadcast) -> State:
        """Applies `combine` along an axis."""
        return [reduce(self.op_along, state[0])]

    def partial(self, state: State) -> State:
        """Returns what a pass writes, which the next pass reads as its elements."""
        return state


class _Position(Reduction):
    """Defines argmax or argmin, which tracks a value and its index. The first NaN or extreme wins.

    If nothing beats the identity, every element equals it, and position 0 is right.
    """

    extras = ("int32",)

    def start(self, x: jax.Array, index: Callable[[], jax.Array]) -> State:
        return [x, index()]

    def combine(self, earlier: State, later: State) -> State:
        best = self.op(earlier[0], later[0])
        return [best, tile_ops.select(_reaches(earlier[0], best), earlier[1], later[1])]

    def along(self, state: State, reduce: Reduce, broadcast: Broadcast) -> State:
        values, indices = state
        best = reduce(self.op_along, values)
        never = lax.full_like(indices, highest(indices.dtype))
        winners = tile_ops.select(_reaches(values, broadcast(best)), indices, never)
        return [best, reduce(lax.reduce_min, winners)]


class _LogSumExp(Reduction):
    extras = ("float32",)

    def start(self, x: jax.Array, index: Callable[[], jax.Array]) -> State:
        return [x, lax.full(x.shape, 1, x.dtype)]

    def combine(self, earlier: State, later: State) -> State:
        return exponentials.merge(earlier, later)

    def along(self, state: State, reduce: Reduce, broadcast: Broadcast) -> State:
        return exponentials.merge_along(state, reduce, broadcast)

    def partial(self, state: State) -> State:
        return [state[0] + lax.log(state[1])]


def _reaches(x: jax.Array, extreme: jax.Array) -> jax.Array:
    """Marks where `x` equals the extreme, counting NaN as equal to NaN."""
    is_equal = x == extreme
    return is_equal | (x != x) if jnp.issubdtype(x.dtype, jnp.floating) else is_equal


def _logsumexp(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Computes logsumexp, with clamps because XLA may compute `x` twice and round it two ways."""
    if jnp.iscomplexobj(x):
        return jax.nn.logsumexp(x, axes)
    row_max = x.max(axes, keepdims=True, initial=-jnp.inf)
    gaps = jnp.minimum(exponentials.gap(x, jnp.broadcast_to(row_max, x.shape)), 0)
    return row_max.squeeze(axes) + jnp.log(jnp.maximum(jnp.exp(gaps).sum(axes), 1))


def _average(total: jax.Array, count: Any) -> jax.Array:
    return total / (float(count) if isinstance(count, int) else count)


def _magnitude(x: jax.Array, dtype: Any) -> jax.Array:
    """Returns `abs(x)` in `dtype`. As in `jnp.abs`, the lowest signed integer stays as it is."""
    wide = x.astype(dtype)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        return tile_ops.mask(jnp.abs(wide), wide == lowest(x.dtype), lowest(x.dtype))
    return jnp.abs(wide) if jnp.issubdtype(x.dtype, jnp.floating) else wide


def _truth(x: jax.Array, dtype: Any) -> jax.Array:
    wide = x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else dtype)
    return (wide != 0).astype(dtype)


_LARGEST = lax.max, lax.reduce_max
_SMALLEST = lax.min, lax.reduce_min

REDUCTIONS = {
    "sum": Reduction(lambda dtype: 0, lax.add, lax.reduce_sum, lax.reduce_sum),
    "mean": Reduction(lambda dtype: 0, lax.add, lax.reduce_sum, lax.reduce_sum, finish=_average),
    "prod": Reduction(lambda dtype: 1, lax.mul, lax.reduce_prod, lax.reduce_prod),
    "max": Reduction(lowest, *_LARGEST, lax.reduce_max),
    "min": Reduction(highest, *_SMALLEST, lax.reduce_min),
    "max_abs": Reduction(lowest, *_LARGEST, lax.reduce_max, prepare=_magnitude),
    "any": Reduction(lambda dtype: 0, *_LARGEST, lax.reduce_or, prepare=_truth),
    "all": Reduction(lambda dtype: 1, *_SMALLEST, lax.reduce_and, prepare=_truth),
    "argmax": _Position(lowest, *_LARGEST, lambda x, axes: jnp.argmax(x, *axes)),
    "argmin": _Position(highest, *_SMALLEST, lambda x, axes: jnp.argmin(x, *axes)),
    "logsumexp": _LogSumExp(lambda dtype: -np.inf, *_LARGEST, _logsumexp),
}
