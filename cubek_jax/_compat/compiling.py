"""Asks Mosaic about its assembler, and lets a check see each program before XLA compiles it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from cubek_jax._compat import private


def newest_ptx() -> int | None:
    """Returns the newest PTX that Mosaic's assembler takes, as 87 for 8.7, or None without one."""
    try:
        return private("jax._src.lib:mosaic_gpu")._mosaic_gpu_ext._get_ptxas_isa_version()
    except (ImportError, RuntimeError):
        return None


@functools.cache
def before_compiling(check: Callable[[Any, Any], None]) -> None:
    """Makes JAX call `check(device, module)` before it compiles each later program.

    If JAX's function has changed, this call raises, and no other program is affected.
    """
    usual = private("jax._src.compiler:backend_compile_and_load")
    signature = inspect.signature(usual)
    if not {"module", "executable_devices"} <= set(signature.parameters):
        raise ImportError(f"cubek_jax does not know JAX's backend_compile_and_load{signature}")

    @functools.wraps(usual)
    def checked(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        check(given["executable_devices"][0], given["module"])
        return usual(*args, **keywords)

    private("jax._src.compiler").backend_compile_and_load = checked
