"""Parses the values on the command line, and the call that `cubek-jax plan` is given."""

import argparse
import ast
import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import ShapeDtypeStruct

from cubek_jax import masks
from cubek_jax._arch import DEVICES, device_named
from cubek_jax._ops.reduce.definitions import REDUCTIONS

_SIZES = {
    **dict.fromkeys(("matmul", "linear", "gated_linear"), "M N K"),
    "ragged_dot": "M N K GROUPS",
    "mixture_of_experts": "TOKENS FEATURES HIDDEN EXPERTS CHOICES",
    "linear_cross_entropy": "TOKENS FEATURES VOCABULARY",
    "dot_product_attention": "BATCH QUERIES HEADS DIM",
    **dict.fromkeys(("einsum", "dot_general"), "no sizes, only its own arguments"),
}
_DTYPE_WORDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_SIZES_HELP = "\n".join(f"  {name} takes {sizes}" for name, sizes in _SIZES.items())
PLAN_HELP = f"""Give an operation its sizes or its own arguments, and then any NAME=VALUE pairs.
A value is a Python literal, a word, an array such as bf16[8,64], key[], Causal() or Window(7,0).

  cubek-jax plan attention 4 4096 16 128 is_causal=True logits_soft_cap=30
  cubek-jax plan linear 'bf16[8,4096]' 'int4[4096,4096]' 'weight_scale=bf16[32,4096]'
  cubek-jax plan einsum 'mk,nk->mn' 'f32[512,64]' 'f32[256,64]'

The sizes are the shape of the first array, except that:
{_SIZES_HELP}"""


def add_device(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument("--device", type=_device_name, choices=DEVICES, help=summary)


def _device_name(text: str) -> str:
    try:
        return device_named(text).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_integer(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")


def of_call(name: str, words: Sequence[str], keywords: dict[str, Any]) -> list[Any]:
    """Returns an operation's positional arguments, with abstract arrays, and fills `keywords`."""
    positional = [word for word in words if "=" not in word]
    if positional and positional[0].isdecimal():
        arrays = _arrays_of_sizes(name, tuple(map(positive_integer, positional)), keywords)
        dtype = keywords.pop("dtype", "bfloat16")
        values = [ShapeDtypeStruct(x, dtype) if isinstance(x, tuple) else x for x in arrays]
    elif "dtype" in keywords:
        raise ValueError("--dtype goes with sizes; an array such as f32[8,64] has its own")
    else:
        values = list(map(_value, positional))
    for key, text in (word.split("=", 1) for word in words if "=" in word):
        keywords[key] = _value(text)
    return values


def _arrays_of_sizes(name: str, sizes: tuple[int, ...], keywords: dict[str, Any]) -> list[Any]:
    """Returns a plain shape for each array that has the dtype of `--dtype`."""
    match name, sizes:
        case "matmul", (m, n, k):
            batch = [] if (pairs := keywords.pop("batch", 1)) == 1 else [pairs]
            return [(*batch, m, k), (*batch, k, n)]
        case "linear", (m, n, k):
            return [(m, k), (k, n)]
        case "gated_linear", (m, n, k):
            return [(m, k), (k, n), (k, n)]
        case "ragged_dot", (m, n, k, groups):
            return [(m, k), (groups, k, n), ShapeDtypeStruct((groups,), "int32")]
        case "mixture_of_experts", (m, k, n, experts, choices):
            routing = ShapeDtypeStruct((m, choices), "int32"), (m, choices)
            return [(m, k), *routing, (experts, k, n), (experts, k, n), (experts, n, k)]
        case "linear_cross_entropy", (m, k, vocabulary):
            return [(m, k), (k, vocabulary), ShapeDtypeStruct((m,), "int32")]
        case "dot_product_attention", (examples, queries, heads, dim):
            key = examples, keywords.pop("keys", queries), keywords.pop("key_heads", heads), dim
            return [sizes, key, key]
    if name in _SIZES:
        raise ValueError(f"it takes {_SIZES[name]}, got {' '.join(map(str, sizes))}")
    if name in REDUCTIONS:
        keywords.setdefault("axis", -1)
    return [sizes, ()] if name == "scale_and_mask" else [sizes]


def _value(text: str) -> Any:
    numbers = [int(x) for x in re.findall(r"\b\d+", text)]
    if text == "key[]":
        return jax.eval_shape(jax.random.key, 0)
    if array := re.fullmatch(r"(\w+)\[[\d, ]*\]", text):
        dtype = re.sub(r"^(b?f|i|u)(?=\d)", lambda x: _DTYPE_WORDS[x[0]], array[1])
        return ShapeDtypeStruct(numbers, dtype)
    if mask := re.fullmatch(r"(Causal|Window)\([\d, ]*\)", text):
        return getattr(masks, mask[1])(*numbers)
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text
