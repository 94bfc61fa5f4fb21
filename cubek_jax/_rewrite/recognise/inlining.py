"""Inlines the calls that hide the steps of a pattern."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax

from cubek_jax._compat.tracing import has_constraints
from cubek_jax._rewrite.graph import Equation, Graph, body_of, fuses
from cubek_jax._rewrite.inlining import inlined
from cubek_jax._rewrite.recognise.paths import Path, Paths, crossed
from cubek_jax._rewrite.recognise.values import Trail

_CLOSED = {"jit": "a jit that cannot be inlined", "remat2": "a checkpoint"}
_JAXS_OWN = {
    ("_softmax", inspect.getsourcefile(jax.nn.softmax)),
    ("_logsumexp_impl", inspect.getsourcefile(jax.nn.logsumexp)),
}


def exposed(jaxpr: Any, find: Callable[[Paths], Iterable[Path]]) -> Any:
    """Inlines the `jit`s that cut the paths from `find`, and the small ones that `jnp` makes.

    It returns None if there is no path, other than those that lie inside one call.
    """
    equations = jaxpr.eqns
    while True:
        paths = list(find(Paths(Graph(equations, jaxpr.outvars))))
        if not any(crossed(x) or not x[0].calls for x in paths):
            return None
        cutting = {x for path in paths for x in crossed(path) if _is_plain(x)}
        wider = inlined(equations, cutting.__contains__)
        if wider == list(equations):
            return jaxpr.replace(eqns=inlined(equations, _is_small))
        equations = wider


def trail_of(jaxpr: Any, replaced: Collection[Equation] | None = None) -> Trail:
    """Inlines JAX's softmaxes and logsumexps, whose derivative rules change only roundings.

    Those rules are better than the steps' own. So a first search opens every such call, and a
    second one only those that end in one of the `replaced` equations that the first found.
    """
    results = {x for each in replaced or () for x in each.outvars}
    calls = {
        x for x in jaxpr.eqns if _is_jaxs_own(x) and (replaced is None or x.outvars[0] in results)
    }
    graph = Graph(inlined(jaxpr.eqns, lambda x: x in calls or _is_small(x)), jaxpr.outvars)
    return Trail(graph, dict(zip(jaxpr.constvars, jaxpr.consts, strict=False)))


def why_cut(path: Path) -> str | None:
    """Names any call that `exposed` could not inline, and that hides a part of the path."""
    if not (calls := crossed(path)):
        return None
    name = _CLOSED.get(calls[0].primitive.name, "a function with a derivative rule of its own")
    return f"a part of it is inside {name}, and the rest outside"


def _is_jaxs_own(equation: Equation) -> bool:
    is_custom = equation.primitive.name == "custom_jvp_call"
    source = is_custom and body_of(equation).debug_info
    return bool(source) and (source.func_name, source.func_filename) in _JAXS_OWN


def _is_plain(equation: Equation) -> bool:
    return equation.primitive.name == "jit" and not has_constraints(equation)


def _is_small(equation: Equation) -> bool:
    """Says whether this is a `jit` of elementwise work. `jnp.where` may also reshard in one."""
    # Inlining moves a call's constants into a `jit` of their own, which must then stay.
    if not _is_plain(equation) or body_of(equation).constvars:
        return False
    return all(fuses(x) or x.primitive.name == "reshard" for x in body_of(equation).eqns)
