"""Inlines a user's `jit`, whatever it closes over and returns, so that a rule can see across it."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from cubek_jax._compat.tracing import has_constraints
from cubek_jax._rewrite.graph import Equation, body_of, is_variable, opened, spliced


def inlined(equations: Iterable[Equation], opens: Callable[[Equation], bool]) -> list[Equation]:
    """Inlines the calls that `opens` picks, and then those that it picks inside them."""

    def flattened(equation: Equation) -> list[Equation]:
        inner = _inside(equation) if opens(equation) else [equation]
        return inner if inner == [equation] else inlined(inner, opens)

    return [x for each in equations for x in flattened(each)]


def _inside(call: Equation) -> list[Equation]:
    """Returns the equations of a plain call, or else the equation alone.

    They keep their source lines and their scopes, by which a profile shows them.
    """
    if not (body := body_of(call)) or has_constraints(call):
        return [call]
    body = _self_contained(body, call)
    equations = zip(opened(call.replace(params={"jaxpr": body})), body.eqns, strict=True)
    outer = call.source_info.name_stack
    return [
        x.replace(
            source_info=old.source_info.replace(name_stack=outer + old.source_info.name_stack)
        )
        for x, old in equations
    ]


def _self_contained(body: Any, call: Equation) -> Any:
    """Gives each constant and each result an equation of its own. Those copies cost nothing."""
    equations, results = [], dict[Any, None]()
    if body.constvars:
        constants = jax.jit(lambda: [lax.copy_p.bind(x) for x in body.consts])
        equations += spliced(constants, [], body.constvars, call)
    equations += body.eqns
    for atom in body.outvars:
        if not is_variable(atom) or atom in results or atom in body.invars:
            copy = core.Var(atom.aval)
            equations += spliced(lax.copy_p.bind, [atom], [copy], call)
            atom = copy
        results[atom] = None
    return body.replace(constvars=[], eqns=equations, outvars=list(results))
