"""Times a case's contenders on the same random inputs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._cli.cases.case import MOSAIC, OURS, BenchCase
from cubek_jax._cli.pool import worker
from cubek_jax._cli.pool.runs import WITHOUT_AUTOTUNING
from cubek_jax._cli.timed import agreement
from cubek_jax._tuning.memory import nbytes, require_room, working_bytes
from cubek_jax._tuning.timers import Program, input_set_count, median_seconds, random_like

_ROUNDS = 5
_RUNS_PER_ROUND = 4

DEVICE_TIME = "the GPU's busy time (CUPTI)"


class Contest:
    """Lowers a case's contenders without the GPU, so that only `measure` needs a turn on it."""

    def __init__(self, case: BenchCase) -> None:
        self._case, self._left_out, self._differs = case, dict[str, str](), dict[str, float]()
        self._lowered: list[tuple[str, Any]] = []
        for name in sorted(case.contenders, key=lambda name: name != OURS):
            for function in case.contenders[name]:
                with self._excusing(name):
                    self._lowered.append((name, jax.jit(function).lower(*case.inputs_of(name))))
        self._draw = (
            jax.jit(functools.partial(_input_set, case)).lower(0).compile(WITHOUT_AUTOTUNING)
        )
        ours = case.contenders.get(OURS, ())
        plans = [plan for f in ours for plan in ck.explain(f, *case.inputs).plans]
        self._description = {
            "work": case.flops or case.nbytes or case.held_bytes,
            "unit": "flop/s" if case.flops else "byte/s",
            "blueprints": [str(plan.blueprint) for plan in plans],
        }

    def measure(self) -> dict[str, Any]:
        """Returns the case's row of results. Raises `TooLargeError` if ours does not fit."""
        case, programs, fastest, peaks = self._case, self._runnable(), dict[str, float](), {}
        medians, error = median_seconds([x for _, x in programs], _ROUNDS, _RUNS_PER_ROUND)
        for (name, (compiled, *_)), seconds in zip(programs, medians, strict=True):
            fastest[name] = min(seconds, fastest.get(name, seconds))
            if case.reports_memory:
                peaks[name] = case.held_bytes + compiled.memory_analysis().temp_size_in_bytes
        method = f"host clock (CUPTI failed: {error})" if error else DEVICE_TIME
        notes = {"left_out": self._left_out, "differs": self._differs, "peak_bytes": peaks}
        return {"seconds": fastest, "timer": method} | notes | self._description

    def _runnable(self) -> list[tuple[str, Program]]:
        """Compiles each contender and runs it once, and compares each peer's values with ours."""
        case, count = self._case, input_set_count(self._case.inputs)
        held = count * nbytes(case.inputs)
        require_room(held - nbytes(case.inputs) + working_bytes(self._draw))
        require_room(held - nbytes(case.inputs) + case.held_bytes)
        # This needs the GPU to itself, because XLA's autotuner picks badly on one that is in use.
        with ThreadPoolExecutor() as pool:
            builds = [(n, pool.submit(x.compile, case.compiler_options)) for n, x in self._lowered]
        input_sets = jax.block_until_ready([*map(self._draw, range(count))])
        programs, ours = list[tuple[str, Program]](), None
        for name, build in builds:
            with self._excusing(name):
                adapter, compiled = case.adapters.get(name), build.result()
                held += count * nbytes(case.inputs_of(name)) if adapter else 0
                require_room(held + working_bytes(compiled))
                own = [adapter.inputs(*x) for x in input_sets] if adapter else input_sets
                values = self._first_values(name, compiled, own[0])
                programs.append((name, (compiled, own, functools.partial(worker.running, name))))
                if name == OURS:
                    ours = values
                elif ours and name not in case.unlike:
                    difference = agreement.difference(values, ours)
                    if difference > agreement.MOST_DIFFERENCE:
                        self._differs[name] = difference
        return programs

    def _first_values(self, name: str, compiled: Any, inputs: Sequence[Any]) -> agreement.Sample:
        # A library's first run loads it, which may take longer than a run is given.
        with worker.running(name) if name in (OURS, MOSAIC) else contextlib.nullcontext():
            results = jax.block_until_ready(compiled(*inputs))
        adapter = self._case.adapters.get(name)
        return agreement.sample(adapter.results(results) if adapter else results)

    @contextlib.contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        """A peer may refuse a case or run out of memory. It is then left out, with its reason."""
        try:
            yield
        except Exception as error:
            if name == OURS or OURS not in self._case.contenders:
                raise
            self._left_out[name] = f"{type(error).__name__}: {error}".splitlines()[0]


def _input_set(case: BenchCase, seed: jax.Array) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(case.inputs))
    drawn = list(map(random_like, keys, case.inputs))
    return case.adjusted(*drawn) if case.adjusted else drawn
