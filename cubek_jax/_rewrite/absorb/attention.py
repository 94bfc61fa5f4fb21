"""Attention and its gradients absorb head-major layouts, slices and repeated heads."""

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
from cubek_jax._rewrite.absorb.rules import Move, Rules, is_exact
from cubek_jax._rewrite.graph import Equation, Graph, is_variable
from cubek_jax._rewrite.views import Operand, sources

_HEADS = "query", "key", "value", "cotangent"
_OF_RESULTS = "signature", "wrt", "out_dtype", "further_dtypes"


class AttentionRules(Rules):
    def moves(self) -> list[Move]:
        results = (functools.partial(self.in_final_order, number=n) for n in range(3))
        return [self._regrouped, self.in_place, self.in_place, *results]

    def with_source(self, call: Call, number: int, new: Operand) -> Call | None:
        problem, role, old = call.problem, call.problem.roles[number], call.operands[number]
        dropped = set(old.axes) - set(new.axes)
        if role in _HEADS:
            is_taken = new.dtype == old.dtype and new.axes[-1:] == old.axes[-1]
            is_taken &= not (new.part and (problem.parts > 1 or problem.has("page_table")))
            is_taken &= dropped <= (set("bg") if role in ("key", "value") else set())
            # Examples that hide different keys have different centres, so each needs its own keys.
            if role == "key" and problem.has(CENTRE):
                hiding = filter(problem.has, HIDING_ROLES)
                is_taken &= not any(dropped & set(problem.axes(x)) for x in hiding)
        else:
            is_taken = role in ("bias", "keep") and not new.part and is_exact(new.dtype, old.dtype)
            # A gradient's kernel follows the axes that the bias has.
            is_taken &= not (dropped and role in call.params.get("wrt", ()))
        return call.with_operand(number, new) if is_taken else None

    def _regrouped(self, call: Call) -> Iterator[Call]:
        """Keys and values that were repeated for each query head make grouped heads again."""
        sizes, heads = call.problem.sizes, call.problem.sizes["k"]
        if sizes["g"] > 1 or any("k" not in x for x in call.signature.inputs[:3]):
            return
        for group in (n for n in range(heads, 1, -1) if heads % n == 0):
            grouped = _with_group(call, group)
            # The devices must still be able to share the fewer key heads.
            if grouped.split == call.split and all(map(self._is_repeated, grouped.operands[1:3])):
                yield from itertools.islice(self.in_place(grouped), 1)
                return

    def _is_repeated(self, operand: Operand) -> bool:
        views = (x.view for x in sources(self.graph, operand.atom, operand.shape))
        return any(not x.strides[operand.axes.index("g")] for x in views)

    def in_final_order(self, call: Call, number: int = 0) -> Iterator[Call]:
        """Only arrays of heads can be reordered, and their head dim must stay last."""
        for each in super().in_final_order(call, number):
            ends = call.signature.outputs[number][-1:] + each.signature.outputs[number][-1:]
            if ends in ("dd", "ee") and ("wrt" in call.params or not call.problem.has_remainder):
                yield each


def join_gradients(graph: Graph, site: Site) -> None:
    """Joins a backward pass's two calls into one, where one kernel is estimated to be faster."""
    pairs: dict[Any, dict[Any, Equation]] = collections.defaultdict(dict)
    gradients = (x for x in graph.equations if x.primitive is gradient_p)
    for x in (x for x in gradients if x.params["strategy"] == Inferred()):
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
    arrays = [axes.replace("g", "").replace("k", "kg") for axes in call.signature.arrays]
    inputs, (output, *further) = arrays[: len(call.operands)], arrays[len(call.operands) :]
    pairs = zip(call.operands, inputs, strict=True)
    operands = tuple(Operand(x.atom, tuple(sizes[c] for c in axes), axes) for x, axes in pairs)
    signature = Signature(tuple(inputs), output, tuple(further))
    return replace(call, operands=operands).changed(signature=signature)
