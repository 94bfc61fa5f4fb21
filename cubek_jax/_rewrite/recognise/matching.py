"""Walks back from a matmul: through a softmax and what was done to its logits, to another."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubek_jax._core import FLOATS
from cubek_jax._ops.attention.problem import MAX_HEAD_DIM
from cubek_jax._rewrite.graph import Atom, Equation, Graph, has_fixed_shape, is_variable
from cubek_jax._rewrite.recognise.conditions import Condition, conjuncts, two_valued
from cubek_jax._rewrite.recognise.logits import (
    OPS,
    Masked,
    Node,
    Op,
    Scores,
    Visible,
    arrays_in,
    masks_in,
)
from cubek_jax._rewrite.recognise.matmuls import signature_of
from cubek_jax._rewrite.recognise.values import CAST, Trail, Value, labelled

_DIM = "D"
_SEARCH_DEPTH, _MAX_STEPS = 4, 16  # After the softmax, and before it.
_BIAS_DEPTH = 6  # How far back a mask is looked for in a bias.


class NotFusedError(Exception):
    """There is a softmax between two matmuls, and this is why it stays as it is."""


class Weights(NamedTuple):
    """What is done to them after the softmax."""

    kept: Visible = ()
    factor: float = 1.0


@dataclass(frozen=True)
class Match:
    query: Value
    key: Value
    value: Value
    result: Value
    keys: str  # Their letter.
    logits: Node
    weights: Weights
    precisions: tuple[Any, Any]
    equations: tuple[Equation, ...]  # All that have a logit or a weight in them.


def match(trail: Trail, equation: Equation) -> Match | None:
    """The attention that ends in this `dot_general`, or None if neither operand is a softmax."""
    if not all(map(has_fixed_shape, equation.invars)):
        return None
    signature = signature_of(equation)
    operands = list(map(labelled, equation.invars, signature.inputs))
    summed = operands[0].letters - set(signature.output)
    if len(summed) != 1:
        return None
    (keys,) = summed
    for weights, value in operands, operands[::-1]:
        if found := _softmax_behind(trail, weights, keys, Weights()):
            result = labelled(equation.outvars[0], signature.output)
            return _completed(trail, equation, *found, value, result, keys)
    if any(_resembles_a_softmax(trail.graph, x.atom) for x in operands):
        raise NotFusedError("its weights are not exp(x) / sum(exp(x)) along the keys")
    return None


def _softmax_behind(
    trail: Trail, value: Value, keys: str, after: Weights, depth: int = _SEARCH_DEPTH
) -> tuple[Value, Visible, Weights] | None:
    """The logits, which of them their softmax sums, and what was done to it."""
    name, operands = trail.step(value, casts=True)
    if name == "div" and (softmax := _logits_of(trail, operands[0], operands[1], keys)):
        return *softmax, after
    for at, operand in enumerate(operands if depth else ()):
        if operand.letters != value.letters or name == "dot_general":
            continue
        change = _weighing(trail, name, operands, at)
        total = change and Weights(change.kept + after.kept, change.factor * after.factor)
        if found := _softmax_behind(trail, operand, keys, total or after, depth - 1):
            if not total:
                raise NotFusedError(f"its weights pass through {name}")
            return found
    return None


def _weighing(trail: Trail, name: str, operands: list[Value], at: int) -> Weights | None:
    """What an equation does to its operand `at`, if it only zeroes or scales it."""
    if name == "select_n" and at and len(operands) == 3 and trail.constant(operands[3 - at]) == 0:
        return Weights(tuple(conjuncts(trail, operands[0], at == 1)))
    if name != "mul" and (name, at) != ("div", 0):
        return None
    if factor := trail.constant(other := operands[1 - at]):
        return Weights(factor=factor if name == "mul" else 1 / factor)
    if name == "mul" and (found := two_valued(trail, other)) and bool(found.on) != bool(found.off):
        return Weights(tuple(conjuncts(trail, found.flag, bool(found.off))), found.on + found.off)
    return None


def _logits_of(trail: Trail, top: Value, bottom: Value, keys: str) -> tuple[Value, Visible] | None:
    """Those of `top / bottom`, if that is a softmax along the keys; and which of them it sums."""
    name, exponents = trail.step(top, casts=True)
    if name != "exp" or not (terms := _reduced(trail, bottom, "reduce_sum", keys)):
        return None
    (name, chosen), summed = trail.step(terms, casts=True), tuple[Condition, ...]()
    # `softmax(where=)` sums only some of the terms.
    if name == "select_n" and len(chosen) == 3 and trail.constant(chosen[1]) == 0:
        terms, summed = chosen[2], tuple(conjuncts(trail, chosen[0]))
    if trail.source(terms, casts=True) != trail.source(top, casts=True):
        return None
    name, operands = trail.step(exponents[0], casts=True)
    is_shifted = name == "sub" and keys not in trail.source(operands[1], casts=True).letters
    return operands[0] if is_shifted else exponents[0], summed


def _resembles_a_softmax(graph: Graph, atom: Atom) -> bool:
    """Whether a few steps, with an exponential and a reduction among them, lead to a matmul."""
    names, level = set(), {atom}
    for _ in range(2 * _MAX_STEPS):
        equations = set(filter(None, map(graph.producer, level)))
        names |= {x.primitive.name for x in equations}
        level = {
            x
            for each in equations
            if each.primitive.name != "dot_general"
            for x in each.invars
            if is_variable(x)
        }
    return {"exp", "dot_general"} <= names and bool({"reduce_max", "reduce_sum"} & names)


def _reduced(trail: Trail, value: Value, reduction: str, keys: str) -> Value | None:
    """What `value` is a reduction of, along the keys alone."""
    value = trail.source(value, casts=True)
    equation = trail.producer(value)
    if not equation or equation.primitive.name != reduction or keys in value.letters:
        return None
    (at, *others), axes = equation.params["axes"] or [None], value.axes
    return (
        None if others or at is None else labelled(equation.invars[0], axes[:at] + keys + axes[at:])
    )


def _scores_behind(trail: Trail, value: Value, room: int = _MAX_STEPS) -> tuple[Value, Node]:
    """The first matmul's result, and `value` as an expression of it."""
    source, (name, _) = trail.source(value), trail.step(value)
    if source.letters != value.letters or not name:
        raise NotFusedError("its logits do not come from a matmul")
    if name == "dot_general" and source.dtype.name in FLOATS:
        return source, Scores(source.dtype)
    error = NotFusedError(f"its logits pass through {name}; score_mod takes any such function")
    operands, build = _step(trail, source)
    for operand in dict.fromkeys(operands[: 1 if name == "div" else 2] if room else ()):
        try:
            scores, node = _scores_behind(trail, operand, room - 1)
        except NotFusedError as deeper:
            error = deeper if operand.letters == value.letters else error
            continue
        at = operands.index(operand)
        return scores, build(
            *(node if n == at else _term(trail, x) for n, x in enumerate(operands))
        )
    raise error


def _term(trail: Trail, value: Value, room: int = _BIAS_DEPTH) -> Node:
    """A bias or a factor. It is taken apart only as far as its masks, which then need no array."""
    value = trail.source(value)
    if (number := trail.constant(value)) is not None:
        return number
    if not (value.letters and room):
        return value
    if found := two_valued(trail, value):
        # Of 0 and -1e9, or of 1 and 0, the number nearer to 1 is for the keys that are visible.
        is_negated = abs(found.off - 1) < abs(found.on - 1)
        shown, fill = (found.off, found.on) if is_negated else (found.on, found.off)
        return _masked(tuple(conjuncts(trail, found.flag, is_negated)), fill, shown)
    operands, build = _step(trail, value)
    node = build(*(_term(trail, x, room - 1) for x in operands))
    is_cast = trail.step(value)[0] == CAST  # It may follow a broadcast.
    return node if operands and (is_cast or masks_in(node)) else value


def _step(trail: Trail, value: Value) -> tuple[list[Value], Callable[..., Node]]:
    """The floats that `value` is made from, if an expression can say how; and what says it."""
    name, operands = trail.step(value)
    if name in OPS and all(x.dtype.name in FLOATS for x in (value, *operands)):
        is_exact = name == CAST and value.dtype == "float32"
        return operands, lambda *nodes: nodes[0] if is_exact else Op(name, nodes, value.dtype)
    for at in (1, 2) if name == "select_n" and len(operands) == 3 else ():
        if value.dtype.name in FLOATS and (fill := trail.constant(operands[3 - at])) is not None:
            visible = tuple(conjuncts(trail, operands[0], at == 1))
            return [operands[at]], functools.partial(_masked, visible, fill)
    return [], lambda: value


def _masked(visible: Visible, fill: float, shown: Node) -> Node:
    return Masked(shown, visible, fill) if visible else shown


def _completed(
    trail: Trail,
    last: Equation,
    logits: Value,
    summed: Visible,
    weights: Weights,
    value: Value,
    result: Value,
    keys: str,
) -> Match:
    scores, node = _scores_behind(trail, logits)
    if not set(summed) <= set(weights.kept):
        raise NotFusedError("its softmax sums over other keys than its mask leaves")
    node = _masked(summed, -math.inf, node)
    first, signature = trail.producer(scores), signature_of(trail.producer(scores))
    letters = dict(zip(signature.output, scores.axes, strict=True))
    factors = (
        labelled(atom, "".join(letters.get(c, _DIM) for c in axes))
        for atom, axes in zip(first.invars, signature.inputs, strict=True)
    )
    query, key = sorted(factors, key=lambda x: keys in x.letters)
    own = value.letters - scores.letters
    is_attention = (
        keys in key.letters - query.letters
        and query.axes.count(_DIM) <= 1
        and len(own) <= 1
        and key.letters - {_DIM} == value.letters - own
        and key.letters - {keys} <= query.letters
        and result.letters == (scores.letters | own) - {keys}
    )
    if not is_attention:
        raise NotFusedError("its queries, keys and values do not have attention's axes")
    for x in query, key, value:
        if x.dtype.name not in FLOATS or not x.atom.aval.size:
            raise NotFusedError(f"it multiplies {x.atom.aval.str_short()}")
        dims = (n for c, n in zip(x.axes, x.atom.aval.shape, strict=True) if c in (_DIM, *own))
        if (dim := next(dims, 1)) > MAX_HEAD_DIM:
            raise NotFusedError(f"its head dim is {dim}, and the kernels take {MAX_HEAD_DIM}")
    if result.dtype.name not in FLOATS:
        raise NotFusedError(f"it gives {result.dtype}")
    precisions = first.params["precision"], last.params["precision"]
    between = _between(trail.graph, first, last)
    conditions = (x.value for each in (weights.kept, *masks_in(node)) for x in each)
    if any(trail.graph.producer(x.atom) in between for x in (value, *arrays_in(node), *conditions)):
        raise NotFusedError("its logits are used elsewhere")
    return Match(query, key, value, result, keys, node, weights, precisions, between)


def _between(graph: Graph, first: Equation, last: Equation) -> tuple[Equation, ...]:
    found, pending = {first: None}, [first]
    while pending:
        for reader in (x for result in pending.pop().outvars for x in graph.readers(result)):
            if reader is None or reader.effects:
                raise NotFusedError("its weights or its logits are used elsewhere")
            if reader is not last and reader not in found:
                found[reader] = None
                pending.append(reader)
    return (*found, last)
