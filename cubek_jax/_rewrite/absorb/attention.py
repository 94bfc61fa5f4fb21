"""What attention and its gradients absorb: head-major arrays, slices and repeats."""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cubek_jax._core import Inferred, Signature
from cubek_jax._ops.attention.derivatives import one_pass
from cubek_jax._ops.attention.derivatives.key_offsets import HIDING_ROLES
from cubek_jax._ops.attention.primitive import gradient_p
from cubek_jax._ops.attention.problem import CENTRE
from cubek_jax._rewrite.absorb.calls import Call, Site
from cubek_jax._rewrite.absorb.rules import Move, Rules, is_exact, reading
from cubek_jax._rewrite.graph import Atom, Equation, Graph, is_variable
from cubek_jax._rewrite.views import Arrangement, sources

_HEADS = "query", "key", "value", "cotangent"
_OF_RESULTS = "signature", "wrt", "out_dtype", "further_dtypes"


class AttentionRules(Rules):
    def moves(self) -> list[Move]:
        results = (functools.partial(self._in_final_order, number) for number in range(3))
        return [self._regrouped, self.in_place, self.in_place, *results]

    def with_source(self, call: Call, number: int, atom: Atom, how: Arrangement) -> Call | None:
        role, axes = call.problem.roles[number], call.signature.inputs[number]
        dropped, operand = set(axes) - set(how.axes), call.operands[number]
        if role in _HEADS:
            is_taken = atom.aval.dtype == operand.aval.dtype and how.axes[-1:] == axes[-1]
            is_taken &= not (
                how.part and (call.problem.parts > 1 or call.problem.has("page_table"))
            )
            is_taken &= dropped <= (set("bg") if role in ("key", "value") else set())
            # Examples that hide different keys have different centres, so each needs its own keys.
            if role == "key" and call.problem.has(CENTRE):
                hiding = filter(call.problem.has, HIDING_ROLES)
                is_taken &= not any(dropped & set(call.problem.axes(x)) for x in hiding)
        else:
            is_taken = role in ("bias", "keep") and not how.part and is_exact(atom, operand)
            # A gradient's kernel follows the axes that the bias has.
            is_taken &= not (dropped and role in call.params.get("wrt", ()))
        return reading(call, number, atom, how) if is_taken else None

    def _regrouped(self, call: Call) -> Iterator[Call]:
        """Keys and values that were repeated for each query head make grouped heads again."""
        sizes, heads = call.problem.sizes, call.problem.sizes["k"]
        if sizes["g"] > 1 or any("k" not in x for x in call.signature.inputs[:3]):
            return
        for group in (n for n in range(heads, 1, -1) if heads % n == 0):
            grouped = _with_group(call, group)
            if all(self._is_repeated(grouped, number) for number in (1, 2)):
                yield from itertools.islice(self.in_place(grouped), 1)
                return

    def _is_repeated(self, call: Call, number: int) -> bool:
        operand, axis = call.operands[number], call.signature.inputs[number].index("g")
        return any(
            not x.view.strides[axis] for x in sources(self.graph, operand.atom, operand.shape)
        )

    def _in_final_order(self, number: int, call: Call) -> Iterator[Call]:
        outputs = call.signature.outputs
        is_heads = number < len(outputs) and outputs[number][-1:] in ("d", "e")
        if is_heads and not ("wrt" not in call.params and call.problem.has_remainder):
            for each in self.in_final_order(call, number):
                if each.signature.outputs[number][-1] == outputs[number][-1]:
                    yield each


def join_gradients(graph: Graph, site: Site) -> None:
    """Makes one call of a backward pass's two, where one kernel is estimated to be faster."""
    pairs: dict[Any, dict[Any, Equation]] = collections.defaultdict(dict)
    for x in (
        x
        for x in graph.equations
        if x.primitive is gradient_p and x.params["strategy"] == Inferred()
    ):
        shared = (value for name, value in x.params.items() if name not in _OF_RESULTS)
        operands = (atom if is_variable(atom) else repr(atom.val) for atom in x.invars)
        pairs[(x.params["signature"].inputs, *shared, *operands)][x.params["wrt"]] = x
    for found in (x for x in pairs.values() if set(one_pass.PAIR) <= set(x)):
        of_keys, of_queries = (Call.of(found[wrt]) for wrt in one_pass.PAIR)
        problem, old = one_pass.joined(of_keys.problem, of_queries.problem), of_keys.equation
        placement, target = old.params["placement"], site.target_of(old)
        if one_pass.is_better(of_keys.operation, problem, placement, target):
            changes = {name: problem.parameters[name] for name in _OF_RESULTS}
            results = [*of_keys.results, *of_queries.results]
            new = old.replace(params=old.params | changes, outvars=results)
            graph.replace([old, of_queries.equation], [new], where=min)


def _with_group(call: Call, group: int) -> Call:
    """Each array with heads gets an axis for the `group` that will share a key head."""
    sizes = call.problem.sizes | {"k": call.problem.sizes["k"] // group, "g": group}
    inputs, (output, *further) = (
        [axes.replace("g", "").replace("k", "kg") for axes in arrays]
        for arrays in (call.signature.inputs, call.signature.outputs)
    )
    operands = (
        x._replace(shape=tuple(sizes[c] for c in axes))
        for x, axes in zip(call.operands, inputs, strict=True)
    )
    signature = Signature(tuple(inputs), output, tuple(further))
    return replace(call, operands=tuple(operands)).changed(signature=signature)
