"""Runs calls in worker processes, and survives those that hang or crash."""

import contextlib
import math
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from cubek_jax._cli.pool import worker
from cubek_jax._cli.pool.worker import Message

_START_SECONDS = 300
_EXIT_SECONDS = 30


class CallFailedError(Exception):
    """A call raised, crashed its process or ran out of time."""

    @property
    def detail(self) -> str:
        """The message without its first words, which say how the call failed."""
        return str(self).partition(": ")[2]


class _Process:
    """What the pool knows of one worker."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs, environment), daemon=True)
        self.process.start()
        theirs.close()
        self.number: int | None = None  # Of the call that it has.
        self.is_ready = self.wants_gpu = self.has_gpu = self.retires = False
        self.allow(_START_SECONDS, "starting")

    def allow(self, seconds: float, doing: str) -> None:
        self.deadline = time.monotonic() + seconds
        self.if_late = f"hung: no answer in {seconds:g} s while {doing}"

    def send(self, content: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The next read reports the crash.
            self.pipe.send(content)

    def cause_of_death(self) -> str:
        self.process.join(_EXIT_SECONDS)
        code = self.process.exitcode or 0
        return f"crashed: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"


class Pool:
    """Each process serves call after call, and is replaced after any that fails.

    Even an exception ends it, because a CUDA error poisons the whole process. The parent never
    opens the GPU, so that killing a worker frees what it held. Calls must be picklable.
    """

    def __init__(self, size: int, compile_seconds: float, environment: Mapping[str, str]) -> None:
        self._size, self._compile_seconds, self._environment = size, compile_seconds, environment
        self._workers: list[_Process] = []

    def __enter__(self) -> Self:
        self._workers = [_Process(self._environment) for _ in range(self._size)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(*self._workers)

    def call[T](self, function: Callable[[], T], run_seconds: float = math.inf) -> T:
        ((_, outcome),) = self.run([function], run_seconds)
        if isinstance(outcome, CallFailedError):
            raise outcome
        return outcome

    def run[T](
        self, calls: Sequence[Callable[[], T]], run_seconds: float, until: float = math.inf
    ) -> Iterator[tuple[int, T | CallFailedError]]:
        """Each call's number and outcome, as it ends. Earlier calls go first, to the GPU too.

        Those that have not ended when `time.monotonic()` reaches `until` are dropped.
        """
        queue = deque(enumerate(calls))
        while time.monotonic() < until and (busy := self._assign(queue)):
            self._grant_gpu()
            pause = min(until, *(each.deadline for each in busy)) - time.monotonic()
            wait([each.pipe for each in busy], min(max(pause, 0), _START_SECONDS))
            for each in busy:
                yield from self._attend(each, run_seconds)
        self._stop(*(each for each in self._workers if each.number is not None))

    def _assign(self, queue: deque[tuple[int, Any]]) -> list[_Process]:
        """Gives calls to idle workers, and returns all that have one."""
        idle = deque(each for each in self._workers if each.number is None)
        while queue and (idle or len(self._workers) < self._size):
            if not idle:
                idle.append(_Process(self._environment))
                self._workers.append(idle[0])
            self._start(idle.popleft(), *queue.popleft())
        return [each for each in self._workers if each.number is not None]

    def _grant_gpu(self) -> None:
        waiting = [each for each in self._workers if each.wants_gpu]
        if waiting and not any(each.has_gpu for each in self._workers):
            first = min(waiting, key=lambda each: each.number or 0)
            first.wants_gpu, first.has_gpu = False, True
            first.allow(self._compile_seconds, "compiling")
            first.send(None)

    def _start(self, each: _Process, number: int, call: Any) -> None:
        each.number = number
        each.send(call)
        if each.is_ready:
            each.allow(self._compile_seconds, "compiling")

    def _attend(self, each: _Process, run_seconds: float) -> Iterator[tuple[int, Any]]:
        """Reads one message, or notices that it is late. Yields the outcome if the call is over."""
        try:
            if each.pipe.poll():
                message, content = each.pipe.recv()
            elif time.monotonic() >= each.deadline:
                message, content = Message.RAISED, each.if_late
            else:
                return
        except (EOFError, ConnectionError):
            message, content = Message.RAISED, each.cause_of_death()
        if message not in (Message.RETURNED, Message.RAISED):
            self._note(each, message, content, run_seconds)
            return
        number, each.number = each.number, None
        assert number is not None
        if message is Message.RAISED or each.retires:
            self._stop(each)
        yield number, CallFailedError(content) if message is Message.RAISED else content

    def _note(self, each: _Process, message: Message, content: Any, run_seconds: float) -> None:
        each.allow(self._compile_seconds, "compiling")
        match message:
            case Message.READY:
                each.is_ready = True
            case Message.RUNS:
                what, more_seconds = content
                each.allow(run_seconds + more_seconds, f"running {what}")
            case Message.WANTS_GPU:
                each.wants_gpu, each.deadline = True, math.inf
            case Message.LEAVES_GPU:
                each.has_gpu = each.retires
            case Message.RETIRES:
                each.retires = True

    def _stop(self, *ending: _Process) -> None:
        for each in ending:
            each.process.kill()
        for each in ending:
            each.process.join(_EXIT_SECONDS)
            each.pipe.close()
            self._workers.remove(each)
