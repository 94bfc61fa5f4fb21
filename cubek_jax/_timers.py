"""Clocks for a compiled function, and inputs to time it on."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from cubek_jax._plan.arithmetic import ceil_div

_ROTATION_BYTES = 256 * 2**20  # Several times L2, so that no input is still cached on its turn.
_MAX_INPUT_SETS = 16

# Runs a compiled function on its argument a number of times, and gives each run's seconds.
type Timer = Callable[[Any, Any, int], Sequence[float]]


def device_timer(compiled: Any, argument: Any, runs: int) -> Sequence[float]:
    """The kernels' own time, as CUPTI records it."""
    _, milliseconds = profiler.Cupti(finalize=False).measure(compiled, iterations=runs)(argument)
    if not milliseconds:
        raise RuntimeError("CUPTI recorded no kernel")
    return [each / 1e3 for each in milliseconds]


def host_timer(compiled: Any, argument: Any, runs: int) -> Sequence[float]:
    """For where CUPTI does not work. The runs are queued together, to hide the launches."""
    jax.block_until_ready(compiled(argument))
    start = time.perf_counter()
    jax.block_until_ready([compiled(argument) for _ in range(runs)])
    return [(time.perf_counter() - start) / runs]


def nbytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def input_set_count(inputs: Any) -> int:
    return max(2, min(_MAX_INPUT_SETS, ceil_div(_ROTATION_BYTES, nbytes(inputs))))


def random_like(key: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    # Never zeros: tensor cores draw less power on them, and so run faster than on real data.
    if like.dtype == jnp.bool_:
        return jax.random.bernoulli(key, 0.75, like.shape)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jax.random.randint(key, like.shape, -128, 128).astype(like.dtype)
    return jax.random.normal(key, like.shape).astype(like.dtype)
