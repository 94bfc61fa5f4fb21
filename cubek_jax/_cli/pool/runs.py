"""What `check` and `bench` share: cases on every core, saved as they end, within a budget."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cubek_jax._cli import output
from cubek_jax._cli.pool import journal
from cubek_jax._cli.pool.isolation import CallFailedError, Pool
from cubek_jax._cli.pool.journal import Journal, Row

GPU_RUN_SECONDS = 10.0
COMPILE_SECONDS = 300.0
MAX_JOBS = 16  # Each worker's CUDA context takes some of the GPU's memory.
UNFINISHED = 3

# JAX would otherwise reserve three quarters of the GPU in each worker.
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# XLA's autotuner runs kernels, so only a compile without it can do without a turn on the GPU.
# Nothing that is timed may be compiled this way.
WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command line's flags, under their names."""

    only: str = ""
    timeout: float | None = None
    compile_timeout: float | None = None
    budget: float = math.inf
    jobs: int | None = None
    results: Path | None = None
    resume: bool = False
    large: bool = False

    @property
    def compile_seconds(self) -> float:
        return self.compile_timeout or max(COMPILE_SECONDS, self.timeout or 0)

    def run_seconds(self, *, on_gpu: bool) -> float:
        """A large case may take hours in the emulator, which itself reports one that never ends."""
        on_cpu = math.inf if self.large else COMPILE_SECONDS
        return self.timeout or (GPU_RUN_SECONDS if on_gpu else on_cpu)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Run:
    """One use of a command. Its budget counts from here, and its work is done `with run.pool`."""

    def __init__(
        self,
        command: str,
        options: Options,
        *,
        cases: int,
        max_jobs: int = MAX_JOBS,
        environment: Mapping[str, str] = ON_DEMAND,
    ) -> None:
        self._options, self._until = options, time.monotonic() + options.budget
        self._path = options.results or journal.default_path(command)
        self.jobs = min(options.jobs or min(cores(), max_jobs), cases)
        self.pool = Pool(self.jobs, options.compile_seconds, environment)
        self.not_run: list[str] = []

    def rows(
        self, calls: Mapping[str, Callable[[], dict[str, Any]]], mode: str, *, on_gpu: bool
    ) -> Iterator[Row]:
        """Any that a resumed run finds saved, then the others as they end.

        `mode` says what is done with the cases. A result of another mode is never reused.
        """
        saved = Journal(self._path, {"mode": mode} | self.pool.call(journal.setup))
        earlier = saved.earlier_rows() if self._options.resume else {}
        names = [name for name in calls if name not in earlier]
        self.not_run = list(names)
        if self._options.resume:
            output.console(stderr=True).print(
                f"{self._path} has {len(calls) - len(names)} of the {len(calls)} results "
                "for this code, JAX and device."
            )
        yield from (earlier[name] for name in calls if name in earlier)
        run_seconds = self._options.run_seconds(on_gpu=on_gpu)
        for number, outcome in self.pool.run([calls[x] for x in names], run_seconds, self._until):
            fields = {"error": str(outcome)} if isinstance(outcome, CallFailedError) else outcome
            saved.add(row := {"name": names[number]} | fields)
            self.not_run.remove(names[number])
            yield row

    def finish(self, *, has_failures: bool) -> int:
        """Says where the results are and what is left, and gives the exit code."""
        console = output.console()
        console.print(f"The results are in {self._path}.", soft_wrap=True)
        if self.not_run:
            console.print(f"The budget ran out with {len(self.not_run)} left; --resume runs them.")
        return 1 if has_failures else UNFINISHED if self.not_run else 0
