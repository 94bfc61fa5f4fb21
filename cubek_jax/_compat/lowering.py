"""What a lowering rule can learn of the devices, and a hook on the finished module."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import config, dispatch
from jax._src.interpreters import mlir


def show_devices_to_lowering(primitive: Any) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def devices_of(ctx: Any) -> Sequence[Any]:
    """Those that the module is for. An export for an unnamed GPU has none."""
    module = ctx.module_context
    assigned = getattr(module.axis_context, "device_assignment", None)
    return assigned or (module.backend.devices() if module.backend else ())


def device_count(ctx: Any) -> int | None:
    """None where each device has a program of its own, whatever mesh is in force."""
    context = ctx.module_context.axis_context
    is_manual = hasattr(context, "manual_axes") and context.manual_axes == set(
        context.mesh.axis_names
    )
    count = getattr(context, "num_devices", None)
    return None if is_manual or count == 1 else count or 1


def platforms_of(ctx: Any) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def after_lowering_for_cuda(rewrite: Callable[..., None]) -> None:
    """Has `rewrite(module, is_export=...)` edit each finished module. JAX has no such hook."""
    usual = mlir.lower_jaxpr_to_module

    @functools.wraps(usual)
    def lower(*arguments: Any, **options: Any) -> Any:
        lowered = usual(*arguments, **options)
        if {"cuda", "gpu"} & set(options["platforms"]):
            with lowered.module.context:
                rewrite(lowered.module, is_export=options["lowering_parameters"].for_export)
        return lowered

    mlir.lower_jaxpr_to_module = lower


def without_compilation_cache() -> contextlib.AbstractContextManager[None]:
    return config.enable_compilation_cache(False)
