"""Records the elementwise work after a matmul as the matmul's epilogue."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cubek_jax._core import FLOATS, HALVES
from cubek_jax._expr.program import Program, Step
from cubek_jax._expr.recording import Recorder, UnsupportedError
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul.epilogues import CAST, BiasActivation, Elementwise
from cubek_jax._rewrite.absorb.calls import Call
from cubek_jax._rewrite.absorb.rules import Rules, is_exact
from cubek_jax._rewrite.graph import Atom, Equation, body_of, is_fused, is_variable, nbytes
from cubek_jax._rewrite.views import Source, constant, is_reshape, reciprocal, sources

_MOST_STEPS = 24
# Of the operations that kernels have, these are cheap enough to be worth fusing into a matmul.
_CHEAP = "add", "add_any", "sub", "mul", "max", "min", "neg", "tanh", "logistic"


def extended(rules: Rules, call: Call) -> Iterator[Call]:
    """Yields the call with more and more of its followers, whenever only one result is needed."""
    graph, recorder, fused = rules.graph, _EpilogueRecorder(rules, call), list[Equation]()
    try:
        numbers = {call.results[0]: recorder.start()}
        while True:
            outside = {x: [r for r in graph.readers(x) if r not in fused] for x in numbers}
            readers = [reader for each in outside.values() for reader in each if reader]
            if fused and [x for x in numbers if outside[x]] == fused[-1].outvars:
                yield from recorder.finished(fused, numbers[fused[-1].outvars[0]])
            if not readers or (equation := min(readers, key=graph.place)).ctx != call.equation.ctx:
                return
            inputs = [numbers.get(x, x) if is_variable(x) else x for x in equation.invars]
            (numbers[equation.outvars[0]],) = recorder.equation(equation, inputs)
            fused.append(equation)
    except UnsupportedError:
        return


class _EpilogueRecorder(Recorder):
    """A value is a step's position, or an atom from outside that has not become an operand yet."""

    def __init__(self, rules: Rules, call: Call) -> None:
        super().__init__()
        self.rules, self.call = rules, call
        self._spares = call.saved_bytes > 0 and not call.ends_early  # It spares a launch already.

    def start(self) -> int:
        """Records the epilogue that the matmul already has, and returns its result."""
        problem = self.call.problem
        if isinstance(epilogue := problem.epilogue, Elementwise):
            self.steps += epilogue.program.steps
            return epilogue.program.results[0]
        last = self.input(0, np.float32)
        if isinstance(epilogue, BiasActivation) and problem.out_dtype in FLOATS:
            if problem.epilogue_axes:
                last = self._step("add", last, self.input(1, np.float32))
            return self._step(epilogue.activation, last) if epilogue.activation else last
        if epilogue != Epilogue():
            raise UnsupportedError
        return last

    def finished(self, followers: Sequence[Equation], last: int) -> Iterator[Call]:
        """Yields the call that ends with these followers, unless it could gain nothing."""
        call, result, steps = self.call, followers[-1].outvars[0], self.steps
        dtype, traffic = result.aval.dtype.name, self.rules.traffic
        if last != len(steps) - 1 or nbytes(result) > nbytes(call.results[0]):
            return  # The reader of a wider result may be able to widen it for free.
        if steps[last] == Step(CAST, (last - 1,), result.aval.dtype):
            last -= 1  # The kernel's store does this rounding.
        saving = nbytes(call.results[0]) + nbytes(result) * (1 if traffic.is_needed(result) else -1)
        program = Program(tuple(steps[: last + 1]), (last,))
        epilogue = Elementwise(program) if last else call.problem.epilogue
        if dtype in FLOATS and (last or dtype != call.problem.out_dtype):
            longer = replace(
                call.followed_by(followers), ends_early=not (saving > 0 or self._spares)
            )
            yield longer.changed(epilogue=epilogue, out_dtype=dtype, saving=saving)

    def literal(self, atom: Atom) -> Atom:
        return atom

    def equation(self, equation: Equation, inputs: list[Any]) -> list[int]:
        size = self.call.results[0].aval.size
        if not is_fused(equation) or [x.aval.size for x in equation.outvars] != [size]:
            raise UnsupportedError
        if (body := body_of(equation)) and body.constvars:
            raise UnsupportedError
        (result,) = self.inline(body, inputs) if body else [self._recorded(equation, inputs)]
        if not isinstance(result, int):
            raise UnsupportedError
        return [result]

    def _recorded(self, equation: Equation, inputs: list[Any]) -> Any:
        name, (result,) = equation.primitive.name, equation.outvars
        if is_reshape(equation) and isinstance(inputs[0], int):
            return inputs[0]
        dtype = result.aval.dtype
        if dtype.name not in FLOATS or not any(isinstance(x, int) for x in inputs):
            raise UnsupportedError
        if name == CAST:
            return self._step(CAST, inputs[0], dtype=dtype) if dtype.name in HALVES else inputs[0]
        if equation.invars[0].aval.dtype.name not in FLOATS:
            raise UnsupportedError
        if name == "div" and not isinstance(inputs[1], int):
            if not (factor := reciprocal(self.rules.graph, inputs[1])):
                raise UnsupportedError
            return self._step("mul", inputs[0], self.constant(factor, np.float32))
        if name == "add_any" and self.rules.spread.is_auto:
            raise UnsupportedError  # XLA shards a gradient's terms alike only if it sees their sum.
        if name in _CHEAP:
            return self._step(name.removesuffix("_any"), *(self._inside(x, result) for x in inputs))
        power = {"square": 2, "integer_pow": equation.params.get("y")}.get(name)
        if power not in (2, 3):
            raise UnsupportedError
        return functools.reduce(functools.partial(self._step, "mul"), [inputs[0]] * power)

    def _step(self, op: str, *inputs: int, dtype: Any = np.float32) -> int:
        if sum(bool(x.inputs) for x in self.steps) == _MOST_STEPS:
            raise UnsupportedError
        return self.add(Step(op, inputs, np.dtype(dtype)))

    def _inside(self, atom: Any, like: Atom) -> int:
        """Makes `atom` a constant or a new operand. `like` is a reshape of the matmul's result."""
        if isinstance(atom, int):
            return atom
        graph, call, shape = self.rules.graph, self.call, like.aval.shape
        if (value := constant(graph, atom)) is not None:
            return self.constant(value, np.float32)
        for source, view in sources(graph, atom):
            stretched = view.broadcast(shape, range(len(view.shape)))
            whole = stretched.reshaped(call.problem.result.shape)
            new = whole and Source(source, whole).as_operand(call.signature.output)
            if new and not new.part and is_exact(new.dtype, atom.aval.dtype.name):
                saving = self.rules.traffic.to_read(source) - self.rules.traffic.to_store(source)
                self.call = call.with_operand(len(call.operands), new).changed(saving=saving)
                if not self.call.gathers(len(call.operands)):
                    return self.input(len(call.operands) - 1, np.float32)
                break
        raise UnsupportedError
