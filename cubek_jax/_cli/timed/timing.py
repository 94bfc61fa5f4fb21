"""Times a case's contenders on the same random inputs."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

import cubek_jax as ck
from cubek_jax._cli.cases.case import MOSAIC, OURS, XLA, BenchCase
from cubek_jax._cli.pool import worker
from cubek_jax._cli.pool.runs import WITHOUT_AUTOTUNING
from cubek_jax._cli.timed import agreement
from cubek_jax._tuning.memory import nbytes, require_room, working_bytes
from cubek_jax._tuning.timers import Timer, device_timer, host_timer, input_set_count, random_like

_ROUNDS = 5
_RUNS_PER_ROUND = 4

DEVICE_TIME = "the GPU's busy time (CUPTI)"


class _Entry(NamedTuple):
    """One tuning of a contender, ready to be timed."""

    name: str
    compiled: Any
    input_sets: Sequence[Any]


class Contest:
    """Making one lowers the contenders, and leaves the GPU alone. `measure` needs it."""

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
        self._description = _description(case)

    def measure(self, timer: Timer = device_timer) -> dict[str, Any]:
        """Each contender's seconds, how they were taken, the work done, and our blueprints.

        Raises:
            TooLargeError: If ours does not fit in this GPU.
        """
        case, entries = self._case, self._runnable()
        try:
            seconds, method = _median_seconds(entries, timer), DEVICE_TIME
        except RuntimeError as error:
            seconds = _median_seconds(entries, host_timer)
            method = f"host clock (CUPTI failed: {error})"
        peaks = {
            name: peak_bytes(case, compiled.memory_analysis().temp_size_in_bytes)
            for name, compiled, _ in entries
            if case.reports_memory
        }
        notes = {"left_out": self._left_out, "differs": self._differs, "peak_bytes": peaks}
        return {"seconds": seconds, "timer": method} | notes | self._description

    def _runnable(self) -> list[_Entry]:
        """Each is run once, ours first, and the others' values are held against those."""
        case, count = self._case, input_set_count(self._case.inputs)
        held = count * nbytes(case.inputs)
        require_room(held - nbytes(case.inputs) + working_bytes(self._draw))
        require_room(held - nbytes(case.inputs) + _moved_bytes(case))
        builds, entries, ours = self._autotuned(), [], None
        input_sets = jax.block_until_ready([*map(self._draw, range(count))])
        for name, compiled in builds:
            with self._excusing(name):
                adapter = case.adapters.get(name)
                held += count * nbytes(case.inputs_of(name)) if adapter else 0
                require_room(held + working_bytes(compiled))
                own = [adapter.inputs(*x) for x in input_sets] if adapter else input_sets
                values = self._first_values(entry := _Entry(name, compiled, own))
                entries.append(entry)
                if name == OURS:
                    ours = values
                elif ours and name not in case.unlike:
                    self._compare(name, values, ours)
        return entries

    def _autotuned(self) -> list[tuple[str, Any]]:
        """Ours too, for what we leave to XLA. The autotuner picks badly on a GPU in use."""
        options, compiled = self._case.compiler_options, []
        with ThreadPoolExecutor() as pool:
            builds = [(name, pool.submit(each.compile, options)) for name, each in self._lowered]
        for name, build in builds:
            with self._excusing(name):
                compiled.append((name, build.result()))
        return compiled

    def _first_values(self, entry: _Entry) -> agreement.Sample:
        # A library's first run loads it, which may take longer than a run is given.
        is_library = entry.name not in (OURS, MOSAIC)
        with contextlib.nullcontext() if is_library else worker.running(entry.name):
            results = jax.block_until_ready(entry.compiled(*entry.input_sets[0]))
        adapter = self._case.adapters.get(entry.name)
        return agreement.sample(adapter.results(results) if adapter else results)

    def _compare(self, name: str, theirs: agreement.Sample, ours: agreement.Sample) -> None:
        if (difference := agreement.difference(theirs, ours)) > agreement.MOST_DIFFERENCE:
            self._differs[name] = difference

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


def _median_seconds(entries: Sequence[_Entry], timer: Timer) -> dict[str, float]:
    """Contenders take turns in each round, so that a drifting clock favours none."""
    samples: list[list[float]] = [[] for _ in entries]
    for _ in range(_ROUNDS):
        for (name, compiled, input_sets), own in zip(entries, samples, strict=True):
            watch = functools.partial(worker.running, name)
            own += timer(compiled, input_sets, _RUNS_PER_ROUND, watch)
    fastest: dict[str, float] = {}
    for (name, *_), own in zip(entries, samples, strict=True):
        seconds = statistics.median(own)
        fastest[name] = min(seconds, fastest.get(name, seconds))
    return fastest


def _input_set(case: BenchCase, seed: jax.Array) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(case.inputs))
    drawn = list(map(random_like, keys, case.inputs))
    return case.adjusted(*drawn) if case.adjusted else drawn
