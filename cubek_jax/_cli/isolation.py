"""Runs calls in a worker process, and survives one that hangs or crashes."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

_START_SECONDS = 300


class CallFailedError(Exception):
    """A call raised, crashed its process or ran out of time."""

    @property
    def detail(self) -> str:
        """The message without its first words, which say how the call failed."""
        return str(self).partition(": ")[2]


class Worker:
    """One process serves call after call, and is replaced after any that fails.

    Even an exception ends it, because a CUDA error poisons the whole process.
    """

    def __init__(self) -> None:
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call[T](self, function: Callable[..., T], *args: Any, timeout: float = _START_SECONDS) -> T:
        """`function` and `args` must be picklable. Starting the process is not in `timeout`."""
        if self._process is None:
            self._start()
        self._pipe.send((function, args))
        return self._receive(timeout)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._receive(_START_SECONDS)

    def _receive(self, timeout: float) -> Any:
        try:
            if self._pipe.poll(timeout):
                failure, result = self._pipe.recv()
            else:
                failure = f"hung: no answer in {timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join(timeout)
            code = self._process.exitcode or 0
            failure = f"crashed: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
        if failure:
            self._stop()
            raise CallFailedError(failure)
        return result

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(_START_SECONDS)
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and kills us.
    pipe.send((None, None))
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, function(*args)))
        except Exception as error:
            pipe.send((f"raised {type(error).__name__}: {error}", None))
