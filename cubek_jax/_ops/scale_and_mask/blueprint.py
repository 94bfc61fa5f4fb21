"""A masked scale's hints and blueprint."""

from dataclasses import dataclass

from cubek_jax._arch.thread_tile import DEFAULT_LOADS
from cubek_jax._core import Hints, set_count


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskHints(Hints):
    """Constraints on a `ScaleAndMaskBlueprint`, whose fields these are."""

    loads: int | None = None

    def __post_init__(self) -> None:
        set_count(self, "loads", optional=True)


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskBlueprint:
    """Every choice that shapes a masked scale's kernel.

    Attributes:
        loads: The most loads of x that a thread has in flight, from 1 to 8.
    """

    loads: int = DEFAULT_LOADS

    def __post_init__(self) -> None:
        set_count(self, "loads")

    def __str__(self) -> str:
        return f"loads {self.loads}"
