"""This module ranks a selector's candidates, and records them for the autotuner."""

import contextvars
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_TIE = 1.03  # The cost model cannot tell times this close apart.


@dataclass(frozen=True)
class Choice[Blueprint]:
    blueprint: Blueprint
    seconds: float
    complexity: tuple[float, ...]


def ranked[B](choices: Iterable[Choice[B]]) -> list[Choice[B]]:
    """Sorts the fastest first, but prefers the simplest of those that tie with the fastest."""
    by_time = sorted(choices, key=lambda choice: choice.seconds)
    listener.get(Survey()).scored.extend(choice.blueprint for choice in by_time)
    tied = [choice for choice in by_time if choice.seconds <= by_time[0].seconds * _TIE]
    return sorted(tied, key=lambda choice: choice.complexity) + by_time[len(tied) :]


@dataclass
class Survey:
    scored: list[Any] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


# While this is set, its `Survey` collects each scored blueprint and each validation error.
listener: contextvars.ContextVar[Survey] = contextvars.ContextVar("survey")
