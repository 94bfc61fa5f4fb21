"""Reads the elementwise work after a matmul into an `Elementwise` epilogue."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cubek_jax._core import FLOATS, HALVES
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul.epilogues import SUM, BiasActivation, Elementwise, Step, operand, step
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._rewrite.absorb.calls import Call, Operand
from cubek_jax._rewrite.absorb.rules import Rules, is_exact
from cubek_jax._rewrite.graph import Atom, Equation, body_of, is_fused, is_variable, nbytes
from cubek_jax._rewrite.views import Source, constant, is_reshape, reciprocal, sources

_MOST_STEPS = 24
_BINARY = {"add": "add", "add_any": "add", "sub": "sub", "mul": "mul", "max": "max", "min": "min"}
_UNARY = "neg", "tanh", "logistic"


class _UnfusableError(Exception):
    pass


def steps_of(problem: MatmulProblem) -> tuple[Step, ...] | None:
    """The epilogue that a matmul already has, or None if steps in f32 cannot stand for it."""
    match problem.epilogue:
        case Elementwise(steps):
            return steps
        case BiasActivation(activation) if problem.out_dtype in FLOATS:
            biased = (Step("add", (SUM, operand(0))),) if problem.epilogue_axes else ()
            return (*biased, Step(activation, (_last(biased),))) if activation else biased
    return () if problem.epilogue == Epilogue() else None


def extended(rules: Rules, call: Call, steps: Sequence[Step]) -> Iterator[Call]:
    """The call with more and more followers, wherever one array is all that is needed of them."""
    graph, recorder = rules.graph, _Recorder(rules, call, list(steps))
    names, taken = {call.results[0]: _last(steps)}, list[Equation]()
    while True:
        outside = {x: [r for r in graph.readers(x) if r not in taken] for x in names}
        readers = [reader for each in outside.values() for reader in each if reader]
        if taken and [x for x in names if outside[x]] == taken[-1].outvars:
            yield from recorder.finished(taken, names[taken[-1].outvars[0]])
        if not readers or (equation := min(readers, key=graph.place)).ctx != call.equation.ctx:
            return
        try:
            arguments = [names.get(x, x) if is_variable(x) else x for x in equation.invars]
            name = recorder.record(equation, arguments)
        except _UnfusableError:
            return
        names[equation.outvars[0]] = name
        taken.append(equation)


def _last(steps: Sequence[Step]) -> str:
    return step(len(steps) - 1) if steps else SUM


@dataclass
class _Recorder:
    """An argument is the name of a value in the epilogue, or an atom from outside."""

    rules: Rules
    call: Call
    steps: list[Step]

    def finished(self, followers: Sequence[Equation], name: str) -> Iterator[Call]:
        call, result, steps = self.call, followers[-1].outvars[0], self.steps
        dtype, traffic = result.aval.dtype.name, self.rules.traffic
        if name != _last(steps) or nbytes(result) > nbytes(call.results[0]):
            return  # What reads a wider result may be able to widen it.
        if steps and steps[-1] == Step(dtype, (_last(steps[:-1]),)):
            steps = steps[:-1]  # The store rounds.
        saving = nbytes(call.results[0]) + nbytes(result) * (1 if traffic.is_needed(result) else -1)
        epilogue = Elementwise(tuple(steps)) if steps else call.problem.epilogue
        if dtype in FLOATS and (steps or dtype != call.problem.out_dtype):
            yield call.followed_by(followers).changed(
                epilogue=epilogue, out_dtype=dtype, saving=saving
            )

    def record(self, equation: Equation, arguments: Sequence[Any]) -> str:
        name, size = equation.primitive.name, self.call.results[0].aval.size
        if not is_fused(equation) or [x.aval.size for x in equation.outvars] != [size]:
            raise _UnfusableError
        (result,) = equation.outvars
        if body := body_of(equation):
            return self._record_all(body, arguments)
        if is_reshape(equation) and isinstance(arguments[0], str):
            return arguments[0]
        dtype = result.aval.dtype.name
        if dtype not in FLOATS or not any(isinstance(x, str) for x in arguments):
            raise _UnfusableError
        if name == "convert_element_type":
            return self._step(dtype, arguments[0]) if dtype in HALVES else arguments[0]
        if equation.invars[0].aval.dtype.name not in FLOATS:
            raise _UnfusableError
        if name == "div" and not isinstance(arguments[1], str):
            if not (factor := reciprocal(self.rules.graph, arguments[1])):
                raise _UnfusableError
            return self._step("mul", arguments[0], factor.hex())
        if name in _UNARY or name in _BINARY:
            return self._step(_BINARY.get(name, name), *(self._named(x, result) for x in arguments))
        power = {"square": 2, "integer_pow": equation.params.get("y")}.get(name)
        if power not in (2, 3):
            raise _UnfusableError
        return functools.reduce(functools.partial(self._step, "mul"), [arguments[0]] * power)

    def _record_all(self, body: Any, arguments: Sequence[Any]) -> str:
        names = dict(zip(body.invars, arguments, strict=False))
        for equation in body.eqns:
            if any(is_variable(x) and x not in names for x in equation.invars):
                raise _UnfusableError
            own = [names[x] if is_variable(x) else x for x in equation.invars]
            names[next(iter(equation.outvars), None)] = self.record(equation, own)
        name = names.get(body.outvars[0]) if is_variable(body.outvars[0]) else None
        if not isinstance(name, str):
            raise _UnfusableError
        return name

    def _step(self, op: str, *arguments: str) -> str:
        if len(self.steps) == _MOST_STEPS:
            raise _UnfusableError
        self.steps.append(Step(op, arguments))
        return _last(self.steps)

    def _named(self, atom: Any, like: Atom) -> str:
        """`atom` broadcasts against `like`, which is a reshape of the matmul's result."""
        if isinstance(atom, str):
            return atom
        graph, call, shape = self.rules.graph, self.call, like.aval.shape
        if (value := constant(graph, atom)) is not None:
            return value.hex()
        for source, view in sources(graph, atom, atom.aval.shape):
            whole = view.broadcast(shape, range(len(view.shape))).reshaped(
                call.problem.result.shape
            )
            how = whole and Source(source, whole).arranged(call.signature.output)
            if how and not how.part and is_exact(source, Operand(atom, atom.aval.shape)):
                added = call.with_operand(len(call.operands), Operand(source, how.whole), how.axes)
                traffic = self.rules.traffic
                read = sum(traffic.leaves(source).values())
                self.call = added.changed(saving=read - traffic.to_store(source))
                return operand(len(call.operands) - 2)
        raise _UnfusableError
