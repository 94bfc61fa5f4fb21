"""Lowers a primitive to its kernel, to the interpreter or to plain XLA."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from cubek_jax._mosaic.launch import default_settings
from cubek_jax._plan.strategy import BlueprintStrategy
from cubek_jax._primitive import interpreter
from cubek_jax._primitive.operation import Operation
from cubek_jax._primitive.target import Target, cuda_target, not_hopper
from cubek_jax.errors import FallbackWarning

SPREAD_OVER_DEVICES = (
    "a kernel runs on one device, and this computation is spread over several; "
    "call it inside jax.shard_map"
)


def lower(
    operation: Operation[Any, Any, Any],
    is_cuda: bool,
    ctx: Any,
    *values: Any,
    strategy: BlueprintStrategy,
    implementation: str,
    **params: Any,
) -> Any:
    problem = operation.problem(ctx.avals_in, **params)
    target = _target(ctx, implementation, is_cuda)
    plan = operation.plan(problem, strategy, implementation, target)

    def emit(function: Callable[..., Any]) -> Any:
        return mlir.lower_fun(function, operation.multiple_results)(ctx, *values)

    if plan.blueprint is None:
        is_by_design = problem.is_empty or operation.why_always_xla
        if is_cuda and implementation == "auto" and not is_by_design:
            warn_once(f"cubek_jax runs {operation.name} as plain XLA: {plan.reason}")
        with jax.numpy_dtype_promotion("standard"):
            return emit(functools.partial(operation.reference, problem))
    kernel_plan = operation.kernel_plan(plan, strategy, target.device)
    if implementation == "interpret":
        # A callback hides the interpreter's ordered effects, which remat and vmap would refuse.
        host = interpreter.callback(operation.kernel, kernel_plan)
        results = list(ctx.avals_out) if operation.multiple_results else ctx.avals_out[0]
        return emit(functools.partial(jax.pure_callback, host, results))
    with default_settings():
        return emit(functools.partial(operation.kernel, kernel_plan))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _target(ctx: Any, implementation: str, is_cuda: bool) -> Target:
    if implementation == "interpret":
        target = Target()
    elif not is_cuda:
        return not_hopper(" or ".join(ctx.platforms or ctx.module_context.platforms))
    elif found := cuda_target(ctx):
        target = found
    elif implementation == "kernel":
        target = Target()
    else:
        return Target(obstacle='the GPU is not known; "kernel" builds for an H100 without one')
    if not target.obstacle and _is_spread(ctx):
        return dataclasses.replace(target, obstacle=SPREAD_OVER_DEVICES)
    return target


def _is_spread(ctx: Any) -> bool:
    """Whether XLA will partition this call, which it cannot do to a kernel."""
    context = ctx.module_context.axis_context
    if not hasattr(context, "manual_axes"):
        return getattr(context, "num_devices", 1) > 1
    sizes = context.mesh.shape
    return any(size > 1 for axis, size in sizes.items() if axis not in context.manual_axes)
