"""Records on equations what was recognised, and why a pattern was left alone."""

from collections.abc import Mapping

from cubek_jax._rewrite.graph import Equation, Graph
from cubek_jax._runtime.notes import in_scope, noted

RECOGNISED = "recognised by with_kernels"


class NotFusedError(Exception):
    """Says why a pattern cannot become one of our calls."""


def noting(equation: Equation, note: str) -> Equation:
    return in_scope(equation, noted(note))


def with_reasons(graph: Graph, heading: str, reasons: Mapping[Equation, str]) -> list[Equation]:
    return [noting(x, f"{heading}: {reasons[x]}") if x in reasons else x for x in graph.equations]
