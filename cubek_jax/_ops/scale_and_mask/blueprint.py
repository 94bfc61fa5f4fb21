"""A masked scale's hints and blueprint, and the tile that follows from one."""

import math
from dataclasses import dataclass

from cubek_jax._arch.device import Device
from cubek_jax._arch.thread_tile import (
    DEFAULT_LOADS,
    ThreadTile,
    ThreadTileBuilder,
    require_launchable,
)
from cubek_jax._core.strategy import Hints
from cubek_jax._core.validation import set_count
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem


@dataclass(frozen=True, kw_only=True)
class ScaleAndMaskHints(Hints):
    """A partial wish for a `ScaleAndMaskBlueprint`, whose fields these are."""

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


def thread_tile(problem: ScaleAndMaskProblem, blueprint: ScaleAndMaskBlueprint) -> ThreadTile:
    extents = problem.shape_of(problem.views[-1])
    inner_first = range(len(extents) - 1, -1, -1)
    builder = ThreadTileBuilder(extents, problem.vector, blueprint.loads)
    return builder.lanes(*inner_first).warps(*inner_first).repeats(*inner_first).build()


def validate(
    problem: ScaleAndMaskProblem, device: Device, blueprint: ScaleAndMaskBlueprint
) -> None:
    """Raises `InvalidBlueprintError` unless the kernel can be built from `blueprint`."""
    require_launchable(blueprint.loads, math.prod(thread_tile(problem, blueprint).whole_tiles))
