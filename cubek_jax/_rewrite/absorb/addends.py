"""Marks the calls over Auto axes whose results are added to something.

XLA exchanges partial sums once if they are added together, as the gradients through attention's
three projections are. It also moves the sum of an accumulated gradient out of its loop. A marked
call keeps its alignment barriers out of the way of both.
"""

from dataclasses import replace

from cubek_jax._rewrite.absorb.calls import Site
from cubek_jax._rewrite.graph import Atom, Equation, Graph
from cubek_jax._runtime.define import OPERATIONS

_ADDS = "add", "add_any"
_BETWEEN = "reshape", "transpose", "convert_element_type", "sharding_constraint", "reshard"


def with_addends_marked(equations: list[Equation], site: Site) -> list[Equation]:
    summing = (
        x for x in equations if x.primitive in OPERATIONS and OPERATIONS[x.primitive].scatters
    )
    if not (calls := [x for x in summing if site.spread(x).is_auto]):
        return equations
    graph = Graph(equations, ())
    marked = {x: _marked(x) for x in calls if any(_is_added(graph, y) for y in x.outvars)}
    return [marked.get(x, x) for x in equations]


def _is_added(graph: Graph, atom: Atom) -> bool:
    while (reader := graph.sole_reader(atom)) and reader.primitive.name in _BETWEEN:
        atom = reader.outvars[0]
    return bool(reader and reader.primitive.name in _ADDS)


def _marked(call: Equation) -> Equation:
    placement = replace(call.params["placement"], is_added=True)
    return call.replace(params=call.params | {"placement": placement})
