"""Replaces each attention in a jaxpr, and notes on any that stays why it does."""

import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from cubek_jax._compat.tracing import has_constraints
from cubek_jax._rewrite.graph import Equation, Graph, body_of, fuses, inlined, is_variable, spliced
from cubek_jax._rewrite.recognise.matching import NotFusedError, match
from cubek_jax._rewrite.recognise.replacement import Replacement
from cubek_jax._rewrite.recognise.transposable import transposable
from cubek_jax._rewrite.recognise.values import Trail
from cubek_jax._runtime.notes import noted

_RECOGNISED = "recognised by with_kernels"
_JAX_SOFTMAX = "_softmax", inspect.getsourcefile(jax.nn.softmax)


def with_attention(jaxpr: Any) -> Any:
    if sum(x.primitive is lax.dot_general_p for x in jaxpr.eqns) < 2:
        return jaxpr
    # JAX's softmax has a derivative rule of its own, which one that stays must keep.
    softmaxes = [x for x in jaxpr.eqns if _is_softmax(x)]
    trail = _opened(jaxpr, softmaxes)
    outcomes = dict(
        _outcomes(trail, [x for x in trail.graph.equations if x.primitive is lax.dot_general_p])
    )
    if not outcomes:
        return jaxpr
    fused = (x for x in outcomes.values() if isinstance(x, Replacement))
    results = {x for each in fused for equation in each.match.equations for x in equation.outvars}
    trail = _opened(jaxpr, [x for x in softmaxes if x.outvars[0] in results])
    # Each is matched again, since the one before may have taken a matmul that they shared.
    for equation, outcome in _outcomes(
        trail, [x for x, y in outcomes.items() if isinstance(y, Replacement)]
    ):
        if isinstance(outcome, Replacement):
            outcome = _replace(trail.graph, equation, outcome)
        outcomes[equation] = outcome
    reasons = {x: why for x, why in outcomes.items() if isinstance(why, NotFusedError)}
    return jaxpr.replace(
        eqns=[
            _noting(x, f"not fused as attention: {reasons[x]}") if x in reasons else x
            for x in trail.graph.equations
        ]
    )


def _replace(graph: Graph, last: Equation, replacement: Replacement) -> Replacement | NotFusedError:
    """The function itself was traced, so whatever attention refuses is a reason to leave it."""
    call, like = functools.partial(transposable, replacement), _noting(last, _RECOGNISED)
    try:
        equations = spliced(call, replacement.atoms, last.outvars, like)
    except Exception as error:
        return NotFusedError(f"attention raises {error!r}")
    place = graph.place(last)
    graph.replace(replacement.match.equations, equations, lambda _: place)
    return replacement


def _outcomes(
    trail: Trail, matmuls: Sequence[Equation]
) -> Iterator[tuple[Equation, Replacement | NotFusedError]]:
    for equation in matmuls:
        try:
            if found := match(trail, equation):
                yield equation, Replacement(trail, found)
        except NotFusedError as error:
            yield equation, error


def _is_softmax(equation: Equation) -> bool:
    is_custom = equation.primitive.name == "custom_jvp_call"
    source = is_custom and body_of(equation).debug_info
    return bool(source) and (source.func_name, source.func_filename) == _JAX_SOFTMAX


def _opened(jaxpr: Any, softmaxes: Collection[Equation]) -> Trail:
    """With those calls inlined, and the small ones that `jnp` makes."""

    def flattened(equation: Equation) -> list[Equation]:
        opens = _is_small(equation) or equation in softmaxes
        if not opens or not _gives_new_arrays(body_of(equation)):
            return [equation]
        inner = inlined(body_of(equation), equation.invars, equation.outvars, equation)
        return [x for each in inner for x in flattened(each)]

    graph = Graph([x for each in jaxpr.eqns for x in flattened(each)], jaxpr.outvars)
    return Trail(graph, dict(zip(jaxpr.constvars, jaxpr.consts, strict=False)))


def _is_small(equation: Equation) -> bool:
    """On Explicit axes, `jnp.where` also reshards its operands to agree."""
    if equation.primitive.name != "jit" or has_constraints(equation):
        return False
    return all(fuses(x) or x.primitive.name == "reshard" for x in body_of(equation).eqns)


def _gives_new_arrays(body: Any) -> bool:
    results = set(filter(is_variable, body.outvars)) - set(body.invars)
    return len(results) == len(body.outvars) and not body.constvars


def _noting(equation: Equation, note: str) -> Equation:
    source = equation.source_info
    return equation.replace(
        source_info=source.replace(name_stack=source.name_stack.extend(noted(note)))
    )
