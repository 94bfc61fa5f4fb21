"""Replaces each head and its cross-entropy in a jaxpr, or leaves the reason for `explain`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.cross_entropy.api import linear_cross_entropy
from cubek_jax._rewrite.graph import Atom, Equation, Graph, has_side_effects, is_variable, spliced
from cubek_jax._rewrite.recognise.inlining import exposed, trail_of, why_cut
from cubek_jax._rewrite.recognise.loss.following import Loss, follow
from cubek_jax._rewrite.recognise.loss.forms import LSE, Pick, moved
from cubek_jax._rewrite.recognise.loss.head import Head
from cubek_jax._rewrite.recognise.loss.labels import Outside
from cubek_jax._rewrite.recognise.paths import Path, Paths
from cubek_jax._rewrite.recognise.reasons import RECOGNISED, NotFusedError, noting, with_reasons
from cubek_jax._runtime.frontend.arguments import conform

_TO_THE_LOG = 5  # Casts, a broadcast and `abs` may come between a logsumexp's sum and its log.


def with_cross_entropy(jaxpr: Any) -> Any:
    """Returns the jaxpr, with one call in place of each head whose logits make only a loss."""
    if not (flat := exposed(jaxpr, _to_heads)):
        return jaxpr
    flat = flat.replace(eqns=_needed(flat))
    trail, found, reasons = trail_of(flat), dict[Head, Loss](), dict[Equation, str]()
    for path in _to_heads(Paths(trail.graph)):
        for head in [] if path[-1].calls else _heads(path):
            try:
                found[head] = follow(trail, head)
            except NotFusedError as error:
                reasons.setdefault(head.dot, why_cut(path) or str(error))
    if not (found or reasons):
        return jaxpr
    trail = trail_of(flat, [x for each in found.values() for x in each.equations])
    for head in found:
        try:
            _replace(trail.graph, follow(trail, head))
        except NotFusedError as error:
            reasons[head.dot] = str(error)
        except Exception as error:  # The user's function did trace, so it can stay as it is.
            reasons[head.dot] = f"linear_cross_entropy raises {error!r}"
    return jaxpr.replace(eqns=with_reasons(trail.graph, "not fused as cross-entropy", reasons))


def _to_heads(paths: Paths) -> Iterator[Path]:
    """Yields the way back from each logsumexp to a matmul that could be a head."""
    for step in paths.steps():
        is_sum = step.name == "reduce_sum" and len(step.equation.params["axes"]) == 1
        if is_sum and paths.leads_to(step, {"log"}, _TO_THE_LOG):
            path = paths.behind(step, step.equation.invars[0])
            yield from [path] if path and _heads(path) else []


def _heads(path: Path) -> list[Head]:
    total = path[0].equation
    return Head.readings(path[-1].equation, total.invars[0].aval.shape[total.params["axes"][0]])


def _needed(jaxpr: Any) -> list[Equation]:
    """Drops what nothing reads, such as an accuracy that the caller ignores."""
    read, needed = set(filter(is_variable, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.isdisjoint(equation.outvars):
            read.update(filter(is_variable, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _replace(graph: Graph, loss: Loss) -> None:
    head, results = loss.pick.head, [x.atom for x in loss.results]
    atoms = [
        head.x,
        head.weight,
        loss.pick.labels.indices.atom,
        *(x.atom for x in [head.bias] if x),
    ]
    like = noting(head.dot, RECOGNISED)
    equations = spliced(functools.partial(_computed, loss), atoms, results, like)
    # The call needs the labels, which may be made after something has read the logsumexp.
    last, late, waiting = max(map(graph.place, loss.equations)), set(results), []
    for equation in graph.equations:
        is_early = graph.place(equation) < last and equation not in loss.equations
        if is_early and _reads(equation.invars, late):
            late.update(equation.outvars)
            waiting.append(equation)
    if _reads(atoms, late) or any(map(has_side_effects, waiting)):
        raise NotFusedError("its logsumexp is needed before its labels are known")
    graph.replace([*loss.equations, *waiting], [*equations, *waiting])


def _reads(atoms: Sequence[Atom], variables: set[Atom]) -> bool:
    return not variables.isdisjoint(filter(is_variable, atoms))


def _computed(
    loss: Loss, x: jax.Array, weight: jax.Array, indices: jax.Array, bias: jax.Array | None = None
) -> list[jax.Array]:
    """Computes each of the results, from one call."""
    pick, head, results = loss.pick, loss.pick.head, []
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        bias = None if bias is None else bias.reshape(-1)
        x, weight = head.operands(x, weight, bias)
        x = moved(x, pick.moves, len(weight)).reshape(*pick.labels.shape, len(weight))
        labels = pick.labels.arranged(indices)
        nearest = jnp.clip(labels, 0, head.vocabulary - 1)
        losses, lse = linear_cross_entropy(
            x,
            weight,
            nearest,
            logits_soft_cap=head.cap,
            return_logsumexp=True,
            precision=head.dot.params["precision"] or lax.Precision.DEFAULT,
        )
        losses = losses if bias is None else head.with_hidden_words(losses, bias, nearest)
        symbols = {LSE: lse, pick: _picked(pick, losses, lse, labels == nearest)}
        for atom, form, shape, axes in loss.results:
            total = sum((n * symbols[x] for x, n in form.terms.items()), jnp.zeros_like(lse))
            total = moved(total, form.moves[len(pick.moves) :]).reshape(shape)
            results.append(conform(total.sum(axes), atom.aval))
            if jax.typeof(results[-1]).mat != atom.aval.mat:
                raise NotFusedError("its labels and its logits vary over different mesh axes")
    return results


def _picked(pick: Pick, losses: jax.Array, lse: jax.Array, is_inside: jax.Array) -> jax.Array:
    """Gives a label outside the vocabulary the value and gradient that the program gave it."""
    inside, labels = -pick.factor * losses, pick.labels
    if labels.outside is Outside.NEAREST:
        return inside
    rest = pick.share * lse if pick.share else jnp.float32(0)
    if labels.outside is Outside.NEAREST_WITHOUT_GRADIENT:
        return jnp.where(is_inside, inside, lax.stop_gradient(inside + rest) - rest)
    return jnp.where(is_inside, inside, -rest) + jnp.where(is_inside, 0, labels.fill)
