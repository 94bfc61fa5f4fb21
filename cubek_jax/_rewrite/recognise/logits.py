"""Describes as an expression what a function does between its first matmul and its softmax.

The expression keeps the order and the dtype of every step. So it can be run again for one logit, in
a score function, or for intervals, to show that a masked key has no weight.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from cubek_jax._rewrite.recognise.conditions import Visible
from cubek_jax._rewrite.recognise.values import CAST, Value

OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "tanh": lambda x: np.tanh(x) if isinstance(x, np.floating) else jnp.tanh(x),
    CAST: lambda x: x,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # As second operands, these change nothing.
_WIDEST_FACTOR = 2.0**60  # The quotient of two such factors is a normal f32.

type Interval = tuple[Any, Any]


@dataclass(frozen=True)
class Scores:
    """Stands for the first matmul's result, after the steps that attention has arguments for."""

    dtype: np.dtype
    scale: float | Value = 1.0
    cap: float | None = None
    bias: "Node | None" = None


@dataclass(frozen=True)
class Op:
    """Computes one of `OPS` in f32, and rounds it to `dtype`."""

    name: str
    operands: tuple["Node", ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Masked:
    """Gives `shown` where all of the conditions hold, and `fill` elsewhere."""

    shown: "Node"
    visible: Visible
    fill: float


type Node = Scores | Op | Masked | Value | float


def nodes(node: Node, failing: Visible = ()) -> Iterator[Node]:
    """Yields the parts of the expression that count wherever the mask `failing` does not hold."""
    yield node
    for inner in node.operands if isinstance(node, Op) else ():
        yield from nodes(inner, failing)
    if isinstance(node, Masked) and node.visible != failing:
        yield from nodes(node.shown, failing)


def masks_in(node: Node) -> list[Visible]:
    return list(dict.fromkeys(x.visible for x in nodes(node) if isinstance(x, Masked)))


def arrays_in(node: Node | None) -> list[Value]:
    return [] if node is None else [x for x in nodes(node) if isinstance(x, Value)]


def evaluate(node: Node, leaf: Callable[[Any], Any], holds: Callable[[Visible], Any]) -> Any:
    """Computes `node`. `leaf` gives the scores and each array, and `holds` evaluates a mask."""
    if isinstance(node, float):
        return np.float32(node)
    if isinstance(node, Op):
        return _applied(node, *(evaluate(x, leaf, holds) for x in node.operands))
    if isinstance(node, Masked):
        shown = evaluate(node.shown, leaf, holds).astype(np.float32)
        return jnp.where(holds(node.visible), shown, np.float32(node.fill))
    return leaf(node)


def _applied(op: Op, *operands: Any) -> Any:
    with np.errstate(all="ignore"):
        return OPS[op.name](*(x.astype(np.float32) for x in operands)).astype(op.dtype)


def bounds(
    node: Node, leaf: Callable[[Scores | Value], Interval], failing: Visible = (), xp: Any = np
) -> Interval:
    """Bounds the values that are not NaN, wherever the mask `failing` does not hold.

    `leaf` bounds the scores and each array. `xp` is `np`, or `jnp` if those bounds are traced.
    """
    if isinstance(node, float):
        ends = [np.float32(node)]
    elif isinstance(node, Masked):
        shown = () if node.visible == failing else bounds(node.shown, leaf, failing, xp)
        ends = [np.float32(node.fill), *shown]
    elif isinstance(node, Op):
        # Each step, like its rounding, is monotonic in each operand, but for a divisor at zero.
        intervals = [bounds(x, leaf, failing, xp) for x in node.operands]
        ends = [_applied(node, *corner) for corner in itertools.product(*intervals)]
        if node.name == "div":
            has_zero = (intervals[1][0] <= 0) & (intervals[1][1] >= 0)
            ends = [xp.where(has_zero, np.float32(math.nan), x.astype(np.float32)) for x in ends]
    else:
        ends = list(leaf(node))
    ends = [xp.asarray(x, np.float32) for x in ends]
    low, high = (functools.reduce(pick, ends) for pick in (xp.fmin, xp.fmax))
    infinity = np.float32(math.inf)
    return xp.fmax(low, -infinity), xp.fmin(high, infinity)  # Ends of NaN bound nothing.


def without(node: Node, masks: Collection[Visible]) -> Node:
    """Simplifies the expression for places where `masks` hold, and drops steps that do nothing."""
    if isinstance(node, Masked):
        shown = without(node.shown, masks)
        return shown if node.visible in masks else replace(node, shown=shown)
    if not isinstance(node, Op):
        return node
    operands = tuple(without(x, masks) for x in node.operands)
    if all(isinstance(x, float) for x in operands):
        return float(_applied(node, *np.array(operands, np.float32)))
    for kept, other in _orders(node.name, operands):
        if other == _NEUTRAL[node.name]:
            return kept
    return replace(node, operands=operands)


def _orders(name: str, operands: tuple[Node, ...]) -> list[tuple[Any, ...]]:
    """Lists the operands of a binary step in each order that gives the same result."""
    if name in ("add", "mul"):
        return [operands, operands[::-1]]
    return [operands] if name in _NEUTRAL else []


def as_arguments(node: Node) -> Node:
    """Moves the first steps into the `Scores`, where they need no score function.

    Only the roundings of the scale and the cap are skipped. A sum in 16 bits is still rounded,
    since beside a large bias that loses the scores.
    """
    if isinstance(node, Masked):
        return replace(node, shown=as_arguments(node.shown))
    if not isinstance(node, Op):
        return node
    operands = tuple(map(as_arguments, node.operands))
    for scores, *other in _orders(node.name, operands) or [operands]:
        is_open = isinstance(scores, Scores) and scores.bias is None
        if is_open and (joined := _joined(scores, node, *other)):
            return joined
    return replace(node, operands=operands)


def _joined(scores: Scores, op: Op, other: Any = None) -> Node | None:
    if op.name in ("add", "sub") and not (isinstance(other, float) or masks_in(other)):
        biased = replace(scores, bias=other if op.name == "add" else Op("neg", (other,), op.dtype))
        return biased if op.dtype == np.float32 else Op(CAST, (biased,), op.dtype)
    if isinstance(scores.scale, Value):
        return None
    if op.name == "tanh" and not scores.cap:
        return replace(scores, cap=1.0)
    if op.name == "mul" and isinstance(other, Value) and not other.letters:
        return replace(scores, scale=other) if scores == Scores(scores.dtype) else None
    if op.name in ("mul", "div") and isinstance(other, float) and other > 0:
        factor = other if op.name == "mul" else 1 / other
        scale, cap = scores.scale * factor, scores.cap and scores.cap * factor
        if all(1 / _WIDEST_FACTOR < x < _WIDEST_FACTOR for x in (scale, cap) if x is not None):
            return replace(scores, scale=scale, cap=cap)
    return None
