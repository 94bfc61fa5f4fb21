"""`cubek-jax plan` shows the blueprint for a call, the runners-up, and why others were refused."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import Device, device_named
from cubek_jax._cli.output import UsageError, say
from cubek_jax._runtime.execution.executors import EXECUTORS
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.target import Target
from cubek_jax._tuning.candidates import candidates

_SHOWN = 5


def main(options: argparse.Namespace) -> int:
    device = device_named(options.device or "h100")
    try:
        with ck.implementation("auto"):
            calls = _traced(options.build_call(options), options, device)
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(f"cubek-jax plan {options.operation}: {error}") from None
    for call in calls:
        say("\n".join(_lines(call, device)) + "\n")
    if not calls:
        say("This call needs no kernel, so XLA runs all of it.")
    caveat = "Every time is an estimate, and within 3% the simpler blueprint wins."
    say(f"Planned for {device}. {caveat}")
    return 0


def _traced(
    call: functools.partial[Any], options: argparse.Namespace, device: Device
) -> list[_explain.Call]:
    """Traces `call`, with a tracer in place of each `ShapeDtypeStruct` among its arguments."""
    arguments: dict[Any, Any] = dict(enumerate(call.args)) | call.keywords
    arrays = {key: x for key, x in arguments.items() if isinstance(x, jax.ShapeDtypeStruct)}

    def run(*tracers: jax.Array) -> Any:
        given = arguments | dict(zip(arrays, tracers, strict=True))
        positional = [given.pop(at) for at in range(len(call.args))]
        return call.func(*positional, **given)

    def trained(*tracers: jax.Array) -> Any:
        # A quantised weight or KV cache has a dtype of its own, and gets no gradient.
        return run(*(x if x.dtype == options.dtype else jax.lax.stop_gradient(x) for x in tracers))

    def with_gradients(*tracers: jax.Array) -> Any:
        result, pullback = jax.vjp(trained, *tracers)
        if not all(jnp.issubdtype(x, jnp.floating) for x in (options.dtype, result.dtype)):
            raise TypeError(
                f"--gradients needs floats, but this call takes {options.dtype} "
                f"and returns {result.dtype}"
            )
        return result, pullback(result)

    function = with_gradients if options.gradients else run
    return _explain.calls_of(function, list(arrays.values()), Target(device, assumes_tuning=True))


def _lines(call: _explain.Call, device: Device) -> Iterator[str]:
    yield f"{call.plan.op} of {call.plan.problem}"
    if call.plan.blueprint is None:
        yield f"  plain XLA: {call.plan.reason}"
        return
    placement, problem = Placement(EXECUTORS["auto"]), call.plan.problem
    if why := call.operation.why_left_to_xla(problem, call.strategy, placement, Target(device)):
        yield f"  {why}"
    estimated, refusals = candidates(call, device)
    choice, *others = (f"{x.seconds * 1e6:10.1f} us  {x.blueprint}" for x in estimated)
    for title, entries in ("choice", [choice]), ("runners-up", others), ("refused", refusals):
        yield f"  {title}:"
        yield from (f"    {entry}" for entry in entries[:_SHOWN] or ["none"])
        if len(entries) > _SHOWN:
            yield f"    and {len(entries) - _SHOWN} more"
