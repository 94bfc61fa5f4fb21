"""A call of one of our primitives, as it is being rewritten."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
from jax import lax

from cubek_jax._arch import cost
from cubek_jax._core import Plan, Signature, Slice
from cubek_jax._rewrite.graph import Atom, Equation, spliced
from cubek_jax._runtime.define import OPERATIONS, bind
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.partitioning import Spread, spread_of
from cubek_jax._runtime.target import Target
from cubek_jax.errors import InvalidBlueprintError, KernelUnavailableError


class Operand(NamedTuple):
    atom: Atom
    shape: tuple[int, ...]  # What it is reshaped to.

    @property
    def aval(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.atom.aval.dtype)


@dataclass(frozen=True, eq=False)
class Call:
    equation: Equation  # As it was found.
    operands: tuple[Operand, ...]
    params: Mapping[str, Any]
    results: tuple[Atom, ...]  # The primitive's are reshaped to these.
    followers: tuple[Equation, ...] = ()  # Those whose work it has taken over.
    saved_bytes: int = 0  # The traffic that XLA is spared.

    @classmethod
    def of(cls, equation: Equation) -> Self:
        operands = tuple(Operand(x, x.aval.shape) for x in equation.invars)
        return cls(equation, operands, equation.params, tuple(equation.outvars))

    @property
    def operation(self) -> Operation[Any, Any, Any]:
        return OPERATIONS[self.equation.primitive]

    @property
    def signature(self) -> Signature:
        return self.params["signature"]

    @cached_property
    def problem(self) -> Any:
        return self.operation.problem([x.aval for x in self.operands], **self.params)

    def changed(self, *, saving: int = 0, **params: Any) -> Self:
        return replace(
            self, params={**self.params, **params}, saved_bytes=self.saved_bytes + saving
        )

    def with_operand(
        self, number: int, operand: Operand, axes: str, part: Slice | None = None
    ) -> Self:
        """`number` may be one past the last."""

        def put(values: Sequence[Any], value: Any) -> tuple[Any, ...]:
            return *values[:number], value, *values[number + 1 :]

        slices = put([self.problem.slice_of(n) for n in range(len(self.operands))], part)
        signature = replace(self.signature, inputs=put(self.signature.inputs, axes))
        call = self.changed(signature=signature, slices=slices if any(slices) else ())
        return replace(call, operands=put(self.operands, operand))

    def followed_by(self, equations: Sequence[Equation], number: int = 0) -> Self:
        """Its result `number` stands for that of the last of `equations`."""
        results = *self.results[:number], *equations[-1].outvars, *self.results[number + 1 :]
        return replace(self, results=results, followers=(*self.followers, *equations))

    def equations(self) -> list[Equation]:
        def function(*arrays: jax.Array) -> list[jax.Array]:
            operands = map(lax.reshape, arrays, (x.shape for x in self.operands))
            results = jax.tree.leaves(bind(self.equation.primitive, *operands, **self.params))
            return [
                lax.reshape(x, y.aval.shape) for x, y in zip(results, self.results, strict=True)
            ]

        return spliced(function, [x.atom for x in self.operands], self.results, self.equation)


@dataclass(frozen=True)
class Site:
    """Where a program will run. `target` is None for an export to an unnamed GPU."""

    target: Target | None
    devices: int
    is_export: bool = False

    def spread(self, equation: Equation) -> Spread:
        mesh, placement = equation.outvars[0].aval.sharding.mesh, equation.params["placement"]
        return spread_of(mesh, self.devices, placement, is_export=self.is_export)

    def if_tuned(self, equation: Equation) -> Self:
        """A tuning has its calls with their neighbours, so it is looked up after they are taken."""
        placement = equation.params.get("placement")
        if not (self.target and placement and placement.tuning.entries):
            return self
        return replace(self, target=replace(self.target, assumes_tuning=True))

    def target_of(self, equation: Equation) -> Target:
        placement = equation.params["placement"]
        return self.spread(equation).limiting(
            placement.executor.target(self.target, placement.device)
        )

    def plan(self, call: Call) -> Plan:
        strategy, placement = call.params["strategy"], call.params["placement"]
        return call.operation.plan(call.problem, strategy, placement, self.target_of(call.equation))

    def is_tuned(self, call: Call) -> bool:
        tuning, device = call.params["placement"].tuning, self.target_of(call.equation).device
        return bool(
            tuning.matches(call.operation.name, call.problem, call.params["strategy"], device)
        )

    def seconds(self, call: Call) -> float:
        """Estimated, less what XLA is spared. It is infinite if no kernel can run the call."""
        try:
            seconds = self.plan(call).estimated_seconds or math.inf
        except (InvalidBlueprintError, KernelUnavailableError):
            return math.inf
        device = self.target_of(call.equation).device
        spared = cost.copy_seconds(device, call.saved_bytes // 2) if call.saved_bytes > 0 else 0.0
        return seconds - spared - min(call.saved_bytes, 0) / device.memory_bytes_per_second
