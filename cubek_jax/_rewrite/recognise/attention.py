"""Replaces each attention in a jaxpr. Where one must stay, it leaves the reason for `explain`."""

import functools
from collections.abc import Iterator
from typing import Any

from jax import lax

from cubek_jax._rewrite.graph import Atom, Equation, Graph, spliced
from cubek_jax._rewrite.recognise.inlining import exposed, trail_of, why_cut
from cubek_jax._rewrite.recognise.matching import match
from cubek_jax._rewrite.recognise.paths import Path, Paths
from cubek_jax._rewrite.recognise.reasons import RECOGNISED, NotFusedError, noting, with_reasons
from cubek_jax._rewrite.recognise.replacement import Replacement
from cubek_jax._rewrite.recognise.transposable import transposable
from cubek_jax._rewrite.recognise.values import CAST
from cubek_jax._rewrite.recognise.warning import UNFUSED_ATTENTION, marked

# A softmax may hold these after its `exp`, and so may a mask or dropout after the softmax.
_OF_A_SOFTMAX = {CAST, "div", "mul", "select_n", "transpose", "broadcast_in_dim", "squeeze"}


def with_attention(jaxpr: Any) -> Any:
    """Returns the jaxpr, with one call in place of each attention that is found."""
    if not (flat := exposed(jaxpr, _between_matmuls)):
        return jaxpr
    trail, found, reasons = trail_of(flat), dict[Equation, Replacement](), dict[Equation, str]()
    paths, firsts, logits = Paths(trail.graph), set(), dict[Equation, Atom]()
    for path in _between_matmuls(paths):
        last, first = path[0], path[-1]
        # A backward pass reads the weights too, but only the forward pass has the true reason.
        if first in firsts or (last.calls and first.calls):
            continue
        noted = (first if last.calls else last).equation
        logits[noted] = first.equation.outvars[0]
        try:
            if not last.calls and (each := match(trail, last.equation)):
                found[last.equation] = Replacement(trail, each)
            elif paths.is_normalised(path):
                raise NotFusedError(_why_no_softmax(path))
        except NotFusedError as error:
            firsts.add(first)
            reasons[noted] = why_cut(path) or str(error)
    if not (found or reasons):
        return jaxpr
    trail = trail_of(flat, [x for each in found.values() for x in each.match.equations])
    # Each is matched again, since the one before may have taken a matmul that they shared.
    for equation in found:
        try:
            if each := match(trail, equation):
                _replace(trail.graph, equation, Replacement(trail, each))
        except NotFusedError as error:
            reasons[equation] = str(error)
        except Exception as error:  # The user's function did trace, so it can stay as it is.
            reasons[equation] = f"attention raises {error!r}"
    pairs = zip(
        trail.graph.equations, with_reasons(trail.graph, UNFUSED_ATTENTION, reasons), strict=True
    )
    return jaxpr.replace(eqns=[marked(new, logits[x]) if x in reasons else x for x, new in pairs])


def _between_matmuls(paths: Paths) -> Iterator[Path]:
    dots = (x for x in paths.steps() if x.equation.primitive is lax.dot_general_p)
    return filter(None, (paths.behind(dot, x) for dot in dots for x in dot.equation.invars))


def _why_no_softmax(path: Path) -> str:
    """Says why the weights, which come from an `exp` of logits, were not taken for a softmax."""
    dot, names = path[0].equation, [x.name for x in path]
    (summed, _), _ = dot.params["dimension_numbers"]
    if (count := sum(dot.invars[0].aval.shape[x] != 1 for x in summed)) != 1:
        return f"its second matmul sums over {count} axes longer than 1, and attention over one"
    others = [x for x in names[1 : names.index("exp")] if x not in _OF_A_SOFTMAX]
    if foreign := [x for x in others if x != "reshape"]:
        return f"its weights pass through {foreign[0]}"
    reshaped = ", or a reshape splits an axis of its second matmul" * bool(others)
    return f"its weights are not exp(x) / sum(exp(x)) along the keys{reshaped}"


def _replace(graph: Graph, last: Equation, replacement: Replacement) -> None:
    call, like = functools.partial(transposable, replacement), noting(last, RECOGNISED)
    equations, place = spliced(call, replacement.atoms, last.outvars, like), graph.place(last)
    graph.replace(replacement.match.equations, equations, lambda _: place)
