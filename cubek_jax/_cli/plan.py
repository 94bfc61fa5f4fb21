"""`cubek-jax plan` shows the blueprint for a call, the runners-up, and why others were refused."""

import inspect
from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import Device, device_named
from cubek_jax._cli import arguments
from cubek_jax._cli.output import UsageError, say
from cubek_jax._runtime.execution.executors import EXECUTORS
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.target import Target
from cubek_jax._tuning.candidates import candidates

_SHOWN = 5
_ALSO_BAD_INPUT = IndexError, OverflowError, NotImplementedError, ArgumentTypeError
ALIASES = {"attention": "dot_product_attention", "reduce": "sum"}


def operations() -> list[str]:
    """Returns the names of the public operations, which are the functions that take a strategy."""
    functions = inspect.getmembers(ck, inspect.isfunction)
    return [name for name, f in functions if "strategy" in inspect.signature(f).parameters]


def main(
    operation: str,
    words: Sequence[str],
    *,
    op: str | None = None,
    device: str = "h100",
    gradients: bool = False,
    **keywords: Any,
) -> int:
    """Plans one call. `keywords` holds the flags that describe it, such as `--axis`."""
    if op and operation != ("softmax" if "softmax" in op else "reduce"):
        raise UsageError("--op names a reduction for `plan reduce`, or a kind of `plan softmax`.")
    name, gpu = op or ALIASES.get(operation, operation), device_named(device)
    try:
        positional = arguments.of_call(name, words, keywords)
        with ck.implementation("auto"):
            calls = _traced(getattr(ck, name), (positional, keywords), gradients, gpu)
    except (ValueError, TypeError, *_ALSO_BAD_INPUT) as error:
        raise UsageError(f"cubek-jax plan {operation}: {error}") from None
    for call in calls:
        say("\n".join(_lines(call, gpu)) + "\n")
    if not calls:
        say("This call needs no kernel, so XLA runs all of it.")
    say(f"Planned for {gpu}. Every time is an estimate, and within 3% the simpler blueprint wins.")
    return 0


def _traced(function: Any, inputs: Any, gradients: bool, device: Device) -> list[_explain.Call]:
    """Traces `function`, with a tracer in place of each `ShapeDtypeStruct` in `inputs`."""
    leaves, tree = jax.tree.flatten(inputs)
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}

    def run(tracers: dict[int, jax.Array]) -> Any:
        given = [tracers.get(at, x) for at, x in enumerate(leaves)]
        positional, keywords = jax.tree.unflatten(tree, given)
        return function(*positional, **keywords)

    def with_gradients(tracers: dict[int, jax.Array]) -> Any:
        # Among wider arrays, one of a byte is a quantised weight or KV cache, with no gradient.
        trained = {at: x for at, x in tracers.items() if x.dtype.itemsize > 1} or tracers
        result, pullback = jax.vjp(lambda trained: run(tracers | trained), trained)
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(result)):
            raise TypeError("--gradients needs floats, but this call returns other numbers")
        return result, pullback(result)

    traced = with_gradients if gradients else run
    return _explain.calls_of(traced, [arrays], Target(device, assumes_tuning=True))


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
