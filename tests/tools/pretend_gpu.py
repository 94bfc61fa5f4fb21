"""An H100 with only the hardware replaced: its description, a kernel's execution, and CUPTI."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import profiler

from cubek_jax._cli import worker
from cubek_jax._cli.worker import Message, serve
from cubek_jax._runtime import lowering
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.target import Target
from cubek_jax._tuning import timers

GIB = 2**30
DEVICE = SimpleNamespace(
    device_kind="NVIDIA H100 80GB HBM3",
    compute_capability="9.0",
    core_count=132,
    client=SimpleNamespace(platform_version="cuda 13000"),
    memory_stats=lambda: {"pool_bytes": GIB, "bytes_limit": 60 * GIB},
)


class Cupti:
    """The two calls of JAX's CUPTI extension. As in CUPTI, there is one subscriber at a time."""

    def __init__(self):
        self.records, self.is_subscribed = [], False

    def _cupti_init(self):
        if self.is_subscribed:
            raise RuntimeError("another subscriber is active")
        self.records, self.is_subscribed = [], True

    def _cupti_get_timings(self, finalize):
        self.is_subscribed = False
        return list(self.records)


CUPTI = Cupti()
told = []  # What this worker has told its pool.


def on_the_host(function, results):
    """`function` gives the results anew each time that the compiled program runs."""
    return jax.pure_callback(function, jax.eval_shape(lambda: results), results)


def launch(results, milliseconds):
    def record(results):
        CUPTI.records.append(("kernel", milliseconds))
        return results

    return on_the_host(record, results)


def is_in_turn():
    return told.count(Message.WANTS_GPU) > told.count(Message.LEAVES_GPU)


def _kernel(operation, plan, *operands):
    """Plain JAX's values, in 2 ms divided by the blueprint's splits."""
    results = operation.reference(plan.problem, *operands)
    return launch(results, 2 / getattr(plan.blueprint, "splits", 1))


@contextlib.contextmanager
def installed():
    CUPTI.is_subscribed = False
    with (
        mock.patch.object(jax, "local_devices", return_value=[DEVICE]),
        mock.patch.object(Operation, "kernel", _kernel),
        mock.patch.object(lowering, "without_kernels", return_value=Target()),
        mock.patch.object(profiler, "mosaic_gpu_lib", SimpleNamespace(_mosaic_gpu_ext=CUPTI)),
        mock.patch.object(timers, "_MAX_INPUT_SETS", 2),  # Its L2 is small.
    ):
        try:
            yield
        finally:
            jax.clear_caches()


def serve_on_it(pipe, environment):
    """In place of `worker.serve`. Any test's process has the variable set already."""

    def tell(message, content=None, usual=worker._tell):
        told.append(message)
        usual(message, content)

    os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    jax.config.update("jax_platforms", "cpu")
    with installed(), mock.patch.object(worker, "_tell", tell):
        serve(pipe, environment)
