"""Turns on Pallas's interpreter, with race detection."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import lib
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

_INTERPRETER_THREADS = 8  # A cluster's six warpgroups and their launch wait, and one works.


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Interprets the kernels that are traced and run in this block, and raises on a data race."""
    run_warpgroup = thread_map._run_jaxpr

    def run_warpgroup_apart(*arguments: Any) -> None:
        with jax.default_device(_interpreter_device()):
            run_warpgroup(*arguments)

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)))
        enter(jax.default_device(_interpreter_device()))
        enter(mock.patch.object(thread_map, "_run_jaxpr", run_warpgroup_apart))
        stack.callback(gpu_callbacks.reset_gpu_interpret_mode_state)
        yield


@functools.cache
def _interpreter_device() -> Any:
    """Returns a CPU device with a thread pool of its own.

    A warpgroup that waits at a barrier may block one of XLA's threads, as may each call that
    waits for the interpreter. The usual pool has only one for each core, and would deadlock.
    """
    with mock.patch.dict(os.environ, PJRT_NPROC=str(_INTERPRETER_THREADS)):
        client: Any = lib.xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]
