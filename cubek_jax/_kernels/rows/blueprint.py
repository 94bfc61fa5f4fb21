"""Reductions, softmax and the norms share these hints, this blueprint and these strategies."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from cubek_jax._arch.thread_tile import DEFAULT_LOADS
from cubek_jax._core import AutotuneLevel, Checked, Hints, Inferred
from cubek_jax._core.strategy import CatalogEntry

Routine = Literal["unit", "plane", "cube"]
ROUTINES: tuple[Routine, ...] = get_args(Routine)

_LABELS = {"unit": "Unit", "plane": "Plane independent", "cube": "Cube use_planes"}


@dataclass(frozen=True, kw_only=True)
class ReduceHints(Hints):
    """These hints constrain the `ReduceBlueprint` that is inferred.

    Attributes:
        routine: Who owns one output; see `ReduceBlueprint`.
        parallel_output_vectorization: Whether a worker takes several rows; see `ReduceBlueprint`.
        autotune_level: How coarsely a tuning key buckets sizes. It changes no inference.
    """

    routine: Routine | None = None
    parallel_output_vectorization: bool | None = None
    autotune_level: AutotuneLevel = AutotuneLevel.BALANCED

    def constraints(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().constraints().items() if name != "autotune_level"
        }


@dataclass(frozen=True, kw_only=True)
class ReduceBlueprint(Checked):
    """This fixes the kernel that reads a reduction's input. Any later passes are inferred.

    Attributes:
        routine: Who owns one output. `"unit"`: one thread, with no exchange. `"plane"`: the lanes
            of a warp, which shuffle once at the end. `"cube"`: a block, per warp and then across
            warps. An axis too short for all of those threads uses as many as it can.
        loads: The most loads of one row that a thread has in flight, from 1 to 8.
        splits: How many blocks share the reduced axis. Above 1, a second pass combines them.
        parallel_output_vectorization: Along the last axis, a worker reduces up to four
            neighbouring rows and stores their results together. Along another it has no effect.
    """

    routine: Routine
    loads: int = DEFAULT_LOADS
    splits: int = 1
    parallel_output_vectorization: bool = False

    def __str__(self) -> str:
        parallel = " parallel" * self.parallel_output_vectorization
        return f"{self.routine}{parallel}, loads {self.loads}, splits {self.splits}"


def reduce_strategies() -> list[CatalogEntry]:
    """Returns CubeK's six strategies for a reduction: each routine, serial and then parallel."""
    return [
        CatalogEntry(
            f"{routine}_{name}",
            f"{_LABELS[routine]} ({name})",
            Inferred(
                ReduceHints(
                    routine=routine,
                    parallel_output_vectorization=name == "parallel",
                    autotune_level=AutotuneLevel.FULL,
                )
            ),
        )
        for routine in ROUTINES
        for name in ("serial", "parallel")
    ]
