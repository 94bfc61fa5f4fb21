"""Serves the pool's calls in a worker process. Outside a worker, its messages are dropped."""

import contextlib
import enum
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import jax

_SLACK = 3  # A GPU that heats up, or is being profiled, runs slower than it did at first.


class Message(enum.Enum):
    COMPILES = enum.auto()
    RUNS = enum.auto()
    WANTS_GPU = enum.auto()
    LEAVES_GPU = enum.auto()
    RETIRES = enum.auto()
    RETURNED = enum.auto()
    RAISED = enum.auto()


_pool: Connection | None = None


def serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    global _pool
    _pool = pipe
    os.environ.update(environment)
    for name, parse in ("JAX_PLATFORMS", str), ("JAX_NUM_CPU_DEVICES", int):
        if name in environment:  # JAX read these when it was imported.
            jax.config.update(name.lower(), parse(environment[name]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and kills us.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError):
        while call := pipe.recv():
            _tell(Message.COMPILES)
            try:
                _tell(Message.RETURNED, call())
            except Exception as error:
                _tell(Message.RAISED, f"raised {type(error).__name__}: {error}")


@contextlib.contextmanager
def running(what: str, expected_seconds: float = 0) -> Iterator[None]:
    """Gives the block a kernel's short deadline, plus a few times its `expected_seconds`."""
    _tell(Message.RUNS, (what, _SLACK * expected_seconds))
    try:
        yield
    finally:
        _tell(Message.COMPILES)


@contextlib.contextmanager
def gpu_turn() -> Iterator[None]:
    """Waits, with no deadline, until this worker has the GPU to itself.

    After an exception the turn lasts until the process is gone, and its memory with it.
    """
    _tell(Message.WANTS_GPU)
    if _pool:
        _pool.recv()
    yield
    _tell(Message.LEAVES_GPU)


def retire() -> None:
    """Ends this process after its call. Any turn that it has lasts until then."""
    _tell(Message.RETIRES)


def _tell(message: Message, content: Any = None) -> None:
    if _pool:
        _pool.send((message, content))


def _end_with_parent() -> None:
    """A parent that is killed must not leave a hung kernel on the GPU."""
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)
