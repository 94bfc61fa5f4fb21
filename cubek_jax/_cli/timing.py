"""Times a case's contenders on the same random inputs."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._cli import worker
from cubek_jax._cli.runs import WITHOUT_AUTOTUNING
from cubek_jax._ops.cases import MOSAIC, OURS, XLA, BenchCase
from cubek_jax._tuning.timers import (
    Timer,
    device_timer,
    host_timer,
    input_set_count,
    nbytes,
    random_like,
)

_ROUNDS = 5
_RUNS_PER_ROUND = 4

DEVICE_TIME = "device time (CUPTI)"

type Entries = list[tuple[str, Any]]  # Each tuning of each contender, under the contender's name.


class Contest:
    """Making one compiles the Mosaic kernels, and leaves the GPU alone. `measure` needs it."""

    def __init__(self, case: BenchCase) -> None:
        self._case, self._left_out = case, dict[str, str]()
        self._compiled: Entries = []
        self._lowered: Entries = []
        for name, tunings in case.contenders.items():
            for function in tunings:
                with self._excusing(name):
                    self._prepare(name, jax.jit(function).lower(*case.inputs))
        draw = jax.jit(functools.partial(_input_set, case.inputs))
        self._draw = draw.lower(0).compile(WITHOUT_AUTOTUNING)
        self._description = _description(case)

    def _prepare(self, name: str, lowered: Any) -> None:
        if name in (OURS, MOSAIC):
            options = self._case.compiler_options | WITHOUT_AUTOTUNING
            self._compiled.append((name, lowered.compile(options)))
        else:  # XLA's autotuner times its candidates, and picks badly on a GPU that others use.
            self._lowered.append((name, lowered))

    def measure(self, timer: Timer = device_timer) -> dict[str, Any]:
        """Each contender's seconds, how they were taken, the work done, and our blueprints."""
        case, compiled = self._case, self._compiled + self._autotuned()
        input_sets = jax.block_until_ready([*map(self._draw, range(input_set_count(case.inputs)))])
        entries = self._runnable(compiled, input_sets[0])
        try:
            seconds, method = _median_seconds(entries, input_sets, timer), DEVICE_TIME
        except (RuntimeError, SystemError) as error:
            seconds = _median_seconds(entries, input_sets, host_timer)
            method = f"host clock (CUPTI failed: {error})"
        peaks = {
            name: peak_bytes(case, each.memory_analysis().temp_size_in_bytes)
            for name, each in entries
            if case.reports_memory
        }
        row = {"seconds": seconds, "timer": method, "left_out": self._left_out, "peak_bytes": peaks}
        return row | self._description

    def _autotuned(self) -> Entries:
        options, entries = self._case.compiler_options, []
        with ThreadPoolExecutor() as pool:
            builds = [(name, pool.submit(each.compile, options)) for name, each in self._lowered]
        for name, build in builds:
            with self._excusing(name):
                entries.append((name, build.result()))
        return entries

    def _runnable(self, compiled: Entries, inputs: Sequence[jax.Array]) -> Entries:
        entries = []
        for name, each in compiled:
            # A library's first run loads it, which may take longer than a run is given.
            is_library = name not in (OURS, MOSAIC)
            deadline = contextlib.nullcontext() if is_library else worker.running(name)
            with self._excusing(name), deadline:
                jax.block_until_ready(each(*inputs))
                entries.append((name, each))
        return entries

    @contextlib.contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        """A peer may refuse a case or run out of memory. It is then left out, with its reason."""
        try:
            yield
        except Exception as error:
            if name == OURS or OURS not in self._case.contenders:
                raise
            self._left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]


def peak_bytes(case: BenchCase, temporary_bytes: int) -> int:
    """For one call: its inputs, its results, and what the compiler sets aside for it."""
    return temporary_bytes + _moved_bytes(case)


def _moved_bytes(case: BenchCase) -> int:
    return nbytes((case.inputs, jax.eval_shape(case.contenders[XLA][0], *case.inputs)))


def _description(case: BenchCase) -> dict[str, Any]:
    ours = case.contenders.get(OURS, ())
    return {
        "work": case.flops or case.nbytes or _moved_bytes(case),
        "unit": "flop/s" if case.flops else "byte/s",
        "blueprints": [str(x.blueprint) for f in ours for x in ck.explain(f, *case.inputs).plans],
    }


def _median_seconds(entries: Entries, input_sets: Sequence[Any], timer: Timer) -> dict[str, float]:
    """Contenders take turns in each round, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in entries]
    for _ in range(_ROUNDS):
        for (name, compiled), own in zip(entries, samples, strict=True):
            with worker.running(name):
                own += timer(compiled, input_sets, _RUNS_PER_ROUND)
    fastest: dict[str, float] = {}
    for (name, _), own in zip(entries, samples, strict=True):
        seconds = statistics.median(own)
        fastest[name] = min(seconds, fastest.get(name, seconds))
    return fastest


def _input_set(inputs: Sequence[jax.ShapeDtypeStruct], seed: jax.Array) -> list[jax.Array]:
    return list(map(random_like, jax.random.split(jax.random.key(seed), len(inputs)), inputs))
