"""Records on equations what was recognised, and why a pattern was left alone."""

from collections.abc import Mapping

from cubek_jax._rewrite.graph import Equation, Graph
from cubek_jax._runtime.notes import noted

RECOGNISED = "recognised by with_kernels"


class NotFusedError(Exception):
    """Says why a pattern cannot become one of our calls."""


def noting(equation: Equation, note: str) -> Equation:
    stack = equation.source_info.name_stack.extend(noted(note))
    return equation.replace(source_info=equation.source_info.replace(name_stack=stack))


def with_reasons(graph: Graph, heading: str, reasons: Mapping[Equation, str]) -> list[Equation]:
    return [noting(x, f"{heading}: {reasons[x]}") if x in reasons else x for x in graph.equations]
