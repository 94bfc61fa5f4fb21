"""`scale_and_mask` takes these hints and this blueprint."""

from dataclasses import dataclass

from cubek_jax._arch.thread_tile import DEFAULT_LOADS
from cubek_jax._core import Checked, Hints


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskHints(Hints):
    """These hints constrain a `ScaleAndMaskBlueprint`, and have the same fields."""

    loads: int | None = None


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskBlueprint(Checked):
    """This fixes every choice in the kernel of `scale_and_mask`.

    Attributes:
        loads: The most loads of x that a thread has in flight, from 1 to 8.
    """

    loads: int = DEFAULT_LOADS

    def __str__(self) -> str:
        return f"loads {self.loads}"
