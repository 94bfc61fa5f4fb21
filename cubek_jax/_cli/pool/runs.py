"""Runs a command's cases on every core within a budget, and saves each result as it comes."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubek_jax._cli.output import UsageError, say
from cubek_jax._cli.pool import journal
from cubek_jax._cli.pool.isolation import CallFailedError, Pool
from cubek_jax._cli.pool.journal import Journal, Row

GPU_RUN_SECONDS = 10.0
COMPILE_SECONDS = 300.0
_MAX_JOBS = 16  # Each worker's CUDA context takes some of the GPU's memory.
_MAX_TIMING_JOBS = 4  # These keep the GPU busy, and leave the other cores to XLA's autotuner.
_UNFINISHED = 3

# JAX would otherwise reserve three quarters of the GPU in each worker.
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# A process that has opened a GPU assembles kernels for no other architecture.
WITHOUT_GPU = {"JAX_PLATFORMS": "cpu"}
# XLA's autotuner runs kernels, so only a compile without it can do without a turn on the GPU.
# Nothing that is timed may be compiled this way.
WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds the flags of `check`, `bench` and `tune`, which their `--help` describes."""

    only: str = ""
    timeout: float | None = None
    compile_timeout: float | None = None
    budget: float = math.inf
    jobs: int | None = None
    results: Path | None = None
    resume: bool = False
    large: bool = False
    device: str | None = None
    compile_only: bool = False
    json: Path | None = None
    report: Path | None = None
    file: Path = Path("tuning.json")
    keep_losers: bool = False
    replay: bool = False

    def chosen(self, names: Iterable[str], kind: str = "case") -> list[str]:
        if not (found := [name for name in names if self.only in name]):
            raise UsageError(f"No {kind} has {self.only!r} in its name.")
        return found

    @property
    def compile_seconds(self) -> float:
        return self.compile_timeout or max(COMPILE_SECONDS, self.timeout or 0)

    def run_seconds(self, *, on_gpu: bool) -> float:
        """A large case may take hours in the emulator, which itself reports one that never ends."""
        on_cpu = math.inf if self.large else COMPILE_SECONDS
        return self.timeout or (GPU_RUN_SECONDS if on_gpu else on_cpu)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Run(Pool):
    """Runs the cases of one command in a pool. The budget counts from when it is made."""

    def __init__(
        self, command: str, options: Options, cases: int, environment: Mapping[str, str] = ON_DEMAND
    ) -> None:
        self._options, self._until = options, time.monotonic() + options.budget
        folder = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
        self._path = options.results or Path(folder, f"cubek-jax-{command}.jsonl")
        most = _MAX_TIMING_JOBS if command == "bench" and not options.compile_only else _MAX_JOBS
        self.jobs, self._left = min(options.jobs or min(cores(), most), cases), 0
        super().__init__(self.jobs, options.compile_seconds, environment)

    def require[T](self, function: Callable[[], T], refusal: str = "{}") -> T:
        """Calls `function` in a worker. If that fails, its reason is printed inside `refusal`."""
        try:
            return self.call(function)
        except CallFailedError as error:
            raise UsageError(refusal.format(str(error).partition(": ")[2])) from None

    def rows(
        self, calls: Mapping[str, Callable[[], dict[str, Any]]], mode: str, *, on_gpu: bool
    ) -> Iterator[Row]:
        """Yields the rows that `--resume` finds saved, and then the others as they end.

        `mode` says what is done with the cases. A result of another mode is never reused.
        """
        saved = Journal(self._path, {"mode": mode} | self.call(journal.setup))
        earlier = saved.earlier_rows() if self._options.resume else {}
        names = [name for name in calls if name not in earlier]
        self._left = len(names)
        if self._options.resume:
            found = f"{self._path} has {len(calls) - len(names)} of the {len(calls)} results"
            say(f"{found} for this code, JAX and device.", stderr=True)
        yield from (earlier[name] for name in calls if name in earlier)
        run_seconds = self._options.run_seconds(on_gpu=on_gpu)
        for number, outcome in self.run([calls[x] for x in names], run_seconds, self._until):
            fields = {"error": str(outcome)} if isinstance(outcome, CallFailedError) else outcome
            saved.add(row := {"name": names[number]} | fields)
            self._left -= 1
            yield row

    def finish(self, *, has_failures: bool) -> int:
        """Says where the results are and what is left, and returns the exit code."""
        say(f"The results are in {self._path}.")
        if self._left:
            say(f"The budget ran out with {self._left} left; --resume runs them.")
        return 1 if has_failures else _UNFINISHED if self._left else 0
