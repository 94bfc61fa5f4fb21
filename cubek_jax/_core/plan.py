"""The outcome of planning one call."""

from dataclasses import dataclass
from typing import Any

from cubek_jax._arch.device import Device
from cubek_jax._core.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one primitive runs.

    Attributes:
        op: The operation's name.
        problem: Its shapes, dtypes and flags.
        blueprint: The kernel's blueprint, or None where plain XLA is used.
        reason: Where the blueprint came from, or why there is none.
        estimated_seconds: The cost model's estimate, never a measurement. None for XLA.
    """

    op: str
    problem: Problem
    blueprint: Any = None
    reason: str
    estimated_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class KernelPlan[P: Problem, Blueprint]:
    """All that a kernel is built from."""

    name: str
    problem: P
    blueprint: Blueprint
    device: Device
