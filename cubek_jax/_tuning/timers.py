"""Times compiled functions, and draws inputs to time them on."""

import contextlib
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._core import ceil_div
from cubek_jax._tuning.memory import nbytes

_ROTATION_BYTES = 256 * 2**20  # This is several times L2, so no input is still in the cache.
_MAX_INPUT_SETS = 16
# XLA's profiler gives one of these to each kernel, copy and fill that the GPU ran.
_WORK = {"kernel_details", "memcpy_details", "Memset_details"}

# A watch guards a block against a hang, given the seconds that the block is expected to take.
type Watch = Callable[[float], contextlib.AbstractContextManager[Any]]
# A program is a compiled function, its sets of inputs, and its watch.
type Program = tuple[Any, Sequence[Any], Watch]


def median_seconds(
    programs: Sequence[Program], rounds: int, runs: int
) -> tuple[list[float], RuntimeError | None]:
    """Returns each program's time, and CUPTI's error if the host clock had to stand in for it.

    The programs take turns in each round, so that a drifting GPU clock favours none.
    """

    def medians(timer: Callable[..., Sequence[float]]) -> list[float]:
        times = [[timer(f, xs, runs, watch) for f, xs, watch in programs] for _ in range(rounds)]
        return [statistics.median(chain(*each)) for each in zip(*times, strict=True)]

    try:
        return medians(device_timer), None
    except RuntimeError as error:
        return medians(host_timer), error


def device_timer(compiled: Any, input_sets: Sequence[Any], runs: int, watch: Watch) -> list[float]:
    """Returns a call's seconds in each run over the inputs, as the GPU's busy time in CUPTI.

    XLA starts a kernel before the last has ended, so a sum of durations would count some twice.
    Mosaic's own profiler gives only durations, and so this reads XLA's.
    """
    expected = runs * _warm_up(compiled, input_sets, watch)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options), watch(expected):
            for _ in range(runs):
                _pass(compiled, input_sets)
        spans = sorted(x for path in Path(folder).rglob("*.xplane.pb") for x in _spans(path))
    count, odd = divmod(len(spans), runs)
    if odd or not count:
        raise RuntimeError(f"CUPTI recorded {len(spans) or 'no'} kernels in {runs} equal runs")
    by_run = (spans[start : start + count] for start in range(0, len(spans), count))
    return [_covered(each) / 1e9 / len(input_sets) for each in by_run]


def host_timer(compiled: Any, input_sets: Sequence[Any], runs: int, watch: Watch) -> list[float]:
    """Returns a call's mean seconds on the host clock. It queues all calls, to hide launches."""
    with watch(runs * _warm_up(compiled, input_sets, watch)):
        start = time.perf_counter()
        _pass(compiled, [*input_sets] * runs)
        return [(time.perf_counter() - start) / runs / len(input_sets)]


def _warm_up(compiled: Any, input_sets: Sequence[Any], watch: Watch) -> float:
    """Returns the seconds of one pass. Until that is known, each call is watched on its own."""
    start = time.perf_counter()
    for inputs in input_sets:
        with watch(0):
            _pass(compiled, [inputs])
    return time.perf_counter() - start


def _pass(compiled: Any, input_sets: Sequence[Any]) -> None:
    """Calls `compiled` on each set of inputs. It keeps no result, as they may be large."""
    *earlier, last = input_sets
    for inputs in earlier:
        compiled(*inputs)
    jax.block_until_ready(compiled(*last))  # A device runs calls in order.


def _spans(path: Path) -> list[tuple[float, float]]:
    """Returns when each kernel, copy and fill in a profile started and ended, in nanoseconds."""
    profile = jax.profiler.ProfileData.from_file(str(path))
    planes = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
    events = (event for plane in planes for line in plane.lines for event in line.events)
    # jaxlib warns about a type of its own when an event's stats are first read.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return [(x.start_ns, x.end_ns) for x in events if _WORK & {name for name, _ in x.stats}]


def _covered(spans: Sequence[tuple[float, float]]) -> float:
    """Returns the length of the union of some spans, which are sorted by their starts."""
    total, reached = 0.0, -math.inf
    for start, end in spans:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def input_set_count(inputs: Any) -> int:
    return max(2, min(_MAX_INPUT_SETS, ceil_div(_ROTATION_BYTES, nbytes(inputs))))


def random_like(key: jax.Array, like: jax.ShapeDtypeStruct, scale: float = 1) -> jax.Array:
    # Zeros would flatter the times: tensor cores draw less power on them, and so run faster.
    if like.dtype == jnp.bool_:
        return jax.random.bernoulli(key, 0.75, like.shape)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jax.random.randint(key, like.shape, -128, 128).astype(like.dtype)
    return (scale * jax.random.normal(key, like.shape)).astype(like.dtype)
