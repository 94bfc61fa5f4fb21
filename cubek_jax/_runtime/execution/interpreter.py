"""Runs kernels in JAX's CPU interpreter, with race detection."""

import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from cubek_jax._compat.interpreter import interpreting
from cubek_jax._core import holding
from cubek_jax._kernels.common.replaceable import stand_ins
from cubek_jax._runtime.execution.settings import default_settings
from cubek_jax._runtime.target import KernelPlan

# One thread, because the interpreter's memory is global to the process. A thread of its own,
# because XLA may call back on the user's, where a vmap or a mesh is still in force.
_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="cubek_interpreter")


def interpret(kernel: Callable[..., Any], *operands: Any) -> Any:
    """Runs a jitted function that launches kernels, and lists its results. A race raises."""
    return _thread.submit(_run, kernel, *map(np.asarray, operands)).result()


@functools.lru_cache(maxsize=256)
def callback(kernel: Callable[..., Any], plan: KernelPlan[Any, Any]) -> Callable[..., Any]:
    return functools.partial(interpret, jax.jit(functools.partial(kernel, plan)))


def _run(kernel: Callable[..., Any], *operands: np.ndarray) -> Any:
    # The backends lie above this layer, so their stand-ins are loaded by name.
    functions = importlib.import_module("cubek_jax._backends.stand_ins").STAND_INS
    with interpreting(), default_settings(), holding(stand_ins, functions):
        return [np.asarray(x) for x in jax.tree.leaves(kernel(*operands))]
