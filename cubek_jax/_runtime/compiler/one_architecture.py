"""Refuses to compile kernels for a second GPU architecture in this process.

Mosaic silently assembles every kernel for the GPU of the first one that it compiled. A process may
still lower and export for any number of GPUs, so the check has to wait until JAX compiles.
"""

import threading
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from cubek_jax._arch import Device, described
from cubek_jax._compat.compiling import before_compiling
from cubek_jax._runtime.target import served_gpu
from cubek_jax.errors import KernelUnavailableError

KERNEL_TARGET = "mosaic_gpu_v2"
_HAS_SHARDS = "cubek.has_sharded_kernels"

_first: Device | None = None
_lock = threading.Lock()


def guard(device: Device) -> None:
    """Starts checking compiles, once a kernel is lowered for a GPU unlike this process's own."""
    served = served_gpu()
    if not (served and served.arch.version == device.arch.version):
        with _lock:
            before_compiling(_check)


def guard_shards(module: Any, device: Device) -> None:
    """Guards a module whose kernels do not exist yet, because XLA asks for them as it compiles."""
    module.operation.attributes[_HAS_SHARDS] = ir.BoolAttr.get(True, module.context)
    guard(device)


def _check(gpu: Any, module: Any) -> None:
    global _first
    if not (device := described(gpu)):
        return
    with _lock:
        # A local GPU has first claim, as another library's kernel may already have run on it.
        first = _first or served_gpu()
        if (first and first.arch.version == device.arch.version) or not _has_kernels(module):
            return
        if first:
            raise KernelUnavailableError(
                f"kernels for {device} cannot be compiled in this process: Mosaic would assemble "
                f"them for {first}, as it serves one architecture. Use a process for each, with "
                "JAX_PLATFORMS=cpu on a machine that has another GPU, or ck.testing.compile_for."
            )
        _first = device


def _has_kernels(module: Any) -> bool:
    bytecode = mlir.module_to_bytecode(module)
    return any(name.encode() in bytecode for name in (KERNEL_TARGET, _HAS_SHARDS))
