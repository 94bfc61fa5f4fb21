"""Lowers a primitive to its kernel, to the emulator, to the interpreter or to plain XLA."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from cubek_jax import _compat
from cubek_jax._core.strategy import BlueprintStrategy
from cubek_jax._kernels.common import fences
from cubek_jax._kernels.common.launch import default_settings
from cubek_jax._runtime import emulation, interpreter, partitioning
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.target import Target, cuda_target, not_hopper
from cubek_jax.errors import FallbackWarning


def lower(
    primitive: Primitive,
    operation: Operation[Any, Any, Any],
    is_cuda: bool,
    ctx: Any,
    *values: Any,
    strategy: BlueprintStrategy,
    placement: Placement,
    **params: Any,
) -> Any:
    problem, implementation = operation.problem(ctx.avals_in, **params), placement.implementation
    module, mesh = ctx.module_context, ctx.avals_out[0].sharding.mesh
    spread = _spread(module, mesh, placement)
    target = _target(ctx, placement, is_cuda)
    target = dataclasses.replace(target, obstacle=target.obstacle or spread.obstacle)
    plan = operation.plan(problem, strategy, implementation, target, placement.tuning)

    def emit(function: Callable[..., Any]) -> Any:
        return mlir.lower_fun(function, operation.multiple_results)(ctx, *values)

    if plan.blueprint is None:
        is_by_design = problem.is_empty or operation.why_always_xla
        if is_cuda and implementation == "auto" and not is_by_design:
            warn_once(f"cubek_jax runs {operation.name} as plain XLA: {plan.reason}")
        with jax.numpy_dtype_promotion("standard"):
            return emit(functools.partial(operation.reference, problem))
    if spread.is_split:  # Each shard comes back through this rule, and is planned for its shape.
        call = partitioning.SplitCall(primitive, operation, problem, strategy, placement)
        if not spread.is_auto:
            with _compat.outside_any_vmap():
                return emit(call.over_explicit_axes(mesh))
        if placement.runs_on_host:
            call = dataclasses.replace(call, relay=_compat.CallbackRelay(module))
        return emit(_over_auto_axes(call, module.axis_context.device_assignment, mesh))
    kernel_plan = operation.kernel_plan(plan, strategy, target.device)
    if implementation == "interpret":
        # A callback hides the interpreter's ordered effects, which remat and vmap would refuse.
        host = interpreter.callback(operation.kernel, kernel_plan)
        results = list(ctx.avals_out) if operation.multiple_results else ctx.avals_out[0]
        return _compat.call_back(ctx, values, host, results, placement.relay)
    if implementation == "emulate":
        with default_settings(), emulation.emulating(placement, is_strict=True):
            return emit(functools.partial(operation.kernel, kernel_plan))
    with default_settings():
        return emit(functools.partial(operation.kernel, kernel_plan))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _over_auto_axes(call: partitioning.SplitCall, devices: Any, mesh: Any) -> Callable[..., Any]:
    """A shard is lowered in a module of its own, so its fences go here, where the slices are."""

    def per_shard(shard: Any, *operands: jax.Array) -> Any:
        results = call.operation.per_shard(shard, *fences.promise_aligned(operands))
        return fences.promise_aligned(results)

    operation = dataclasses.replace(call.operation, per_shard=per_shard)
    whole = dataclasses.replace(call, operation=operation).over_auto_axes(devices, mesh.axis_sizes)
    return fences.fenced(whole, shards=len(devices))


def _spread(module: Any, mesh: Any, placement: Placement) -> partitioning.Spread:
    context = module.axis_context
    if hasattr(context, "manual_axes") and context.manual_axes == set(context.mesh.axis_names):
        return partitioning.Spread()
    if getattr(context, "num_devices", None) == 1:  # Even if an abstract mesh is in force.
        return partitioning.Spread()
    devices, is_export = getattr(context, "num_devices", 1), module.lowering_parameters.for_export
    return partitioning.spread_of(mesh, devices, placement, is_export=is_export)


def _target(ctx: Any, placement: Placement, is_cuda: bool) -> Target:
    if placement.runs_on_host:
        return Target(placement.device)
    if not is_cuda:
        return not_hopper(" or ".join(ctx.platforms or ctx.module_context.platforms))
    if found := cuda_target(ctx):
        return found
    if placement.implementation == "kernel":
        return Target(placement.device)
    return Target(obstacle='the GPU is not known; "kernel" builds for an H100 without one')
