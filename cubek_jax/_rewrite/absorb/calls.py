"""Describes a call of one of our primitives while it is rewritten, and estimates its time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self

import jax
from jax import lax
from jax.extend import core

from cubek_jax._arch import cost
from cubek_jax._core import Plan, Signature
from cubek_jax._rewrite.absorb.explicit import auto_mesh, on_auto_axes
from cubek_jax._rewrite.graph import Atom, Equation, spliced
from cubek_jax._rewrite.views import Operand
from cubek_jax._runtime.define import OPERATIONS, bind
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Split, constraints
from cubek_jax._runtime.sharding.partitioning import SplitCall, Spread, spread_of, usable
from cubek_jax._runtime.target import Target
from cubek_jax._runtime.tuning_keys import Table
from cubek_jax.errors import InvalidBlueprintError, KernelUnavailableError


@dataclass(frozen=True, eq=False)
class Call:
    equation: Equation  # This is the call as it was found.
    operands: tuple[Operand, ...]
    params: Mapping[str, Any]
    results: tuple[Atom, ...]  # The primitive's results are reshaped to these.
    followers: tuple[Equation, ...] = ()  # The call now does the work of these equations.
    saved_bytes: int = 0  # XLA no longer has to move this many bytes.
    ends_early: bool = False  # XLA must still launch a kernel for the rest of the followers.

    @classmethod
    def of(cls, equation: Equation) -> Self:
        params = equation.params
        given = zip_longest(equation.invars, params["signature"].inputs, params.get("slices", ()))
        operands = tuple(Operand(x, x.aval.shape, axes, part) for x, axes, part in given)
        return cls(equation, operands, params, tuple(equation.outvars))

    @property
    def operation(self) -> Operation[Any, Any, Any]:
        return OPERATIONS[self.equation.primitive]

    @property
    def signature(self) -> Signature:
        return self.params["signature"]

    @cached_property
    def problem(self) -> Any:
        avals = [jax.ShapeDtypeStruct(x.shape, x.atom.aval.dtype) for x in self.operands]
        return self.operation.problem(avals, **self.params)

    @property
    def split(self) -> Split:
        """Maps each letter that Explicit axes shard to those axes."""
        mesh = self.equation.outvars[0].aval.sharding.mesh
        return usable(self.problem, dict(self.params["placement"].split), mesh.shape)

    @property
    def one_shard(self) -> Self:
        """Returns the call at the shapes of one device's share. It serves only for estimates."""
        mesh = self.equation.outvars[0].aval.sharding.mesh
        counts = {c: math.prod(map(mesh.shape.get, axes)) for c, axes in self.split.items()}

        def share(x: Operand) -> Operand:
            sizes = zip(x.axes, x.shape, strict=True)
            return x._replace(shape=tuple(n // counts.get(c, 1) for c, n in sizes))

        return replace(self, operands=tuple(map(share, self.operands)))

    @property
    def exchanges(self) -> bool:
        """Says whether Explicit axes make the devices sum or gather the call's arrays."""
        placement = self.params["placement"]
        sums_shards = not set(self.split) <= set(self.signature.output)
        return sums_shards or not set(placement.wanted) <= set(placement.split)

    def gathers(self, number: int) -> bool:
        """Says whether Explicit axes may shard an operand in a way that the call cannot use."""
        atom, shape, axes, _ = self.operands[number]
        spec = atom.aval.sharding.spec.partitions
        if atom.aval.shape != shape:
            return any(spec)
        return not set(constraints(axes, spec)) <= set(self.split.items())

    def may_gather(self, number: int) -> bool:
        """Works like `gathers`, and assumes the worst where an operand's type does not tell."""
        operand, placement = self.operands[number], self.params["placement"]
        is_hidden = set(placement.explicit_axes) & set(operand.atom.aval.sharding.mesh.auto_axes)
        held = {axis for c in operand.axes for axis in self.split.get(c, ())}
        is_moved = any(c in operand.axes and set(axes) - held for c, axes in placement.wanted)
        return self.gathers(number) or bool(is_hidden and is_moved)

    def changed(self, *, saving: int = 0, **params: Any) -> Self:
        saved = self.saved_bytes + saving
        return replace(self, params={**self.params, **params}, saved_bytes=saved)

    def with_operand(self, number: int, operand: Operand) -> Self:
        """Replaces an operand, or adds one if `number` is one past the last."""
        operands = *self.operands[:number], operand, *self.operands[number + 1 :]
        signature = replace(self.signature, inputs=tuple(x.axes for x in operands))
        slices = tuple(x.part for x in operands)
        call = self.changed(signature=signature, slices=slices if any(slices) else ())
        return replace(call, operands=operands)

    def followed_by(self, equations: Sequence[Equation], number: int = 0) -> Self:
        """Absorbs `equations`, so that result `number` becomes the result of the last of them."""
        results = *self.results[:number], *equations[-1].outvars, *self.results[number + 1 :]
        return replace(self, results=results, followers=(*self.followers, *equations))

    def as_shards(self) -> Any:
        """Returns the jaxpr that runs the call on each device of its Explicit axes."""
        strategy, placement = self.params["strategy"], self.params["placement"]
        call = SplitCall(self.equation.primitive, self.operation, self.problem, strategy, placement)
        avals = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.problem.operands]
        with jax.sharding.use_abstract_mesh(mesh := auto_mesh(self.equation)):
            return jax.make_jaxpr(call.over_explicit_axes(mesh))(*avals)

    def equations(self) -> list[Equation]:
        def function(*arrays: jax.Array) -> list[jax.Array]:
            operands = map(lax.reshape, arrays, (x.shape for x in self.operands))
            results = jax.tree.leaves(bind(self.equation.primitive, *operands, **self.params))
            return [
                lax.reshape(x, y.aval.shape) for x, y in zip(results, self.results, strict=True)
            ]

        is_explicit = self.params["placement"].explicit_axes
        whole = on_auto_axes(function, self.equation, self.results) if is_explicit else function
        return spliced(whole, [x.atom for x in self.operands], self.results, self.equation)


@dataclass(frozen=True)
class Site:
    """Says where a program will run. `target` is None for an export to an unnamed GPU."""

    target: Target | None
    devices: int
    is_export: bool = False

    def spread(self, equation: Equation) -> Spread:
        mesh, placement = equation.outvars[0].aval.sharding.mesh, equation.params["placement"]
        return spread_of(mesh, self.devices, placement, is_export=self.is_export)

    def if_tuned(self, equation: Equation) -> Self:
        """Assumes that a tuning will match, since its keys describe calls after fusion."""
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
        target = self.target_of(call.equation)
        if target.assumes_tuning:  # A winner's estimate could favour a form that was never timed.
            placement = replace(placement, tuning=Table())
        return call.operation.plan(call.problem, strategy, placement, target)

    def is_tuned(self, call: Call) -> bool:
        placement, device = call.params["placement"], self.target_of(call.equation).device
        if placement.tuning.entries and call.split:  # A tuning's keys describe the shards.
            return any(map(self.is_tuned, map(Call.of, _calls_in(call.as_shards()))))
        strategy = call.params["strategy"]
        return bool(placement.tuning.matches(call.operation.name, call.problem, strategy, device))

    def seconds(self, call: Call) -> float:
        """Estimates the call's time, less what XLA is spared. Without a kernel it is infinite."""
        try:
            seconds = self.plan(call).estimated_seconds or math.inf
        except (InvalidBlueprintError, KernelUnavailableError):
            return math.inf
        device = self.target_of(call.equation).device
        spared = cost.copy_seconds(device, call.saved_bytes // 2) if call.saved_bytes > 0 else 0.0
        spared -= device.launch_seconds if spared and call.ends_early else 0.0
        return seconds - spared - min(call.saved_bytes, 0) / device.memory_bytes_per_second


def _calls_in(jaxpr: Any) -> Iterator[Equation]:
    for equation in jaxpr.eqns:
        if equation.primitive in OPERATIONS:
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls_in(inner)
