"""Times a case's contenders on the same random inputs."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

import cubek_jax as ck
from cubek_jax._cli.bench_cases import OURS, XLA, BenchCase, Function
from cubek_jax._plan.arithmetic import ceil_div

_ROUNDS = 5
_RUNS_PER_ROUND = 4
_ROTATION_BYTES = 256 * 2**20  # Several times L2, so that no input is still cached on its turn.
_MAX_INPUT_SETS = 16

DEVICE_TIME = "device time (CUPTI)"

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


def rotating(function: Function) -> Callable[[Sequence[Any]], list[Any]]:
    return lambda input_sets: [function(*inputs) for inputs in input_sets]


def input_set_count(case: BenchCase) -> int:
    return max(2, min(_MAX_INPUT_SETS, ceil_div(_ROTATION_BYTES, nbytes(case.inputs))))


def measure(case: BenchCase, timer: Timer = device_timer) -> dict[str, Any]:
    """Each contender's seconds, how they were taken, the work done, and our blueprints."""
    input_sets = _input_sets(case)
    entries, left_out = _runnable(case, input_sets)
    try:
        seconds, method = _median_seconds(entries, input_sets, timer), DEVICE_TIME
    except (RuntimeError, SystemError) as error:
        seconds = _median_seconds(entries, input_sets, host_timer)
        method = f"host clock (CUPTI failed: {error})"
    result = jax.eval_shape(case.contenders[XLA][0], *case.inputs)
    plans = [
        plan for f in case.contenders.get(OURS, ()) for plan in ck.explain(f, *case.inputs).plans
    ]
    return {
        "seconds": seconds,
        "timer": method,
        "left_out": left_out,
        "peak_bytes": {
            name: peak_bytes(case, _temporary_bytes(case.contenders[name][0], input_sets[0]))
            for name in seconds
            if case.reports_memory
        },
        "work": case.flops or case.nbytes or nbytes((case.inputs, result)),
        "unit": "flop/s" if case.flops else "byte/s",
        "blueprints": [str(plan.blueprint) for plan in plans],
    }


def peak_bytes(case: BenchCase, temporary_bytes: int) -> int:
    """For one call: its inputs, its results, and what the compiler sets aside for it."""
    return temporary_bytes + nbytes(
        (case.inputs, jax.eval_shape(case.contenders[XLA][0], *case.inputs))
    )


def _temporary_bytes(function: Function, inputs: Sequence[jax.Array]) -> int:
    analysis: Any = jax.jit(function).lower(*inputs).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _runnable(
    case: BenchCase, input_sets: Sequence[Any]
) -> tuple[list[tuple[str, Any]], dict[str, str]]:
    """A peer may refuse a case or run out of memory. It is then left out, with its reason."""
    entries, left_out = [], {}
    for name, tunings in case.contenders.items():
        for function in tunings:
            try:
                lowered = jax.jit(rotating(function)).lower(input_sets)
                compiled = lowered.compile(case.compiler_options)
                jax.block_until_ready(compiled(input_sets))
            except Exception as error:
                if name == OURS or OURS not in case.contenders:
                    raise
                left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            else:
                entries.append((name, compiled))
    return entries, left_out


def _median_seconds(
    entries: Sequence[tuple[str, Any]], input_sets: Sequence[Any], timer: Timer
) -> dict[str, float]:
    """Contenders take turns in each round, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in entries]
    for _ in range(_ROUNDS):
        for (_, compiled), own in zip(entries, samples, strict=True):
            own += timer(compiled, input_sets, _RUNS_PER_ROUND)
    fastest: dict[str, float] = {}
    for (name, _), own in zip(entries, samples, strict=True):
        seconds = statistics.median(own) / len(input_sets)
        fastest[name] = min(seconds, fastest.get(name, seconds))
    return fastest


def _input_sets(case: BenchCase) -> list[list[jax.Array]]:
    keys = jax.random.split(jax.random.key(0), (input_set_count(case), len(case.inputs)))
    return [list(map(_random, row, case.inputs)) for row in keys]


def _random(key: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    # Never zeros: tensor cores draw less power on them, and so run faster than on real data.
    if like.dtype == jnp.bool_:
        return jax.random.bernoulli(key, 0.75, like.shape)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jax.random.randint(key, like.shape, -128, 128).astype(like.dtype)
    return jax.random.normal(key, like.shape).astype(like.dtype)
