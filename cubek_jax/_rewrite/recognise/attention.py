"""Replaces each attention in a jaxpr. Where one must stay, it leaves the reason for `explain`."""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import jax
from jax import lax

from cubek_jax._compat.tracing import has_constraints
from cubek_jax._rewrite.graph import Equation, Graph, body_of, fuses, opened, spliced
from cubek_jax._rewrite.recognise.matching import NotFusedError, match
from cubek_jax._rewrite.recognise.replacement import Replacement
from cubek_jax._rewrite.recognise.transposable import transposable
from cubek_jax._rewrite.recognise.values import Trail
from cubek_jax._runtime.notes import noted

_RECOGNISED = "recognised by with_kernels"
_JAX_SOFTMAX = "_softmax", inspect.getsourcefile(jax.nn.softmax)


def with_attention(jaxpr: Any) -> list[Equation]:
    """Returns the jaxpr's equations, with one call in place of each attention that is found."""
    dots = [x for x in jaxpr.eqns if x.primitive is lax.dot_general_p]
    if len(dots) < 2:
        return jaxpr.eqns
    reasons: dict[Equation, str] = {}
    softmaxes = list(filter(_is_softmax, jaxpr.eqns))
    trail = _flattened(jaxpr, softmaxes)
    found = {x: each for x in dots if (each := _replacement(trail, x, reasons))}
    if not (found or reasons):
        return jaxpr.eqns
    # JAX's softmax has its own derivative rule, so only those that will be replaced are inlined.
    results = {x for each in found.values() for part in each.match.equations for x in part.outvars}
    trail = _flattened(jaxpr, [x for x in softmaxes if x.outvars[0] in results])
    # Each is matched again, since the one before may have taken a matmul that they shared.
    for last in found:
        if replacement := _replacement(trail, last, reasons):
            try:
                _replace(trail.graph, last, replacement)
            except Exception as error:  # The user's function did trace, so it can stay as it is.
                reasons[last] = f"attention raises {error!r}"
    return [
        _noting(x, f"not fused as attention: {reasons[x]}") if x in reasons else x
        for x in trail.graph.equations
    ]


def _replacement(trail: Trail, last: Equation, reasons: dict[Equation, str]) -> Replacement | None:
    try:
        return Replacement(trail, found) if (found := match(trail, last)) else None
    except NotFusedError as error:
        reasons[last] = str(error)
        return None


def _replace(graph: Graph, last: Equation, replacement: Replacement) -> None:
    call, like = functools.partial(transposable, replacement), _noting(last, _RECOGNISED)
    equations, place = spliced(call, replacement.atoms, last.outvars, like), graph.place(last)
    graph.replace(replacement.match.equations, equations, lambda _: place)


def _is_softmax(equation: Equation) -> bool:
    is_custom = equation.primitive.name == "custom_jvp_call"
    source = is_custom and body_of(equation).debug_info
    return bool(source) and (source.func_name, source.func_filename) == _JAX_SOFTMAX


def _flattened(jaxpr: Any, softmaxes: Collection[Equation]) -> Trail:
    """Inlines those softmaxes, and the small calls that `jnp` makes."""

    def flattened(equation: Equation) -> list[Equation]:
        inner = opened(equation) if _is_small(equation) or equation in softmaxes else [equation]
        return inner if inner == [equation] else [x for each in inner for x in flattened(each)]

    graph = Graph([x for each in jaxpr.eqns for x in flattened(each)], jaxpr.outvars)
    return Trail(graph, dict(zip(jaxpr.constvars, jaxpr.consts, strict=False)))


def _is_small(equation: Equation) -> bool:
    """Says whether this is a `jit` of elementwise work. `jnp.where` may also reshard in one."""
    if equation.primitive.name != "jit" or has_constraints(equation):
        return False
    return all(fuses(x) or x.primitive.name == "reshard" for x in body_of(equation).eqns)


def _noting(equation: Equation, note: str) -> Equation:
    stack = equation.source_info.name_stack.extend(noted(note))
    return equation.replace(source_info=equation.source_info.replace(name_stack=stack))
