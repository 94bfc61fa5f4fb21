"""`cubek-jax plan`: the selector's choice for a shape, its runners-up, and what it refused."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import DEVICES, Device, device_named
from cubek_jax._cli import output
from cubek_jax._core import ITEMSIZE
from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._runtime.execution.executors import EXECUTORS
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.target import Target
from cubek_jax._tuning.candidates import candidates

_SHOWN = 5

type Described = tuple[Callable[..., Any], list[tuple[int, ...]]]  # A function, and its shapes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operations = parser.add_subparsers(dest="operation", required=True)

    def operation(name: str, describe: Any, summary: str, *sizes: str) -> argparse.ArgumentParser:
        added = operations.add_parser(name, help=summary, description=summary)
        for size in sizes:
            added.add_argument(size, type=positive_integer, nargs="+" if size == "shape" else None)
        added.add_argument("--dtype", default="bfloat16", choices=ITEMSIZE, metavar="DTYPE")
        add_device_argument(added, "the GPU to plan for (default: h100)")
        added.add_argument("--gradients", action="store_true", help="plan the backward pass too")
        added.set_defaults(describe=describe)
        return added

    matmul = operation("matmul", _matmul, "[m, k] @ [k, n]", "m", "n", "k")
    matmul.add_argument("--batch", type=positive_integer, default=1)
    matmul.add_argument("--precision", choices=("default", "highest"))
    reduce = operation("reduce", _along_axis, "a reduction along one axis", "shape")
    reduce.add_argument("--op", default="sum", choices=REDUCTIONS)
    softmax = operation("softmax", _along_axis, "a softmax along one axis", "shape")
    softmax.add_argument("--op", default="softmax", choices=("softmax", "log_softmax"))
    for each in reduce, softmax:
        each.add_argument("--axis", type=int, default=-1)
    sizes = "batch", "queries", "heads", "dim"
    attention = operation("attention", _attention, "dot-product attention", *sizes)
    attention.add_argument("--keys", type=positive_integer, help="default: as many as the queries")
    attention.add_argument(
        "--key-heads", type=positive_integer, help="default: as many as the heads"
    )
    attention.add_argument("--causal", action="store_true")


def main(options: argparse.Namespace) -> int:
    (function, shapes), device = options.describe(options), device_named(options.device or "h100")
    inputs = [jax.ShapeDtypeStruct(shape, options.dtype) for shape in shapes]

    def with_gradients(*arrays: jax.Array) -> Any:
        result, pullback = jax.vjp(function, *arrays)
        return pullback(result)

    try:
        with ck.implementation("auto"):
            traced = with_gradients if options.gradients else function
            calls = _explain.calls_of(traced, inputs, Target(device, assumes_tuning=True))
    except (ValueError, TypeError, IndexError) as error:
        return output.refuse(str(error))
    for call in calls:
        output.console().print("\n".join(_lines(call, device)), end="\n\n", soft_wrap=True)
    output.console().print(
        f"Planned for {device}. Every time is an estimate, "
        "and within 3% the simpler blueprint wins."
    )
    return 0


def _lines(call: _explain.Call, device: Device) -> list[str]:
    lines = [f"{call.plan.op} of {call.plan.problem}"]
    if call.plan.blueprint is None:
        return [*lines, f"  plain XLA: {call.plan.reason}"]
    placement, problem = Placement(EXECUTORS["auto"]), call.plan.problem
    if why := call.operation.why_left_to_xla(problem, call.strategy, placement, Target(device)):
        lines.append(f"  {why}")
    estimated, refusals = candidates(call, device)
    choice, *others = (f"{x.seconds * 1e6:10.1f} us  {x.blueprint}" for x in estimated)
    for title, entries in ("choice", [choice]), ("runners-up", others), ("refused", refusals):
        lines += [f"  {title}:", *(f"    {entry}" for entry in entries[:_SHOWN] or ["none"])]
        lines += [f"    and {len(entries) - _SHOWN} more"] * (len(entries) > _SHOWN)
    return lines


def _matmul(options: argparse.Namespace) -> Described:
    batch = (options.batch,) * (options.batch > 1)
    shapes = [(*batch, options.m, options.k), (*batch, options.k, options.n)]
    return functools.partial(ck.matmul, precision=options.precision), shapes


def _along_axis(options: argparse.Namespace) -> Described:
    return functools.partial(getattr(ck, options.op), axis=options.axis), [tuple(options.shape)]


def _attention(x: argparse.Namespace) -> Described:
    key = x.batch, x.keys or x.queries, x.key_heads or x.heads, x.dim
    function = functools.partial(ck.dot_product_attention, is_causal=x.causal)
    return function, [(x.batch, x.queries, x.heads, x.dim), key, key]


def add_device_argument(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument("--device", type=_device_name, choices=DEVICES, help=summary)


def _device_name(text: str) -> str:
    """Takes every spelling that `device=` does."""
    try:
        return device_named(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_integer(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
