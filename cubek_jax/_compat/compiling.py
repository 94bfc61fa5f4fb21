"""What Mosaic assembles kernels with, and a hook on each program that is about to be compiled."""

import functools
from collections.abc import Callable
from typing import Any

from jax._src import compiler
from jax._src.interpreters import mlir


def newest_ptx() -> int | None:
    """The newest PTX that Mosaic's own assembler takes, as 87 for 8.7. None if it has none."""
    try:
        from jax._src.lib import mosaic_gpu

        return mosaic_gpu._mosaic_gpu_ext._get_ptxas_isa_version()
    except (ImportError, RuntimeError):
        return None


@functools.cache
def before_compiling(check: Callable[[Any, Callable[[], bytes]], None]) -> None:
    """From now on, calls `check(device, what gives the module's bytes)`. JAX has no such hook."""
    usual = compiler.backend_compile_and_load

    @functools.wraps(usual)
    def checked(backend: Any, module: Any, devices: Any, *others: Any, **options: Any) -> Any:
        check(devices[0], functools.partial(mlir.module_to_bytecode, module))
        return usual(backend, module, devices, *others, **options)

    compiler.backend_compile_and_load = checked
