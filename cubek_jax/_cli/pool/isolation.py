"""Runs calls in worker processes, and survives those that hang or crash."""

import contextlib
import math
import multiprocessing
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from cubek_jax._cli.pool import worker
from cubek_jax._cli.pool.worker import Message

_START_SECONDS = 300
_EXIT_SECONDS = 30


class CallFailedError(Exception):
    """A call raised, crashed its process or ran out of time."""


class _Process:
    def __init__(self, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(theirs, environment), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, content: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The next read reports the crash.
            self.pipe.send(content)

    def receive(self, seconds: float, doing: str, closed: Connection) -> tuple[Message, Any]:
        """Waits for the worker's next message, and gives up early if the pool is `closed`."""
        if wait([self.pipe, closed], None if seconds == math.inf else seconds) != [self.pipe]:
            raise CallFailedError(f"hung: no answer in {seconds:g} s while {doing}")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(_EXIT_SECONDS)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise CallFailedError(f"crashed: {cause}") from None

    def stop(self) -> None:
        self.process.kill()
        self.process.join(_EXIT_SECONDS)
        self.pipe.close()


class Pool:
    """Each process serves call after call, watched by a thread, and is replaced if one fails.

    Even an exception ends it, because a CUDA error poisons the whole process. The parent never
    opens the GPU, so that killing a worker frees what it held. Calls must be picklable.
    """

    def __init__(self, size: int, compile_seconds: float, environment: Mapping[str, str]) -> None:
        self._size, self._compile_seconds, self._environment = size, compile_seconds, environment
        self._threads, self._idle = ThreadPoolExecutor(size), queue.SimpleQueue[_Process]()
        self._gpu, self._wanting_gpu = threading.Condition(), set[int]()

    def __enter__(self) -> Self:
        self._closed, self._closer = multiprocessing.Pipe(duplex=False)
        for _ in range(self._size):
            self._idle.put(_Process(self._environment))
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._closer.close()  # This wakes every thread, and each stops its process.
        self._threads.shutdown()
        while not self._idle.empty():
            self._idle.get().stop()

    def call[T](self, function: Callable[[], T], run_seconds: float = math.inf) -> T:
        return self._watch(0, function, run_seconds)

    def run[T](
        self, calls: Sequence[Callable[[], T]], run_seconds: float, until: float = math.inf
    ) -> Iterator[tuple[int, T | CallFailedError]]:
        """Yields each call's number and outcome as it ends, until `time.monotonic()` is `until`."""
        numbers = {
            self._threads.submit(self._watch, n, f, run_seconds): n for n, f in enumerate(calls)
        }
        left = None if until == math.inf else until - time.monotonic()
        with contextlib.suppress(TimeoutError):
            for future in as_completed(numbers, left):
                try:
                    yield numbers[future], future.result()
                except CallFailedError as error:
                    yield numbers[future], error

    def _watch[T](self, number: int, call: Callable[[], T], run_seconds: float) -> T:
        try:
            each = self._idle.get_nowait()
        except queue.Empty:
            each = _Process(self._environment)
        # A process that ends keeps its turn on the GPU until it is gone, and its memory with it.
        with contextlib.ExitStack() as turn, contextlib.ExitStack() as ending:
            ending.callback(each.stop)
            each.send(call)
            seconds, doing, retires = float(_START_SECONDS), "starting", False
            while True:
                message, content = each.receive(seconds, doing, self._closed)
                seconds, doing = self._compile_seconds, "compiling"
                match message:
                    case Message.RUNS:
                        seconds, doing = run_seconds + content[1], f"running {content[0]}"
                    case Message.WANTS_GPU:
                        turn.enter_context(self._gpu_turn(number))
                        each.send(None)
                    case Message.LEAVES_GPU if not retires:
                        turn.close()
                    case Message.RETIRES:
                        retires = True
                    case Message.RAISED:
                        raise CallFailedError(content)
                    case Message.RETURNED:
                        if not retires:
                            ending.pop_all()
                            self._idle.put(each)
                        return content

    @contextlib.contextmanager
    def _gpu_turn(self, number: int) -> Iterator[None]:
        """Gives the GPU to one call at a time, and to the earliest of those that wait."""
        self._wanting_gpu.add(number)
        with self._gpu:
            self._gpu.wait_for(lambda: number == min(self._wanting_gpu.copy()))
            self._wanting_gpu.remove(number)
            self._gpu.notify_all()
            yield
