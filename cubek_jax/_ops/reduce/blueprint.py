"""A reduction's hints and blueprint, and the tile that follows from one."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from cubek_jax._ops.reduce.problem import ReduceProblem, Remainder
from cubek_jax._plan.budgets import MAX_EXCHANGED_VECTOR
from cubek_jax._plan.device import MAX_EXTENT, VECTOR_BYTES, WARPGROUP_THREADS, Device
from cubek_jax._plan.strategy import Hints
from cubek_jax._plan.thread_tile import (
    DEFAULT_LOADS,
    ThreadTile,
    ThreadTileBuilder,
    require_launchable,
    widest_vector,
)
from cubek_jax._plan.validation import require, require_one_of, set_count

type Routine = Literal["unit", "plane", "cube"]
ROUTINES: tuple[Routine, ...] = ("unit", "plane", "cube")

OUTER, REDUCED, INNER = range(3)
MAX_SPLITS = 8192
_LINE_LANES = 8  # Eight 16-byte loads side by side fill a cache line.


@dataclass(frozen=True, kw_only=True)
class ReduceHints(Hints):
    """A partial wish for a `ReduceBlueprint`.

    Attributes:
        routine: Who owns one output; see `ReduceBlueprint`.
    """

    routine: Routine | None = None

    def __post_init__(self) -> None:
        require_one_of("routine", self.routine, (*ROUTINES, None))


@dataclass(frozen=True, kw_only=True)
class ReduceBlueprint:
    """Every choice that shapes the pass that reads a reduction's input. Later ones are inferred.

    Attributes:
        routine: Who owns one output. `"unit"`: one thread, with no exchange. `"plane"`: the lanes
            of a warp, which shuffle once at the end. `"cube"`: a block, per warp and then across
            warps. An axis too short for all of those threads uses as many as it can.
        loads: The most loads that a thread has in flight, from 1 to 8.
        splits: How many blocks share the reduced axis. Above 1, a second pass combines them.
    """

    routine: Routine
    loads: int = DEFAULT_LOADS
    splits: int = 1

    def __post_init__(self) -> None:
        require_one_of("routine", self.routine, ROUTINES)
        set_count(self, "loads")
        set_count(self, "splits")

    def __str__(self) -> str:
        return f"{self.routine}, loads {self.loads}, splits {self.splits}"


@dataclass(frozen=True)
class Pass:
    """One kernel launch, which writes `[splits, outer, inner]`."""

    source: Remainder
    blueprint: ReduceBlueprint

    @property
    def kept_axes(self) -> list[int]:
        return [axis for axis in range(len(self.source.extents)) if axis != REDUCED]

    @property
    def grid(self) -> list[int]:
        return [self.blueprint.splits, *(self.tile.whole_tiles[axis] for axis in self.kept_axes)]

    @cached_property
    def reads_flat_rows(self) -> bool:
        """Whether each block takes one long, misaligned row, and reads its aligned middle."""
        extents, itemsize = self.source.extents, self.source.itemsize
        return (
            self.blueprint.routine == "cube"
            and len(extents) == 2
            and extents[REDUCED] * itemsize % VECTOR_BYTES != 0
            and extents[REDUCED] * itemsize > (WARPGROUP_THREADS + 2) * VECTOR_BYTES
            and math.prod(extents) <= MAX_EXTENT
        )

    @cached_property
    def tile(self) -> ThreadTile:
        extents, routine = self.source.extents, self.blueprint.routine
        if self.reads_flat_rows:
            vector = VECTOR_BYTES // self.source.itemsize
            shortest_middle = (extents[REDUCED] // vector - 1) * vector
            builder = ThreadTileBuilder(
                (extents[OUTER], shortest_middle), vector, self.blueprint.loads
            )
            return builder.lanes(REDUCED).warps(REDUCED).repeats(REDUCED).build()
        vector = widest_vector(extents[-1], [self.source.itemsize])
        kept = self.kept_axes[::-1]
        if routine == "cube" and INNER in kept:
            vector = min(vector, MAX_EXCHANGED_VECTOR)
        builder = ThreadTileBuilder(extents, vector, self.blueprint.loads)
        if routine != "unit":
            if INNER in kept:
                builder.lanes(INNER, at_most=_LINE_LANES)
            builder.lanes(REDUCED)
        if routine == "cube":
            builder.warps(REDUCED)
        return builder.lanes(*kept).warps(*kept).repeats(REDUCED, *kept).build()


def validate(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> None:
    """Raises `InvalidBlueprintError` unless the kernel can be built from `blueprint`."""
    splits = blueprint.splits
    require(splits <= MAX_SPLITS, "splits", splits, f"the limit is {MAX_SPLITS}")
    require_launchable(blueprint.loads, math.prod(Pass(problem.start, blueprint).grid))
