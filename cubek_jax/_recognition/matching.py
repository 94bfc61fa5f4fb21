"""Walks back from a matmul: through a softmax and what was done to its logits, to another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubek_jax._core import FLOATS, Signature
from cubek_jax._fusion.graph import Atom, Equation, Graph, has_fixed_shape, is_variable
from cubek_jax._ops.attention.problem import MAX_HEAD_DIM
from cubek_jax._ops.matmul.api import signature_of
from cubek_jax._recognition.conditions import Condition, conjuncts
from cubek_jax._recognition.values import Trail, Value, labelled

_HIGHEST_FILL = -9_900  # -1e4 in bf16 is below this.
_DIM = "D"
_SEARCH_DEPTH, _MAX_STAGES = 4, 12  # After the softmax, and before it.


class NotFusedError(Exception):
    """There is a softmax between two matmuls, and this is why it stays as it is."""


class Times(NamedTuple):
    factor: float | Value
    divides: bool = False


class Tanh(NamedTuple):
    pass


class Plus(NamedTuple):
    bias: Value
    subtracts: bool = False


class Hide(NamedTuple):
    """Where the conditions fail, a logit becomes `fill`, or has it added."""

    visible: tuple[Condition, ...]
    fill: float
    adds: Any = None  # The dtype of the sum.


type Stage = Times | Tanh | Plus | Hide


class Weights(NamedTuple):
    """What is done to them after the softmax."""

    kept: tuple[Condition, ...] = ()
    factor: float = 1.0
    summed: tuple[Condition, ...] = ()  # Where its denominator counts a term.


@dataclass(frozen=True)
class Match:
    query: Value
    key: Value
    value: Value
    result: Value
    keys: str  # Their letter.
    stages: tuple[Stage, ...]  # From the first matmul to the softmax.
    weights: Weights
    precisions: tuple[Any, Any]
    equations: tuple[Equation, ...]  # All that have a logit or a weight in them.


def match(trail: Trail, equation: Equation) -> Match | None:
    """The attention that ends in this `dot_general`, or None if neither operand is a softmax."""
    if not all(map(has_fixed_shape, equation.invars)):
        return None
    signature = _signature(equation)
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


def _signature(equation: Equation) -> Signature:
    lhs, rhs = (x.aval.ndim for x in equation.invars)
    return signature_of(lhs, rhs, equation.params["dimension_numbers"])


def _softmax_behind(
    trail: Trail, value: Value, keys: str, after: Weights, depth: int = _SEARCH_DEPTH
) -> tuple[Value, Weights] | None:
    """The logits, and what was done to their softmax."""
    name, operands = trail.step(value, casts=True)
    if name == "div" and (softmax := _logits_of(trail, operands[0], operands[1], keys)):
        return softmax[0], after._replace(summed=softmax[1])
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
    inner, parts = trail.step(other)
    if name == "mul" and inner == "div" and (divisor := trail.constant(parts[1])):
        kept = tuple(conjuncts(trail, parts[0]))
        return Weights(kept, 1 / divisor) if all(x.value.dtype == bool for x in kept) else None
    return None


def _logits_of(
    trail: Trail, top: Value, bottom: Value, keys: str
) -> tuple[Value, tuple[Condition, ...]] | None:
    """Those of `top / bottom`, if that is a softmax along the keys; and which of them it sums."""
    name, exponents = trail.step(top, casts=True)
    if name != "exp" or not (terms := _reduced(trail, bottom, "reduce_sum", keys)):
        return None
    (name, chosen), summed = trail.step(terms, casts=True), tuple[Condition, ...]()
    if name == "select_n" and trail.constant(chosen[1]) == 0:  # As in `softmax(where=)`.
        terms, summed = chosen[2], tuple(conjuncts(trail, chosen[0]))
    if trail.source(terms, casts=True) != trail.source(top, casts=True):
        return None
    name, operands = trail.step(exponents[0], casts=True)
    is_shifted = name == "sub" and keys not in trail.source(operands[1], casts=True).letters
    return operands[0] if is_shifted else exponents[0], summed


def _resembles_a_softmax(graph: Graph, atom: Atom) -> bool:
    """Whether a few steps, with an exponential and a reduction among them, lead to a matmul."""
    names, level = set(), {atom}
    for _ in range(2 * _MAX_STAGES):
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


def _scores_behind(
    trail: Trail, value: Value, room: int = _MAX_STAGES
) -> tuple[Value, tuple[Stage, ...]]:
    name, operands = trail.step(value, casts=True)
    if trail.source(value, casts=True).letters != value.letters or not name:
        raise NotFusedError("its logits do not come from a matmul")
    if name == "dot_general":
        return trail.source(value, casts=True), ()
    error = NotFusedError(f"its logits pass through {name}; score_mod takes any such function")
    for at, stage in _readings(trail, name, operands) if room else ():
        try:
            scores, stages = _scores_behind(trail, operands[at], room - 1)
            return scores, (*stages, stage)
        except NotFusedError as deeper:
            error = deeper if operands[at].letters == value.letters else error
    raise error


def _readings(trail: Trail, name: str, operands: list[Value]) -> Iterator[tuple[int, Stage]]:
    """Each operand that could be the logits, and what the equation would then be doing to them."""
    if name == "tanh":
        yield 0, Tanh()
    for at in {"add": (0, 1), "mul": (0, 1), "sub": (0,), "div": (0,)}.get(name, ()):
        other = trail.source(operands[1 - at])
        if name in ("add", "sub"):
            yield at, (name == "add" and _added_mask(trail, other)) or Plus(other, name == "sub")
        elif not other.letters:
            yield at, Times(trail.constant(other) or other, name == "div")
    for at in (1, 2) if name == "select_n" and len(operands) == 3 else ():
        if (fill := trail.constant(operands[3 - at])) is not None and fill <= _HIGHEST_FILL:
            yield at, Hide(tuple(conjuncts(trail, operands[0], at == 1)), fill)


def _added_mask(trail: Trail, bias: Value) -> Hide | None:
    name, operands = trail.step(bias)
    if name == "convert_element_type" and operands[0].dtype.itemsize <= bias.dtype.itemsize:
        narrow = _added_mask(trail, operands[0])
        return narrow and narrow._replace(adds=bias.dtype.name)
    numbers = list(map(trail.constant, operands[1:])) if name == "select_n" else []
    if len(numbers) != 2 or None in numbers or 0 not in numbers:
        return None
    fill, visible = sum(filter(None, numbers)), conjuncts(trail, operands[0], numbers[0] == 0)
    return Hide(tuple(visible), fill, adds=bias.dtype.name) if fill <= _HIGHEST_FILL else None


def _completed(
    trail: Trail,
    last: Equation,
    logits: Value,
    weights: Weights,
    value: Value,
    result: Value,
    keys: str,
) -> Match:
    scores, stages = _scores_behind(trail, logits)
    first, signature = trail.producer(scores), _signature(trail.producer(scores))
    letters = dict(zip(signature.output, scores.axes, strict=True))
    factors = (
        labelled(atom, "".join(letters.get(c, _DIM) for c in axes))
        for atom, axes in zip(first.invars, signature.inputs, strict=True)
    )
    query, key = sorted(factors, key=lambda x: keys in x.letters)
    own = value.letters - scores.letters
    is_attention = (
        keys not in query.letters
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
    precisions = first.params["precision"], last.params["precision"]
    between = _between(trail.graph, first, last)
    if any(trail.graph.producer(x.atom) in between for x in (value, *_others(stages, weights))):
        raise NotFusedError("its logits are used elsewhere")
    return Match(query, key, value, result, keys, stages, weights, precisions, between)


def _others(stages: tuple[Stage, ...], weights: Weights) -> Iterator[Value]:
    """The arrays that act on the logits and the weights."""
    yield from (x.value for x in weights.kept)
    for stage in stages:
        if isinstance(stage, Hide):
            yield from (x.value for x in stage.visible)
        yield from (x for x in stage if isinstance(x, Value))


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
