"""Turns the arguments of `cubek-jax plan` into a call of a public operation.

A call is a `functools.partial` that has a `jax.ShapeDtypeStruct` in place of each array.
"""

import argparse
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import ShapeDtypeStruct

import cubek_jax as ck
from cubek_jax._cli.arguments import add_device, positive_integer
from cubek_jax._core import FP8, ITEMSIZE, ceil_div
from cubek_jax._ops.reduce.definitions import REDUCTIONS

type Call = partial[Any]


def add_operations(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="operation", metavar="OPERATION", required=True)

    def operation(
        names: str, sizes: str, build_call: Callable[[Namespace], Call], summary: str
    ) -> argparse.ArgumentParser:
        name, *aliases = names.split()
        added = subparsers.add_parser(name, aliases=aliases, help=summary, description=summary)
        for size in sizes.split():
            added.add_argument(size, type=positive_integer, nargs="+" if size == "shape" else None)
        added.add_argument(
            "--dtype",
            default="bfloat16",
            choices=ITEMSIZE,
            metavar="DTYPE",
            help="default: bfloat16",
        )
        add_device(added, "the GPU to plan for (default: h100)")
        added.add_argument("--gradients", action="store_true", help="plan the backward pass too")
        added.set_defaults(build_call=build_call)
        return added

    matmul = operation("matmul", "m n k", _matmul, "[m, k] @ [k, n]")
    matmul.add_argument(
        "--batch", type=positive_integer, default=1, help="multiply this many pairs"
    )

    einsum = operation("einsum", "", _einsum, "an einsum, such as bmk,bkn->bmn 8x64x32 8x32x16")
    einsum.add_argument("subscripts")
    einsum.add_argument("shapes", type=_shape, nargs="+")

    dot = operation("dot_general", "", _dot_general, "a dot_general of two shapes, such as 64x32")
    dot.add_argument("shapes", type=_shape, nargs=2)
    for kind in "contract", "batch":
        dot.add_argument(
            f"--{kind}",
            type=int,
            nargs=2,
            action="append",
            default=[],
            metavar=("LHS", "RHS"),
            help=f"a pair of axes to {kind}; repeat it for more",
        )

    linear = operation("linear", "m n k", _linear, "activation([m, k] @ [k, n] + bias)")
    linear.add_argument(
        "--weight-dtype", choices=("int8", "int4", *FP8), help="quantise the weight"
    )
    linear.add_argument(
        "--group-size", type=positive_integer, help="give each group of this many rows a scale"
    )
    gated = operation(
        "gated_linear", "m n k", _gated_linear, "a gated unit with two [k, n] weights"
    )
    for each, default in (linear, None), (gated, "silu"):
        each.add_argument("--activation", choices=("relu", "gelu", "silu"), default=default)

    ragged = operation("ragged_dot", "m n k groups", _ragged_dot, "[m, k] @ [groups, k, n]")
    loss = operation(
        "linear_cross_entropy",
        "tokens features vocabulary",
        _cross_entropy,
        "a language model's head and its loss",
    )

    attention = operation(
        "attention dot_product_attention", "batch queries heads dim", _attention, "attention"
    )
    flag = attention.add_argument
    flag("--keys", type=positive_integer, help="default: as many as the queries")
    flag("--key-heads", type=positive_integer, help="default: as many as the heads")
    flag("--window", type=int, nargs=2, metavar=("LEFT", "RIGHT"), help="use a sliding window")
    flag("--lengths", action="store_true", help="pass key_value_seq_lengths")
    flag("--segments", action="store_true", help="pass segment_ids")
    flag("--sinks", action="store_true", help="give each head an attention sink")
    flag("--dropout", type=float, default=0.0, metavar="RATE", help="drop weights at this rate")
    flag("--page-size", type=positive_integer, help="read a paged KV cache")
    flag("--kv-dtype", choices=FP8, help="read an fp8 KV cache")

    operation("rms_norm layer_norm", "shape", _norm, "a norm over the last axis")
    reduce = operation(f"reduce {' '.join(REDUCTIONS)}", "shape", _reduce, "a reduction")
    reduce.add_argument("--op", choices=REDUCTIONS, help="default: the command's name, or sum")
    softmax = operation("softmax log_softmax", "shape", _softmax, "a softmax along one axis")
    softmax.add_argument("--op", choices=("softmax", "log_softmax"))
    masked = operation("scale_and_mask", "shape", _scale_and_mask, "a masked multiplication")

    for each in matmul, einsum, dot, linear, gated, ragged, loss, attention:
        each.add_argument("--precision", choices=("default", "highest"))
    for each in linear, attention:
        each.add_argument("--bias", action="store_true", help="add a bias")
    for each in loss, attention:
        each.add_argument("--soft-cap", type=float, metavar="CAP", help="cap the logits with tanh")
    for each in attention, softmax, masked:
        each.add_argument("--causal", action="store_true", help="hide what is above the diagonal")
        each.add_argument("--mask", action="store_true", help="pass a boolean array as the mask")
    for each in reduce, softmax:
        each.add_argument("--axis", type=int, default=-1, help="default: the last")


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(positive_integer, text.split("x")))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8x64x32") from None


def _call(name: str, *arguments: Any, **options: Any) -> Call:
    return partial(getattr(ck, name), *arguments, **options)


def _arrays(flags: Namespace, *shapes: tuple[int, ...]) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(shape, flags.dtype) for shape in shapes]


def _matmul(f: Namespace) -> Call:
    batch = (f.batch,) if f.batch > 1 else ()
    a, b = _arrays(f, (*batch, f.m, f.k), (*batch, f.k, f.n))
    return _call("matmul", a, b, precision=f.precision)


def _einsum(f: Namespace) -> Call:
    return _call("einsum", f.subscripts, *_arrays(f, *f.shapes), precision=f.precision)


def _dot_general(f: Namespace) -> Call:
    axes = [tuple(zip(*pairs, strict=True)) or ((), ()) for pairs in (f.contract, f.batch)]
    return _call("dot_general", *_arrays(f, *f.shapes), axes, precision=f.precision)


def _linear(f: Namespace) -> Call:
    if f.group_size and not f.weight_dtype:
        raise ValueError("--group-size is for a quantised weight, so give --weight-dtype too")
    if f.group_size and f.k % f.group_size:
        raise ValueError(f"--group-size must divide k, which is {f.k}, got {f.group_size}")
    groups = (f.k // f.group_size,) if f.group_size else ()
    x, bias, scale = _arrays(f, (f.m, f.k), (f.n,), (*groups, f.n))
    return _call(
        "linear",
        x,
        ShapeDtypeStruct((f.k, f.n), f.weight_dtype or f.dtype),
        bias if f.bias else None,
        activation=f.activation,
        weight_scale=scale if f.weight_dtype else None,
        precision=f.precision,
    )


def _gated_linear(f: Namespace) -> Call:
    arrays = _arrays(f, (f.m, f.k), (f.k, f.n), (f.k, f.n))
    return _call("gated_linear", *arrays, activation=f.activation, precision=f.precision)


def _ragged_dot(f: Namespace) -> Call:
    lhs, rhs = _arrays(f, (f.m, f.k), (f.groups, f.k, f.n))
    return _call("ragged_dot", lhs, rhs, ShapeDtypeStruct((f.groups,), "int32"), f.precision)


def _cross_entropy(f: Namespace) -> Call:
    x, weight = _arrays(f, (f.tokens, f.features), (f.features, f.vocabulary))
    labels = ShapeDtypeStruct((f.tokens,), "int32")
    options = dict(logits_soft_cap=f.soft_cap, precision=f.precision)
    return _call("linear_cross_entropy", x, weight, labels, **options)


def _attention(f: Namespace) -> Call:
    keys = f.keys or f.queries
    if f.segments and keys != f.queries:
        raise ValueError(f"--segments needs as many keys as queries, got {keys} and {f.queries}")
    pages = ceil_div(keys, f.page_size or keys)  # This many pages hold each sequence.
    page = f.page_size or keys, f.key_heads or f.heads, f.dim
    cache = ShapeDtypeStruct((f.batch * pages, *page), f.kv_dtype or f.dtype)
    logits = f.queries, pages * page[0]
    query, bias, sinks = _arrays(
        f, (f.batch, f.queries, f.heads, f.dim), (1, f.heads, *logits), (f.heads,)
    )
    return _call(
        "dot_product_attention",
        query,
        cache,
        cache,
        bias if f.bias else None,
        ShapeDtypeStruct((f.batch, 1, *logits), bool) if f.mask else None,
        is_causal=f.causal,
        local_window_size=f.window and tuple(f.window),
        key_value_seq_lengths=ShapeDtypeStruct((f.batch,), "int32") if f.lengths else None,
        segment_ids=ShapeDtypeStruct((f.batch, keys), "int32") if f.segments else None,
        logits_soft_cap=f.soft_cap,
        sinks=sinks if f.sinks else None,
        dropout_rate=f.dropout,
        dropout_rng=jax.eval_shape(jax.random.key, 0) if f.dropout else None,
        page_table=ShapeDtypeStruct((f.batch, pages), "int32") if f.page_size else None,
        precision=f.precision,
    )


def _norm(f: Namespace) -> Call:
    x, vector = _arrays(f, f.shape, f.shape[-1:])
    return _call(f.operation, x, vector, **{"bias": vector} if f.operation == "layer_norm" else {})


def _reduce(f: Namespace) -> Call:
    name = f.op or ("sum" if f.operation == "reduce" else f.operation)
    return _call(name, *_arrays(f, f.shape), f.axis)


def _softmax(f: Namespace) -> Call:
    return _call(f.op or f.operation, *_arrays(f, f.shape), f.axis, _mask(f))


def _scale_and_mask(f: Namespace) -> Call:
    return _call("scale_and_mask", *_arrays(f, f.shape, ()), _mask(f))


def _mask(f: Namespace) -> ck.masks.Mask | ShapeDtypeStruct | None:
    if f.causal and f.mask:
        raise ValueError("this operation takes one mask, so give --causal or --mask, not both")
    if f.causal:
        return ck.masks.Causal()
    return ShapeDtypeStruct(f.shape, bool) if f.mask else None
