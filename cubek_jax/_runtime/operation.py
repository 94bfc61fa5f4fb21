"""An operation's parts, and the planning of one call from them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cubek_jax import _compat
from cubek_jax._arch.device import Device
from cubek_jax._core.plan import KernelPlan, Plan
from cubek_jax._core.problem import ArrayType, Problem
from cubek_jax._core.strategy import BlueprintStrategy, Forced, Inferred
from cubek_jax._core.tuning import Table, tile_kind
from cubek_jax._core.validation import require
from cubek_jax._runtime.emulation import require_emulator
from cubek_jax._runtime.placement import Placement
from cubek_jax._runtime.target import Target
from cubek_jax.errors import InvalidBlueprintError, KernelUnavailableError

_UNTUNED = Table()
_POOR_FIT = 1.1


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation[P: Problem, Hints, Blueprint]:
    """Where the hints allow no legal blueprint, `infer` gives one for `validate` to refuse."""

    name: str
    problem_type: type[P]
    hints_type: type[Hints]
    blueprint_type: type[Blueprint]
    infer: Callable[[P, Device, Hints], Blueprint]
    validate: Callable[[P, Device, Blueprint], None]
    estimate: Callable[[P, Device, Blueprint], float]
    kernel: Callable[..., Any]  # (KernelPlan, *operands)
    reference: Callable[..., Any]  # (problem, *operands)
    per_shard: Callable[..., Any]  # (Shard, *operands)
    multiple_results: bool = False  # Those three then return lists.
    why_always_xla: str | None = None  # For one that uses XLA by design, under every name.

    def problem(self, avals: Sequence[Any], **params: Any) -> P:
        """`params` may be all of the primitive's, of which two are not the problem's."""
        operands = tuple(ArrayType(aval.shape, aval.dtype.name) for aval in avals)
        params = {k: v for k, v in params.items() if k not in ("strategy", "placement")}
        return self.problem_type(operands=operands, **params)

    def checked_strategy(self, strategy: object) -> BlueprintStrategy:
        if strategy is None:
            return Inferred()
        if not isinstance(strategy, Forced | Inferred):
            raise TypeError(
                f"strategy must be ck.Forced({self.blueprint_type.__name__}(...)), "
                f"ck.Inferred({self.hints_type.__name__}(...)) or None, got {strategy!r}"
            )
        if isinstance(strategy, Forced):
            self._require_type("blueprint", strategy.blueprint, self.blueprint_type)
        elif strategy.hints is not None:
            self._require_type("hints", strategy.hints, self.hints_type)
        return strategy

    def check(self, problem: P, strategy: BlueprintStrategy, placement: Placement) -> None:
        """Raises now, at trace time, what can be known before the device is."""
        if _has_constraints(strategy) or placement.implementation not in ("auto", "xla"):
            self.plan(problem, strategy, placement.implementation, Target(placement.device))

    def plan(
        self,
        problem: P,
        strategy: BlueprintStrategy,
        implementation: str,
        target: Target,
        tuning: Table = _UNTUNED,
    ) -> Plan:
        def xla(reason: str) -> Plan:
            return Plan(op=self.name, problem=problem, reason=reason)

        if self.why_always_xla:
            return xla(self.why_always_xla)
        if problem.is_empty:
            if _has_constraints(strategy):
                self.plan(problem.made_nonempty(), strategy, "xla", target)
            return xla("the input is empty")
        reason = problem.why_no_kernel()
        if reason and _has_constraints(strategy):
            raise InvalidBlueprintError(f"strategy={strategy!r} cannot be obeyed: {reason}")
        chosen = None if reason else _select(self, problem, strategy, target.device, tuning)
        if implementation == "xla":
            return xla('the implementation is "xla"')
        if implementation == "interpret":
            _compat.require_interpreter()
        if implementation == "emulate":
            require_emulator(target.device)
        if chosen and not target.obstacle:
            return chosen
        if implementation == "auto":
            return xla(reason or target.obstacle or "")
        lacks_only_a_device = not reason and implementation == "kernel"
        on_cpu = (
            ', and "emulate" or "interpret" runs kernels on a CPU' if lacks_only_a_device else ""
        )
        raise KernelUnavailableError(
            f'{self.name} of {problem} cannot run under "{implementation}": '
            f'{reason or target.obstacle}. ck.implementation("auto") falls back to XLA{on_cpu}.'
        )

    def kernel_plan(
        self, plan: Plan, strategy: BlueprintStrategy, device: Device
    ) -> KernelPlan[Any, Blueprint]:
        name = f"cubek_{self.name}{strategy}"
        return KernelPlan(name=name, problem=plan.problem, blueprint=plan.blueprint, device=device)

    def _require_type(self, field: str, value: object, expected: type) -> None:
        require(isinstance(value, expected), field, value, f"it must be a {expected.__name__}")


def _has_constraints(strategy: BlueprintStrategy) -> bool:
    return isinstance(strategy, Forced) or bool(strategy.hints and strategy.hints.constraints())


@functools.lru_cache(maxsize=4096)
def _select(
    operation: Operation[Any, Any, Any],
    problem: Problem,
    strategy: BlueprintStrategy,
    device: Device,
    tuning: Table,
) -> Plan:
    if isinstance(strategy, Forced):
        blueprint, reason = strategy.blueprint, "forced"
    elif blueprint := _tuned(operation, problem, strategy, device, tuning):
        reason = "tuned"
    else:
        blueprint = operation.infer(problem, device, strategy.hints or operation.hints_type())
        reason = "inferred from hints" if _has_constraints(strategy) else "inferred"
    operation.validate(problem, device, blueprint)
    return Plan(
        op=operation.name,
        problem=problem,
        blueprint=blueprint,
        reason=reason,
        estimated_seconds=operation.estimate(problem, device, blueprint),
    )


def _tuned(
    operation: Operation[Any, Any, Any],
    problem: Problem,
    strategy: BlueprintStrategy,
    device: Device,
    tuning: Table,
) -> Any:
    """An entry that was timed at another size of its bucket may be illegal here, or a poor fit."""
    hints = strategy.hints or operation.hints_type()

    def fits(blueprint: Any) -> bool:
        usual = operation.infer(problem, device, hints)
        seconds, limit = (operation.estimate(problem, device, x) for x in (blueprint, usual))
        return tile_kind(blueprint) == tile_kind(usual) and seconds <= limit * _POOR_FIT

    for entry in tuning.matches(operation.name, problem, strategy, device):
        blueprint, is_exact = (
            entry.winner.blueprint,
            entry.timed_sizes == (*problem.sizes.values(),),
        )
        with contextlib.suppress(InvalidBlueprintError):
            operation.validate(problem, device, blueprint)
            if hints._allow(blueprint) and (is_exact or fits(blueprint)):
                return blueprint
    return None
