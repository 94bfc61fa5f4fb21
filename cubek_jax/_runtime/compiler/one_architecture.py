"""Refuses to compile kernels for a second architecture in this process.

Mosaic assembles every kernel for the GPU of its first, and says nothing. Only compiling has that
effect, so this waits until then: a process may lower and export for any number of GPUs.
"""

import threading
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir

from cubek_jax._arch import Device, described
from cubek_jax._compat.compiling import before_compiling
from cubek_jax._runtime.target import served_gpu
from cubek_jax.errors import KernelUnavailableError

KERNEL_TARGET = "mosaic_gpu_v2"
_HAS_SHARDS = "cubek.has_sharded_kernels"

_first: Device | None = None
_lock = threading.Lock()


def guard() -> None:
    """It is called as a kernel is lowered, so a program that has none never gets the hook."""
    before_compiling(_check)


def guard_shards(module: Any) -> None:
    """For a module whose kernels are lowered only while XLA compiles it."""
    module.operation.attributes[_HAS_SHARDS] = ir.BoolAttr.get(True, module.context)
    guard()


def _check(gpu: Any, bytecode: Callable[[], bytes]) -> None:
    global _first
    if not (device := described(gpu)):
        return
    with _lock:
        # A local GPU has first claim, as another library's kernel may already have run on it.
        first = _first or served_gpu()
        if (first and first.arch.version == device.arch.version) or not _has_kernels(bytecode()):
            return
        if first:
            raise KernelUnavailableError(
                f"kernels for {device} cannot be compiled in this process: Mosaic would assemble "
                f"them for {first}, as it serves one architecture. Use a process for each, with "
                "JAX_PLATFORMS=cpu on a machine that has another GPU, or ck.testing.compile_for."
            )
        _first = device


def _has_kernels(bytecode: bytes) -> bool:
    return any(name.encode() in bytecode for name in (KERNEL_TARGET, _HAS_SHARDS))
