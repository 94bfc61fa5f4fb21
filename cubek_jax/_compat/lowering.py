"""What a lowering rule can learn of the devices, and a hook on the finished module."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax._src import config, core, dispatch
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


class ModuleFacts(NamedTuple):
    platforms: Sequence[str]
    devices: Sequence[Any]
    device_count: int
    is_export: bool


def before_lowering(rewrite: Callable[[Any, ModuleFacts], Any]) -> None:
    """Has each program's jaxpr pass through `rewrite`. JAX has no such hook."""
    usual = mlir.lower_jaxpr_to_module

    @functools.wraps(usual)
    def lower(name: str, jaxpr: Any, **options: Any) -> Any:
        context, backend = options["axis_context"], options["backend"]
        facts = ModuleFacts(
            options["platforms"],
            getattr(context, "device_assignment", None) or (backend.devices() if backend else ()),
            getattr(context, "num_devices", 1),
            options["lowering_parameters"].for_export,
        )
        rewritten = rewrite(jaxpr, facts)
        if rewritten is jaxpr:
            return usual(name, jaxpr, **options)
        # Constants may be passed as arguments, in the order of their first use.
        before, after = ([id(x) for x, _ in core.jaxpr_const_args(y)] for y in (jaxpr, rewritten))
        return usual(name, rewritten if before == after else jaxpr, **options)

    mlir.lower_jaxpr_to_module = lower  # type: ignore[assignment]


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
