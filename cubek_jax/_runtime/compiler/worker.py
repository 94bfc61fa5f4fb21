"""This process compiles Mosaic GPU modules, and sends back what the compiler prints about them.

Mosaic gives its PTX only on the standard output, or beside a log that doubles the compile time.
It also fixes a process's architecture, and some of its failures abort. So this is a process of its
own. It is run as a script, and imports nothing of the package.
"""

import os
import pickle
import signal
import sys
import tempfile
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies


def _printed_by_compiling(gpu: Any, attributes: dict[str, Any], settings: dict[str, str]) -> str:
    """Compiles a call of the kernel. The module holds its own types, so any result type does."""
    attributes |= {"kernel_hash": os.urandom(32)}  # A known hash would print nothing.
    call = jax.ffi.ffi_call("mosaic_gpu_v2", jax.ShapeDtypeStruct((), "int32"))
    sharding = jax.sharding.make_single_device_sharding(gpu)
    with tempfile.TemporaryFile("w+") as printed, mock.patch.dict(os.environ, settings):
        os.dup2(printed.fileno(), sys.stdout.fileno())
        jax.jit(lambda: call(**attributes), out_shardings=sharding).lower().compile()
        printed.seek(0)
        return printed.read()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its parent closes the pipe.
    replies, gpu = os.fdopen(os.dup(sys.stdout.fileno()), "wb"), None
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            if gpu is None:  # The first request describes the GPU.
                jax.devices()  # This loads the plugins.
                (gpu,) = topologies.get_topology_desc(
                    platform="cuda", target_config=request, topology="1x1x1"
                ).devices
                reply = True, ""
            else:
                reply = True, _printed_by_compiling(gpu, *request)
        except Exception as error:
            reply = False, str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
