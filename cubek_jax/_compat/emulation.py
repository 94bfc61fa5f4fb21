"""Hands Mosaic GPU kernels, ours or anyone's, to the emulator as JAX lowers them.

The patches act only on kernels that were traced inside `marked`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax._src import lib
from jax._src.pallas import mpmd
from jax.experimental import xla_metadata
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.extend import backend
from jax.interpreters import mlir

from cubek_jax._compat.patches import Patch
from cubek_jax._core import holding

_MARK = "cubek_emulate"
_CUDA_VERSION = 13000

# A handler takes the mark, the lowering context, the operands, the parameters and a function that
# emits the custom call that a GPU would get. It returns the kernel's results.
type Handler = Callable[[str, Any, Any, Any, Callable[[], Any]], Any]

_real_module: contextvars.ContextVar[Any] = contextvars.ContextVar("module", default=None)
_stand_in: contextvars.ContextVar[Any] = contextvars.ContextVar("gpu", default=None)


@contextlib.contextmanager
def marked(mark: str, gpu: Any) -> Iterator[None]:
    """Marks the kernels that this block traces, and makes `gpu` seem to be the default device.

    JAX keeps metadata on an equation through every transform, and in jit's cache key. Mosaic asks
    the default device for its architecture, and kernels ask it for its SMs.
    """
    with xla_metadata.set_xla_metadata(**{_MARK: mark}), holding(_stand_in, gpu):
        yield


def patches(handler: Handler, gpu_of: Callable[[str], Any]) -> list[Patch]:
    """Lists the patches that make `handler` lower each marked kernel, for `gpu_of(mark)`."""
    emit = functools.partial(_emit, mosaic_core._mosaic_gpu_lowering_rule, handler)
    by_platform, default_device = mlir._platform_specific_lowerings, backend.get_default_device
    pallas, direct = mlir._lowerings[mpmd.mpmd_map_p], by_platform["cuda"][mosaic_core.mosaic_gpu_p]
    pallas = dataclasses.replace(pallas, rule=functools.partial(_lower, gpu_of, pallas.rule))
    direct = dataclasses.replace(direct, rule=functools.partial(_lower, gpu_of, emit))
    found: list[Patch] = [
        (vars(mosaic_core), "_mosaic_gpu_lowering_rule", emit),
        (mlir._lowerings, mpmd.mpmd_map_p, pallas),
        (by_platform["cpu"], mosaic_core.mosaic_gpu_p, direct),
        (by_platform["cuda"], mosaic_core.mosaic_gpu_p, direct),
        (vars(backend), "get_default_device", lambda: _stand_in.get() or default_device()),
    ]
    if lib.cuda_versions:  # With no driver, asking for the version raises.
        versions, name = vars(lib.cuda_versions), "cuda_runtime_get_version"
        version = versions[name]
        found.append((versions, name, lambda: _CUDA_VERSION if _stand_in.get() else version()))
    return found


def _mark_of(ctx: Any) -> str | None:
    return (getattr(ctx.jaxpr_eqn_ctx, "xla_metadata", None) or {}).get(_MARK)


def _lower(gpu_of: Callable[[str], Any], rule: Any, ctx: Any, *values: Any, **params: Any) -> Any:
    """Lowers a marked kernel as for CUDA, whatever the platform."""
    if not (mark := _mark_of(ctx)) or params.get("interpret"):
        return rule(ctx, *values, **params)
    for_cuda = ctx.module_context.replace(platforms=("cuda",))
    with holding(_real_module, ctx.module_context), holding(_stand_in, gpu_of(mark)):
        return rule(ctx.replace(module_context=for_cuda, platforms=None), *values, **params)


def _emit(emit: Any, handler: Handler, ctx: Any, *values: Any, **params: Any) -> Any:
    if not (mark := _mark_of(ctx)) or not _real_module.get():
        return emit(ctx, *values, **params)
    real = ctx.replace(module_context=_real_module.get())
    return handler(mark, real, values, params, lambda: emit(ctx, *values, **params)[0].owner)
