"""Defines `ck.autotune`, and the `ck.Tuning` that it returns."""

import contextlib
import contextvars
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from cubek_jax import _explain
from cubek_jax._arch import described
from cubek_jax._core import AutotuneLevel
from cubek_jax._runtime import implementation
from cubek_jax._runtime.target import Target, local_gpu, target_of
from cubek_jax._runtime.tuning_keys import Entry, Table
from cubek_jax._tuning import storage
from cubek_jax._tuning.search import Search

_entered: contextvars.ContextVar[tuple[contextlib.ExitStack, ...]] = contextvars.ContextVar(
    "entered", default=()
)


@dataclass(repr=False, unsafe_hash=True)
class Tuning:
    """Holds the fastest blueprints that `ck.autotune` found, and XLA's times. `Tuning()` is empty.

    Calls that are traced inside `with tuning:` use them unless forced, and `jit` traces again for
    another tuning. `a | b` merges two, and `b` wins where they differ. `len` counts tuned calls.
    """

    _table: Table = field(default=Table(), init=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote.

        Raises:
            TuningFileError: If the file is damaged, of another kind, too new or over 64 MB.
        """
        return cls._of(storage.load(Path(path)).entries)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, and replaces any file at `path` in one step."""
        storage.save(self._table, Path(path))

    @classmethod
    def _of(cls, entries: Iterable[Entry]) -> Self:
        tuning = cls()
        tuning._table = Table.of(entries)
        return tuning

    def __enter__(self) -> Self:
        stack = contextlib.ExitStack()
        stack.enter_context(implementation.tuned(self._table))
        _entered.set((*_entered.get(), stack))
        return self

    def __exit__(self, *_: object) -> None:
        *outer, stack = _entered.get()
        _entered.set(tuple(outer))
        stack.close()

    def __or__(self, other: "Tuning") -> "Tuning":
        if not isinstance(other, Tuning):
            return NotImplemented
        return self._of([*self._table.entries, *other._table.entries])

    def __len__(self) -> int:
        return len(self._table.entries)

    def __repr__(self) -> str:
        return f"<Tuning of {len(self)} calls>"


def autotune(
    fn: Callable[..., Any],
    *args: Any,
    budget_seconds: float = 60.0,
    level: AutotuneLevel = AutotuneLevel.BALANCED,
    progress: bool = True,
) -> Tuning:
    """Times the candidate blueprints of each of our operations in `fn`, on the local GPU.

    Plain XLA is a candidate too, unless the call has hints or its kernel saves memory.

    `fn` is only traced. Its kernels run alone, on random inputs, and a candidate counts only if it
    gives the values of the selector's choice. With no such GPU this warns, and the result is empty.
    With several processes all must call it; the first does the timing, and all get its result.

    Args:
        fn: A function of arrays. Any `jax.grad` in it is tuned too.
        *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
        budget_seconds: No further call or blueprint is tried after this long. Compiling counts.
        level: How coarsely sizes are bucketed. A call's `ReduceHints` bring their own.
        progress: Whether to show a progress bar.
    """
    if not isinstance(level, AutotuneLevel):
        raise TypeError(f"level must be one of {list(AutotuneLevel)}, got {level!r}")
    if not budget_seconds > 0:
        raise ValueError(f"budget_seconds must be positive, got {budget_seconds!r}")
    if not (gpu := local_gpu()):
        local = jax.local_devices()[0]
        need = f"needs a Hopper GPU, or another of NVIDIA's from Ampere on, not {local.device_kind}"
        why = f"cannot run kernels: {target_of(local).obstacle}" if described(local) else need
        warnings.warn(f"ck.autotune {why}; nothing was tuned", stacklevel=2)
        return Tuning()
    search = Search(device=target_of(gpu).device, level=level, budget_seconds=budget_seconds)
    return tune(search, fn, args, progress=progress)


def tune(
    search: Search, fn: Any, args: Any, *, progress: bool = False, keeps_losers: bool = False
) -> Tuning:
    from rich.console import Console  # At the top, these would slow every import of cubek_jax.
    from rich.progress import track

    calls = search.tunable(_explain.calls_of(fn, args, Target(search.device, assumes_tuning=True)))
    bar: Any = {"console": Console(stderr=True), "disable": not progress}
    entries: list[Entry] = []
    with jax.set_mesh(None):  # Candidates run on one device, whatever mesh `fn` was traced under.
        if jax.process_index() == 0:
            found = track(search.entries(calls), "Tuning", len(calls), **bar)
            entries = [each if keeps_losers else each._replace(candidates=()) for each in found]
        return Tuning._of(_of_first_process(Table.of(entries)).entries)


def _of_first_process(table: Table) -> Table:
    """Gives every process the first one's table, so that all compile the same program."""
    if jax.process_count() == 1:
        return table
    data = np.frombuffer(storage.encode(table), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    return storage.decode(np.asarray(shared, np.uint8).tobytes())
