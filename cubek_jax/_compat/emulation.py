"""Catches Mosaic GPU kernels, ours or anyone's, as JAX lowers them.

The hooks go in on first use, and act only on what was traced inside `marked`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax._src import lib
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd
from jax.experimental import xla_metadata
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.extend import backend

_MARK = "cubek_emulate"
_CUDA_VERSION = 13000

# (mark, lowering context, operands, parameters, what emits the usual call) -> results
type Handler = Callable[[str, Any, Any, Any, Callable[[], Any]], Any]

_real_module: contextvars.ContextVar[Any] = contextvars.ContextVar("module", default=None)
_stand_in: contextvars.ContextVar[Any] = contextvars.ContextVar("gpu", default=None)


def marked(mark: str) -> contextlib.AbstractContextManager[None]:
    """JAX keeps metadata on an equation through every transform, and in jit's cache key."""
    return xla_metadata.set_xla_metadata(**{_MARK: mark})


@contextlib.contextmanager
def pretending(gpu: Any) -> Iterator[None]:
    """Mosaic asks the default device for its architecture, and kernels ask it for its SMs."""
    token = _stand_in.set(gpu)
    try:
        yield
    finally:
        _stand_in.reset(token)


@functools.cache
def install(handler: Handler, gpu_of: Callable[[str], Any]) -> None:
    """From now on `handler` lowers each marked kernel, which is built for `gpu_of(mark)`."""
    emit = mosaic_core._mosaic_gpu_lowering_rule
    mosaic_core._mosaic_gpu_lowering_rule = functools.partial(_emit, emit, handler)
    pallas = functools.partial(_lower, gpu_of, mlir._lowerings[mpmd.mpmd_map_p].rule)
    mlir.register_lowering(mpmd.mpmd_map_p, pallas)
    direct = functools.partial(_lower, gpu_of, mosaic_core._mosaic_gpu_lowering_rule)
    for platform in "cpu", "cuda":
        mlir.register_lowering(mosaic_core.mosaic_gpu_p, direct, platform)

    default_device = backend.get_default_device
    backend.get_default_device = lambda: _stand_in.get() or default_device()
    versions: Any = lib.cuda_versions
    if versions:  # With no driver, asking for the version raises.
        version = versions.cuda_runtime_get_version
        versions.cuda_runtime_get_version = lambda: _CUDA_VERSION if _stand_in.get() else version()


def _mark_of(ctx: Any) -> str | None:
    return (getattr(ctx.jaxpr_eqn_ctx, "xla_metadata", None) or {}).get(_MARK)


def _lower(gpu_of: Callable[[str], Any], rule: Any, ctx: Any, *values: Any, **params: Any) -> Any:
    """A marked kernel is lowered as for CUDA, whatever the platform."""
    if not (mark := _mark_of(ctx)) or params.get("interpret"):
        return rule(ctx, *values, **params)
    for_cuda = ctx.module_context.replace(platforms=("cuda",))
    token = _real_module.set(ctx.module_context)
    try:
        with pretending(gpu_of(mark)):
            return rule(ctx.replace(module_context=for_cuda, platforms=None), *values, **params)
    finally:
        _real_module.reset(token)


def _emit(emit: Any, handler: Handler, ctx: Any, *values: Any, **params: Any) -> Any:
    if not (mark := _mark_of(ctx)) or not _real_module.get():
        return emit(ctx, *values, **params)

    def call() -> Any:
        """The custom call that a GPU would get. The handler erases it."""
        return emit(ctx, *values, **params)[0].owner

    return handler(mark, ctx.replace(module_context=_real_module.get()), values, params, call)
