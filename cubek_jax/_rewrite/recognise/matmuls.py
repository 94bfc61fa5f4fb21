"""Replaces `dot_general` and `ragged_dot_general` with our matmuls."""

import functools
import itertools
from typing import Any

import jax
from jax import lax

from cubek_jax._core import Signature
from cubek_jax._ops.matmul import api
from cubek_jax._ops.ragged_dot.api import grouped
from cubek_jax._rewrite.graph import Equation, Graph, spliced
from cubek_jax._runtime.frontend.arguments import conform

# A key lists the operands' ranks, the two summed axes, the ragged axis and any axis of the groups.
_RAGGED_FORMS = {
    (2, 3, 1, 1, 1, 0, 0): Signature(("mk", "gkn"), "mn"),
    (2, 3, 1, 1, 2, 0, 0): Signature(("mk", "gnk"), "mn"),
    (2, 2, 1, 0, 0, 0): Signature(("mk", "mn"), "gkn"),
}


def replace_matmuls(graph: Graph) -> None:
    for equation in graph.equations:
        if equation.primitive is lax.dot_general_p:
            _replace_dot(graph, equation)
        elif equation.primitive.name == "ragged_dot_general":
            _replace_ragged_dot(graph, equation)


def signature_of(dot: Equation) -> Signature:
    lhs, rhs = (x.aval.ndim for x in dot.invars)
    return api.signature_of(lhs, rhs, dot.params["dimension_numbers"])


def _replace_dot(graph: Graph, dot: Equation) -> None:
    """Transposes go into the signature now, so that the derivatives read them in place too."""
    old, operands, (*inputs, output) = [dot], list(dot.invars), signature_of(dot).arrays
    for at, before in enumerate(map(graph.producer, dot.invars)):
        if before and before.primitive is lax.transpose_p:
            pairs = sorted(zip(before.params["permutation"], inputs[at], strict=True))
            operands[at], inputs[at] = before.invars[0], "".join(letter for _, letter in pairs)
    if (after := graph.sole_reader(dot.outvars[0])) and after.primitive is lax.transpose_p:
        old, output = [dot, after], "".join(output[at] for at in after.params["permutation"])
    precision, results = dot.params["precision"] or lax.Precision.DEFAULT, old[-1].outvars
    static = Signature(tuple(inputs), output), precision, results[0].aval
    graph.replace(old, spliced(lambda a, b: _contract(a, b, *static), operands, results, dot), min)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=jax.Inline.JAX_EARLY)
def _contract(a: jax.Array, b: jax.Array, signature: Signature, precision: Any, like: Any) -> Any:
    return conform(api.contract(a, b, signature, like.dtype, precision, None, like), like)


def _replace_ragged_dot(graph: Graph, dot: Equation) -> None:
    """Replaces `lax.ragged_dot` or one of its gradients. Any other form stays as it is."""
    numbers, like = dot.params["ragged_dot_dimension_numbers"], dot.outvars[0].aval
    summed, batch = numbers.dot_dimension_numbers
    axes = itertools.chain(*summed, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
    if any(batch) or not (
        signature := _RAGGED_FORMS.get((*(x.aval.ndim for x in dot.invars), *axes))
    ):
        return

    def product(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        precision = dot.params["precision"] or lax.Precision.DEFAULT
        return conform(grouped(a, b, sizes, signature, like, precision), like)

    graph.replace([dot], spliced(product, dot.invars, dot.outvars, dot))
