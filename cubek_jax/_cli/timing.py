"""Times a case's contenders on the same random inputs."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._cli.bench_cases import OURS, XLA, BenchCase, Function
from cubek_jax._timers import Timer, device_timer, host_timer, input_set_count, nbytes, random_like

_ROUNDS = 5
_RUNS_PER_ROUND = 4

DEVICE_TIME = "device time (CUPTI)"


def rotating(function: Function) -> Callable[[Sequence[Any]], list[Any]]:
    return lambda input_sets: [function(*inputs) for inputs in input_sets]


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

    @contextlib.contextmanager
    def excusing(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name == OURS or OURS not in case.contenders:
                raise
            left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]

    builds = []
    with ThreadPoolExecutor() as pool:  # Compiling takes longer than timing.
        for name, function in ((n, f) for n, each in case.contenders.items() for f in each):
            with excusing(name):
                lowered = jax.jit(rotating(function)).lower(input_sets)
                builds.append((name, pool.submit(lowered.compile, case.compiler_options)))
    for name, build in builds:
        with excusing(name):
            jax.block_until_ready(build.result()(input_sets))
            entries.append((name, build.result()))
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
    keys = jax.random.split(jax.random.key(0), (input_set_count(case.inputs), len(case.inputs)))
    return [list(map(random_like, row, case.inputs)) for row in keys]
