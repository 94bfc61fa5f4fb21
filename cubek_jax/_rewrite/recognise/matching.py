"""Walks back from a matmul, through a softmax and the work on its logits, to another matmul."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubek_jax._core import FLOATS
from cubek_jax._ops.attention.problem import MAX_HEAD_DIM
from cubek_jax._rewrite.graph import Equation, Graph, has_fixed_shape
from cubek_jax._rewrite.recognise import logits
from cubek_jax._rewrite.recognise.conditions import Condition, Visible, conjuncts, two_valued
from cubek_jax._rewrite.recognise.logits import OPS, Masked, Node, Op, Scores
from cubek_jax._rewrite.recognise.matmuls import signature_of
from cubek_jax._rewrite.recognise.reasons import NotFusedError
from cubek_jax._rewrite.recognise.values import CAST, Trail, Value, grouped, labelled
from cubek_jax._rewrite.views import Strided

_DIM = "D"
_STEPS_AFTER, _STEPS_BEFORE = 4, 16  # This many steps may follow the softmax, and lead to it.
_BIAS_DEPTH = 6  # A bias is searched for a mask this many steps back.
_NO_SINK = "its weights are sliced, other than to drop one sink that was joined on just before"


class Softmax(NamedTuple):
    """Describes a softmax, and what is done to its weights on their way to the second matmul."""

    logits: Value
    summed: Visible  # The softmax's sum counts only the keys where these conditions hold.
    kept: Visible = ()  # Afterwards a weight is set to zero unless these hold.
    factor: float = 1.0  # The weights that are kept are multiplied by this.
    sinks: Node | None = None  # Each row's softmax has this logit too, and its weight is dropped.


@dataclass(frozen=True)
class Match:
    """Describes the attention that a user's equations compute."""

    query: Value
    key: Value
    value: Value
    result: Value
    keys: str  # This is the letter of the keys' axis.
    logits: Node
    softmax: Softmax
    precisions: tuple[Any, Any]
    equations: tuple[Equation, ...]  # These are all that touch a logit or a weight.


def match(trail: Trail, equation: Equation) -> Match | None:
    """Returns the attention that ends in this `dot_general`, or None if it reads no softmax."""
    if not all(has_fixed_shape(x) and x.aval.size for x in equation.invars):
        return None
    signature = signature_of(equation)
    operands = list(map(labelled, equation.invars, signature.inputs))
    summed = operands[0].letters - set(signature.output)
    if len(summed) != 1:
        return None
    (keys,) = summed
    for weights, value in operands, operands[::-1]:
        if softmax := _softmax_behind(trail, weights, keys):
            return _completed(trail, equation, softmax, value, keys)
    return None


def _softmax_behind(trail: Trail, x: Value, keys: str, room: int = _STEPS_AFTER) -> Softmax | None:
    name, operands = trail.step(x, casts=True)
    if name == "div" and (softmax := _as_softmax(trail, operands[0], operands[1], keys)):
        return softmax
    if name in ("slice", "split"):
        return _with_sinks(trail, trail.source(x, casts=True), keys)
    for at, operand in enumerate(operands if room and name != "dot_general" else ()):
        found = operand.letters == x.letters and _softmax_behind(trail, operand, keys, room - 1)
        if found:
            kept, factor = _weighing(trail, name, operands, at)
            return found._replace(kept=(*found.kept, *kept), factor=found.factor * factor)
    return None


def _with_sinks(trail: Trail, weights: Value, keys: str) -> Softmax | None:
    """Describes the weights that are left of a softmax's, when a sink's is cut off at one end."""
    cut, groups = trail.producer(weights), weights.groups
    whole = grouped(cut.invars[0], groups)
    name, operands = trail.step(whole, casts=True)
    if name != "div" or not (softmax := _as_softmax(trail, operands[0], operands[1], keys)):
        return None
    joined = softmax.logits
    while (step := trail.step(joined))[0] == CAST and joined.dtype == "float32":
        (joined,) = step[1]
    joined, error = trail.source(joined), NotFusedError(_NO_SINK)
    if step[0] != "concatenate" or joined.letters != whole.letters or softmax.summed:
        raise error
    join = trail.producer(joined)
    parts = [grouped(x, joined.groups) for x in join.invars]
    if len(parts) != 2 or joined.letters_of(join.params["dimension"]) != keys:
        raise error
    # The weights that are kept must be exactly those of one part, and the other has one column.
    view = Strided.whole(cut.invars[0].aval.shape).after(cut, weights.atom)
    view = view and view.reshaped(weights.shape)
    starts = [0, view.strides[weights.axes.index(keys)]] if view else []
    for start, kept, sinks in zip(starts, parts, parts[::-1], strict=False):
        is_kept = view and view.offset == start and _sizes(kept) == _sizes(weights)
        if is_kept and keys not in sinks.letters:
            node = _term(trail, sinks)
            return Softmax(kept, (), sinks=sinks if logits.masks_in(node) else node)
    raise error


def _sizes(x: Value) -> dict[str, int]:
    return {c: n for c, n in zip(x.axes, x.shape, strict=True) if n != 1}


def _weighing(trail: Trail, name: str, operands: list[Value], at: int) -> tuple[Visible, float]:
    """Says where a step keeps the weights, which are its operand `at`, and how it scales them."""
    if (choice := _choice(trail, name, operands, at)) and choice[1] == 0:
        return choice[0], 1.0
    if name == "mul" or (name, at) == ("div", 0):
        if factor := trail.constant(other := operands[1 - at]):
            return (), factor if name == "mul" else 1 / factor
        if name == "mul" and (x := two_valued(trail, other)) and bool(x.on) != bool(x.off):
            return conjuncts(trail, x.flag, bool(x.off)), x.on + x.off
    raise NotFusedError(f"its weights pass through {name}")


def _choice(trail: Trail, op: str, operands: list[Value], at: int) -> tuple[Visible, float] | None:
    """Returns the condition and constant of a `where` that picks operand `at` or a constant."""
    is_where = op == "select_n" and len(operands) == 3 and at > 0
    if not is_where or (fill := trail.constant(operands[3 - at])) is None:
        return None
    return conjuncts(trail, operands[0], at == 1), fill


def _as_softmax(trail: Trail, top: Value, bottom: Value, keys: str) -> Softmax | None:
    """Describes `top / bottom`, if that is a softmax along the keys."""
    name, exponents = trail.step(top, casts=True)
    if name != "exp" or not (terms := _reduced(trail, bottom, keys, "sum")):
        return None
    (name, chosen), summed = trail.step(terms, casts=True), tuple[Condition, ...]()
    # `softmax(where=)` sums only some of the terms.
    if (choice := _choice(trail, name, chosen, 2)) and choice[1] == 0:
        terms, summed = chosen[2], choice[0]
    if trail.source(terms, casts=True) != trail.source(top, casts=True):
        return None
    name, operands = trail.step(exponents[0], casts=True)
    is_shifted = name == "sub" and keys not in trail.source(operands[1], casts=True).letters
    return Softmax(_unshifted(trail, operands[0] if is_shifted else exponents[0], keys), summed)


def _unshifted(trail: Trail, x: Value, keys: str) -> Value:
    """Returns what `x` was before its maximum was subtracted, as some do ahead of a softmax."""
    name, operands = trail.step(x, casts=True)
    if name != "sub":
        return x
    name, stopped = trail.step(operands[1])
    terms = _reduced(trail, stopped[0] if name == "stop_gradient" else operands[1], keys, "max")
    return operands[0] if terms and trail.source(terms) == trail.source(operands[0]) else x


def _reduced(trail: Trail, total: Value, keys: str, how: str) -> Value | None:
    """Returns the array whose sum or max `total` is, if that is taken along the keys alone."""
    total = trail.source(total, casts=how == "sum")
    if trail.step(total)[0] != f"reduce_{how}" or keys in total.letters:
        return None
    (terms,), axes = trail.producer(total).invars, trail.producer(total).params["axes"]
    if len(axes) != 1:
        return None
    return grouped(terms, [*total.groups[: axes[0]], ((keys, 0),), *total.groups[axes[0] :]])


def _scores_behind(trail: Trail, value: Value, room: int = _STEPS_BEFORE) -> tuple[Value, Node]:
    """Returns the first matmul's result, and `value` as an expression of it."""
    source, (name, _) = trail.source(value), trail.step(value)
    if source.letters != value.letters or not name:
        raise NotFusedError("its logits do not come from a matmul")
    if name == "dot_general" and source.dtype.name in FLOATS:
        return source, Scores(source.dtype)
    if name == "reshape":
        raise NotFusedError("a reshape of its logits splits an axis of its second matmul")
    hint = "; score_mod takes any elementwise function" * bool(trail.step(value)[1])
    error = NotFusedError(f"its logits pass through {name}{hint}")
    operands, build = _step(trail, source)
    for operand in dict.fromkeys(operands[: 1 if name == "div" else 2] if room else ()):
        try:
            scores, node = _scores_behind(trail, operand, room - 1)
        except NotFusedError as deeper:
            error = deeper if operand.letters == value.letters else error
            continue
        at = operands.index(operand)
        parts = (node if n == at else _term(trail, x) for n, x in enumerate(operands))
        return scores, build(*parts)
    raise error


def _term(trail: Trail, value: Value, room: int = _BIAS_DEPTH) -> Node:
    """Takes a bias or a factor apart only as far as its masks, which then need no array."""
    value = trail.source(value)
    if (number := trail.constant(value)) is not None:
        return number
    if not (value.letters and room):
        return value
    if found := two_valued(trail, value):
        # Of 0 and -1e9, or of 1 and 0, the number nearer to 1 is for the keys that are visible.
        is_negated = abs(found.off - 1) < abs(found.on - 1)
        shown, fill = (found.off, found.on) if is_negated else (found.on, found.off)
        return _masked(conjuncts(trail, found.flag, is_negated), fill, shown)
    operands, build = _step(trail, value)
    node = build(*(_term(trail, x, room - 1) for x in operands))
    is_cast = trail.step(value)[0] == CAST  # It may follow a broadcast.
    return node if operands and (is_cast or logits.masks_in(node)) else value


def _step(trail: Trail, value: Value) -> tuple[list[Value], Callable[..., Node]]:
    """Returns the floats that `value` is made from, and a function that joins their nodes."""
    name, operands = trail.step(value)
    if name in OPS and all(x.dtype.name in FLOATS for x in (value, *operands)):
        is_exact = name == CAST and value.dtype == "float32"
        return operands, lambda *nodes: nodes[0] if is_exact else Op(name, nodes, value.dtype)
    for at in (1, 2) if value.dtype.name in FLOATS else ():
        if choice := _choice(trail, name, operands, at):
            return [operands[at]], functools.partial(_masked, *choice)
    return [], lambda: value


def _masked(visible: Visible, fill: float, shown: Node) -> Node:
    return Masked(shown, visible, fill) if visible else shown


def _completed(trail: Trail, last: Equation, softmax: Softmax, value: Value, keys: str) -> Match:
    """Finds the queries and keys behind a softmax, and checks that attention can take them."""
    scores, node = _scores_behind(trail, softmax.logits)
    if not set(softmax.summed) <= set(softmax.kept):
        raise NotFusedError("its softmax sums over other keys than its mask leaves")
    node = _masked(softmax.summed, -math.inf, node)
    result = labelled(last.outvars[0], signature_of(last).output)
    first, signature = trail.producer(scores), signature_of(trail.producer(scores))
    groups = dict(zip(signature.output, scores.groups, strict=True))
    factors = (
        grouped(atom, (groups.get(c, ((_DIM, 0),)) for c in axes))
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
        dims = (n for c, n in zip(x.axes, x.shape, strict=True) if c in (_DIM, *own))
        if (dim := next(dims, 1)) > MAX_HEAD_DIM:
            raise NotFusedError(f"its head dim is {dim}, and the kernels take {MAX_HEAD_DIM}")
    if result.dtype.name not in FLOATS:
        raise NotFusedError(f"it gives {result.dtype}")
    precisions = first.params["precision"], last.params["precision"]
    between = _between(trail.graph, first, last)
    conditions = (x.value for each in (softmax.kept, *logits.masks_in(node)) for x in each)
    read = value, *logits.arrays_in(node), *logits.arrays_in(softmax.sinks), *conditions
    if any(trail.graph.producer(x.atom) in between for x in read):
        raise NotFusedError("its logits are used elsewhere")
    return Match(query, key, value, result, keys, node, softmax, precisions, between)


def _between(graph: Graph, first: Equation, last: Equation) -> tuple[Equation, ...]:
    """Lists `first` and all that depends on it, up to `last`. Nothing else may need those."""
    found, pending = {first: None}, [first]
    while pending:
        for reader in (x for result in pending.pop().outvars for x in graph.readers(result)):
            if reader is None or reader.effects:
                raise NotFusedError("its weights or its logits are used elsewhere")
            if reader is not last and reader not in found:
                found[reader] = None
                pending.append(reader)
    return (*found, last)
