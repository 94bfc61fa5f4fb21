"""Finds the way back from a softmax to the matmul that made its logits, into and out of calls.

A path only says that a program looks like attention, or like a loss. That is enough to choose the
calls to inline, and to say why a pattern was left alone. It never decides what is computed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import lax

from cubek_jax._rewrite.graph import Atom, Equation, Graph, body_of, has_fixed_shape, is_variable

_LONGEST = 96  # A path has at most this many steps.
_BODIES = {"remat2": "jaxpr", "custom_vjp_call": "call_jaxpr"}

type Calls = tuple[Equation, ...]  # These calls lie around an equation, the outermost first.


class Step(NamedTuple):
    equation: Equation
    calls: Calls

    @property
    def name(self) -> str:
        return self.equation.primitive.name


type Path = tuple[Step, ...]  # Each step reads the result of the next, and the last is a matmul.


class Paths:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._bodies = graph, dict[Any, Graph]()

    def steps(self, calls: Calls = ()) -> Iterator[Step]:
        """Yields every equation that is not a call, from inside the calls too."""
        for equation in _body(calls[-1]).eqns if calls else self._graph.equations:
            if _body(equation):
                yield from self.steps((*calls, equation))
            else:
                yield Step(equation, calls)

    def behind(self, reader: Step, atom: Atom) -> Path | None:
        """Returns the shortest path from `reader`'s operand, through an `exp`, to a matmul.

        No array on it is smaller than `atom`, so it does not stray into a mask or a norm's factor.
        """
        if not (has_fixed_shape(atom) and atom.aval.size):
            return None
        level: list[tuple[Atom, Path, bool]] = [(atom, (reader,), False)]
        seen, size = set(), atom.aval.size
        for _ in range(_LONGEST):
            level, earlier = [], level
            for x, path, has_exp in earlier:
                step = self._producer(x, path[-1].calls)
                if not step or (step, has_exp) in seen:
                    continue
                seen.add((step, has_exp))
                if step.equation.primitive is not lax.dot_general_p:
                    large = filter(has_fixed_shape, step.equation.invars)
                    onward = (*path, step), has_exp or step.name == "exp"
                    level += [(y, *onward) for y in large if y.aval.size >= size]
                elif has_exp:
                    return (*path, step)
        return None

    def is_normalised(self, path: Path) -> bool:
        """Says whether the path's `exp` is summed, or the maximum of any of its arrays is taken."""
        return any(
            self.leads_to(x, {"reduce_max", *["reduce_sum"] * (x.name == "exp")}, 2)
            for x in path[1:]
        )

    def leads_to(self, step: Step, names: set[str], room: int) -> bool:
        """Says whether one of these primitives comes within `room` steps after `step`."""
        graph = self._graph_in(step.calls)
        readers = filter(None, (y for x in step.equation.outvars for y in graph.readers(x)))
        return room > 0 and any(
            holds(x, lambda y: y.primitive.name in names)
            or self.leads_to(Step(x, step.calls), names, room - 1)
            for x in readers
            if x.primitive is not lax.dot_general_p
        )

    def _producer(self, atom: Atom, calls: Calls) -> Step | None:
        while is_variable(atom):
            equation = self._graph_in(calls).producer(atom)
            if equation and (body := _body(equation)):
                atom, calls = body.outvars[equation.outvars.index(atom)], (*calls, equation)
            elif equation:
                return Step(equation, calls)
            elif calls and atom in (inputs := _body(calls[-1]).invars):
                atom, calls = calls[-1].invars[inputs.index(atom)], calls[:-1]
            else:
                break
        return None

    def _graph_in(self, calls: Calls) -> Graph:
        if not calls:
            return self._graph
        if (body := _body(calls[-1])) not in self._bodies:
            self._bodies[body] = Graph(body.eqns, body.outvars)
        return self._bodies[body]


def holds(equation: Equation, is_wanted: Callable[[Equation], bool]) -> bool:
    """Says whether the equation is a wanted one, or a call with one inside."""
    body = _body(equation)
    return any(holds(x, is_wanted) for x in body.eqns) if body else is_wanted(equation)


def crossed(path: Path) -> list[Equation]:
    """Lists the outermost calls that hold a part of the path, and not the whole."""
    outermost = dict.fromkeys(x.calls[0] if x.calls else None for x in path)
    return [x for x in outermost if x] if len(outermost) > 1 else []


def _body(equation: Equation) -> Any:
    return body_of(equation) or equation.params.get(_BODIES.get(equation.primitive.name))
