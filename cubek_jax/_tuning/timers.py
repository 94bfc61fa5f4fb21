"""Clocks for a compiled function, and inputs to time it on."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax._core import ceil_div

_ROTATION_BYTES = 256 * 2**20  # Several times L2, so that no input is still cached on its turn.
_MAX_INPUT_SETS = 16

# Passes a compiled function over sets of inputs, a number of times. Gives a call's seconds in each.
type Timer = Callable[[Any, Sequence[Any], int], Sequence[float]]


class _Pass(jax.stages.Wrapped):
    """Calls a compiled function on each set of inputs, and keeps no result, as they may be large.

    CUPTI's `measure` jits any callable of another class, and a compiled one refuses tracers.
    """

    lower: Any = None
    trace: Any = None

    def __init__(self, compiled: Any, input_sets: Sequence[Any]) -> None:
        self._compiled, self._input_sets = compiled, input_sets

    def __call__(self) -> None:
        *earlier, last = self._input_sets
        for inputs in earlier:
            self._compiled(*inputs)
        jax.block_until_ready(self._compiled(*last))  # A device runs calls in order.


def device_timer(compiled: Any, input_sets: Sequence[Any], runs: int) -> Sequence[float]:
    """The kernels' own time, as CUPTI records it."""
    from jax.experimental.mosaic.gpu import profiler  # Plain XLA must not depend on Mosaic.

    measure = profiler.Cupti(finalize=False).measure(_Pass(compiled, input_sets), iterations=runs)
    _, milliseconds = measure()
    if not np.all(milliseconds):
        raise RuntimeError("CUPTI recorded no kernel")
    return [float(each) / 1e3 / len(input_sets) for each in np.atleast_1d(milliseconds)]


def host_timer(compiled: Any, input_sets: Sequence[Any], runs: int) -> Sequence[float]:
    """For where CUPTI does not work. The runs are queued together, to hide the launches."""
    _Pass(compiled, input_sets)()
    start = time.perf_counter()
    _Pass(compiled, [*input_sets] * runs)()
    return [(time.perf_counter() - start) / runs / len(input_sets)]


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
