"""Joins a cross-entropy and its gradient into a step, which takes three matmuls and not four.

A step finishes each chunk of tokens before it starts the next. So a token's cotangents may depend
on its own results, as with a z-loss, and on anything that does not depend on the call's results.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Primitive

from cubek_jax._core import Signature
from cubek_jax._expr.operations import RULES
from cubek_jax._expr.program import Program, Step
from cubek_jax._expr.recording import Recorder
from cubek_jax._ops.cross_entropy.primitive import cross_entropy_gradient_p, cross_entropy_p
from cubek_jax._ops.cross_entropy.step.primitive import cross_entropy_step_p, note_apart, why_apart
from cubek_jax._ops.cross_entropy.step.problem import STATISTICS
from cubek_jax._rewrite.absorb.calls import Call, Site
from cubek_jax._rewrite.absorb.explicit import drop_reshards
from cubek_jax._rewrite.graph import Atom, Equation, Graph, body_of, has_side_effects, is_variable
from cubek_jax._rewrite.inlining import inlined
from cubek_jax._rewrite.views import Operand, is_reshape
from cubek_jax._runtime.notes import in_scope

_PAIR = cross_entropy_p, cross_entropy_gradient_p
_CHOSEN, _ROW_MAX, _COTANGENTS = 3, 4, slice(5, 7)  # These are a gradient's operands.
_ELEMENTWISE = {*RULES, "pow", "reduce_precision"}
# These keep every element if they keep the size. A sum over axes of size 1 is a gradient's reshape.
_UNCHANGED = "pvary", "pcast", "reshard", "sharding_constraint", "copy", "name", "reduce_sum"

_held: weakref.WeakKeyDictionary[Any, list[Equation]] = weakref.WeakKeyDictionary()


class _ApartError(Exception):
    """Says why a gradient must compute the logits again."""


def side_by_side(equations: list[Equation], site: Site) -> list[Equation]:
    """Inlines the `jit`s that hide a call from its gradient, as `grad` of a jitted loss makes."""
    while True:
        held = {x: _kinds_in(x, site) for x in equations}
        hiding = {x for x, kinds in held.items() if len(kinds) == 1}
        if len({kind for x in hiding for kind in held[x]}) < len(_PAIR):
            return equations
        graph = Graph(equations, ())
        forwards, gradients = ([x for x in hiding if x.primitive is each] for each in _PAIR)
        cotangents = [atom for x in gradients for atom in x.invars[_COTANGENTS]]
        hiding |= _between(graph, [atom for x in forwards for atom in x.outvars], cotangents)
        opened = inlined(equations, hiding.__contains__)
        if opened == equations:
            return equations
        equations = opened


def _kinds_in(equation: Equation, site: Site) -> set[Primitive]:
    """Says which of the call and its gradient are in this equation, and may run kernels."""
    calls = (x for x in _calls_in(equation) if not x.params["placement"].executor.why_no_kernel)
    return {x.primitive for x in calls if not site.target_of(x).obstacle}


def _calls_in(equation: Equation) -> list[Equation]:
    if not (body := body_of(equation)):
        return [equation] * (equation.primitive in _PAIR)
    if body not in _held:
        _held[body] = [x for each in body.eqns for x in _calls_in(each)]
    return _held[body]


def join_steps(graph: Graph, site: Site) -> None:
    """Joins each gradient to its forward call, or notes for `explain` why it cannot."""
    for gradient in (x for x in graph.equations if x.primitive is cross_entropy_gradient_p):
        if site.seconds(Call.of(gradient)) == math.inf:
            continue
        try:
            _join(graph, site, gradient)
        except _ApartError as error:
            graph.replace([gradient], [in_scope(gradient, note_apart(error))])


def _join(graph: Graph, site: Site, gradient: Equation) -> None:
    forward = _forward_of(graph, gradient)
    if forward.params["recomputes"]:
        raise _ApartError("a hint asks it to")
    first, second = Call.of(forward), Call.of(gradient)
    if not set("".join(second.signature.inputs)) <= set(first.problem.sizes):
        raise _ApartError("vmap gives each loss several cotangents")
    cotangents = _Cotangents(graph, first)
    program = cotangents.program(second.operands[_COTANGENTS])
    operands = *first.operands, *cotangents.operands
    output, *further = *second.signature.outputs, *first.signature.outputs
    step = replace(
        second,
        equation=gradient.replace(primitive=cross_entropy_step_p),
        operands=operands,
        results=(*second.results, *first.results),
    ).changed(
        signature=Signature(tuple(x.axes for x in operands), output, tuple(further)),
        further_dtypes=(*second.params["further_dtypes"], *first.problem.result_dtypes),
        fixed=0,
        strategy=first.params["strategy"],
        cotangents=program,
        vocabulary_axes=(),
    )
    if reason := _why_no_step(site, step):
        raise _ApartError(reason)
    if site.is_tuned(second) and not site.is_tuned(step):  # It keeps the form that was timed.
        return
    needed = _before(graph, [x.atom for x in cotangents.operands])
    late = sorted((x for x in needed if graph.place(x) > graph.place(forward)), key=graph.place)
    if any(map(has_side_effects, late)):
        raise _ApartError("its cotangents come from an operation with side effects")
    equations = step.equations()
    graph.replace([forward, *late, gradient], [*late, *equations], min)
    if step.params["placement"].explicit_axes:  # The pass expects every call without them.
        drop_reshards(graph, next(x for x in equations if x.primitive is cross_entropy_step_p))


def _why_no_step(site: Site, step: Call) -> str | None:
    if reason := step.problem.why_no_kernel():
        return reason
    if site.seconds(step) == math.inf:
        return "its strategy does not suit the kernel that keeps them"
    if site.spread(step.equation).is_split:  # Each shard will find out whether it has room.
        return None
    device = step.params["placement"].executor.limited(site.target_of(step.equation).device)
    return why_apart(step.problem, step.params["strategy"], device)


def _forward_of(graph: Graph, gradient: Equation) -> Equation:
    """Finds the call that gave the gradient its statistics, and so has the same operands."""
    statistics = [_unchanged(graph, gradient.invars[at]) for at in (_CHOSEN, _ROW_MAX)]
    forward = graph.producer(statistics[0])
    if not (forward and forward.primitive is cross_entropy_p and forward.outvars[1:] == statistics):
        raise _ApartError("its forward pass is not beside it in one program")
    return forward


def _unchanged(graph: Graph, atom: Atom) -> Atom:
    while (producer := graph.producer(atom)) and _keeps_elements(producer):
        atom = producer.invars[0]
    return atom


def _keeps_elements(equation: Equation) -> bool:
    """Says whether the equation's result has its one operand's elements, in the same order."""
    if len(equation.invars) != 1 or len(equation.outvars) != 1:
        return False
    (operand,), (result,) = equation.invars, equation.outvars
    if not (equation.primitive.name in _UNCHANGED or is_reshape(equation)):
        return False
    return (operand.aval.size, operand.aval.dtype) == (result.aval.size, result.aval.dtype)


class _Cotangents:
    """Records how each token's cotangents follow from its statistics and from other arrays."""

    def __init__(self, graph: Graph, forward: Call) -> None:
        self._graph, self._forward, self._recorder = graph, forward, Recorder()
        results = enumerate(forward.results)
        self._steps = {x: self._recorder.input(at, x.aval.dtype) for at, x in results}
        self.operands: list[Operand] = []  # These are the other arrays.

    def program(self, cotangents: Sequence[Operand]) -> Program:
        between = _between(self._graph, self._forward.results, [x.atom for x in cotangents])
        for equation in sorted(between, key=self._graph.place):
            self._steps[equation.outvars[0]] = self._recorded(equation)
        results = tuple(map(self._result, cotangents))
        return Program(tuple(self._recorder.steps), results, "cotangents")

    def _result(self, cotangent: Operand) -> int:
        if not (is_variable(cotangent.atom) and cotangent.atom in self._steps):
            return self._input(cotangent)
        if cotangent.axes != self._forward.signature.output:
            raise _ApartError("its cotangents have other axes than its losses")
        return self._steps[cotangent.atom]

    def _recorded(self, equation: Equation) -> int:
        if _keeps_elements(equation):
            return self._steps[equation.invars[0]]
        name, (result, *_) = equation.primitive.name, equation.outvars
        if name not in _ELEMENTWISE or result.aval.size != self._forward.results[0].aval.size:
            raise _ApartError(
                f"its cotangents pass through {name}, and may depend on other tokens' losses"
            )
        inputs = tuple(self._step_of(x, result) for x in equation.invars)
        params = tuple((k, None if k == "sharding" else v) for k, v in equation.params.items())
        step = Step(name, inputs, result.aval.dtype, value=params, primitive=equation.primitive)
        return self._recorder.add(step)

    def _step_of(self, atom: Atom, result: Atom) -> int:
        """Returns the step of an operand, which is broadcast to the shape of `result`."""
        if not (is_variable(atom) or atom.aval.shape):
            return self._recorder.literal(atom)
        if is_variable(atom) and atom in self._steps:
            return self._steps[atom]
        tokens, shape = self._forward.signature.output, self._forward.results[0].aval.shape
        if atom.aval.size == 1:
            tokens, shape = "", ()
        elif atom.aval.size != result.aval.size:
            if result.aval.shape != shape:
                raise _ApartError("its cotangents are broadcast along a part of an axis")
            kept = [(c, n) for c, n in zip(tokens, atom.aval.shape, strict=True) if n > 1]
            tokens, shape = "".join(c for c, _ in kept), tuple(n for _, n in kept)
        return self._input(Operand(atom, shape, tokens))

    def _input(self, operand: Operand) -> int:
        self.operands.append(operand)
        return self._recorder.input(STATISTICS + len(self.operands) - 1, operand.atom.aval.dtype)


def _before(graph: Graph, atoms: Iterable[Atom]) -> set[Equation]:
    """Returns the equations on which these arrays depend."""
    return _reached(map(graph.producer, atoms), lambda x: map(graph.producer, x.invars))


def _between(graph: Graph, firsts: Iterable[Atom], lasts: Iterable[Atom]) -> set[Equation]:
    """Returns the equations through which `lasts` depend on `firsts`."""

    def readers(atoms: Iterable[Atom]) -> list[Equation | None]:
        return [x for atom in atoms for x in graph.readers(atom)]

    return _reached(readers(firsts), lambda x: readers(x.outvars)) & _before(graph, lasts)


def _reached(starts: Iterable[Any], next_to: Callable[[Equation], Iterable[Any]]) -> set[Equation]:
    found, pending = set(), list(starts)
    while pending:
        if (equation := pending.pop()) and equation not in found:
            found.add(equation)
            pending += next_to(equation)
    return found
