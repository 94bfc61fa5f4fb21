"""Lets a call see its neighbours under Explicit mesh axes.

`bind` makes those axes Auto for each call, with a reshard before it and one after. They move no
data, so a call drops them while it is fused. It is ill-typed until `on_auto_axes` puts them back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cubek_jax._rewrite.graph import VIEWS, Atom, Equation, Graph, retypes


def drop_reshards(graph: Graph, call: Equation) -> Equation:
    """Joins a call to the arrays beyond its reshards, and returns the call that replaces it."""
    operands = [_source(graph, x) if _is_inside(x, call) else x for x in call.invars]
    inner = (x for x in call.outvars if _is_inside(x, call))
    exits = {x: y for x in inner if (y := graph.sole_reader(x)) and retypes(y)}
    results = [exits[x].outvars[0] if x in exits else x for x in call.outvars]
    # An epilogue may take only the equations that share the call's context, which has the mesh.
    context = next(iter(exits.values()), call).ctx
    joined = call.replace(invars=operands, outvars=results, ctx=context)
    graph.replace([call, *exits.values()], [joined], min)
    return joined


def auto_mesh(call: Equation) -> Any:
    """Returns the mesh as the call itself sees it."""
    mesh, axes = call.outvars[0].aval.sharding.mesh, call.params["placement"].explicit_axes
    return mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto))


def on_auto_axes(
    function: Callable[..., list[jax.Array]], call: Equation, results: Sequence[Atom]
) -> Callable[..., list[jax.Array]]:
    """Wraps `function` in the reshards that `call` needs, which end at the types of `results`."""
    auto = auto_mesh(call)
    inside = jax.NamedSharding(auto, jax.P())

    def wrapped(*arrays: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(auto):
            values = function(*(retyped(x, inside) for x in arrays))
        return [retyped(x, y.aval.sharding) for x, y in zip(values, results, strict=True)]

    return wrapped


def _is_inside(atom: Atom, call: Equation) -> bool:
    """Says whether the call's Explicit axes are Auto in this array's type."""
    explicit = atom.aval.sharding.mesh.explicit_axes
    return set(explicit).isdisjoint(call.params["placement"].explicit_axes)


def _source(graph: Graph, atom: Atom) -> Atom:
    """Steps back past a call's reshard, and past one that ends a view made on Auto axes.

    JAX 0.11 makes such a view for `jnp.repeat`.
    """
    outer = before_reshard(graph, atom)
    view = graph.producer(inner := before_reshard(graph, outer))
    is_view = view and view.primitive.name in VIEWS and inner.aval.sharding == atom.aval.sharding
    return inner if is_view else outer


def before_reshard(graph: Graph, atom: Atom) -> Atom:
    return x.invars[0] if (x := graph.producer(atom)) and retypes(x) else atom


def retyped(x: jax.Array, sharding: Any) -> jax.Array:
    if jax.typeof(x).sharding.mesh == sharding.mesh:
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.reshard(x, sharding)
