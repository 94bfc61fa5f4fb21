"""What operations share that give a tensor-core kernel another scheduler, main loop or epilogue.

Each describes its work as a plain matmul, and says in a geometry of its own what differs.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

from cubek_jax._arch import Device
from cubek_jax._core import TileMatmulKind, ranked, require
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled.mma.geometry import MmaGeometry
from cubek_jax._ops.matmul.tiled.search import Search
from cubek_jax._ops.matmul.tiled.selector import tensor_cores
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry
from cubek_jax._ops.matmul.tiled.wgmma.geometry import WgmmaGeometry


class VariantGeometry(TensorCoreGeometry):
    """`of` lays it over the geometry of the blueprint's instruction, which `super()` then is."""

    name: ClassVar[str]  # The public function's.
    takes_splits: ClassVar[bool] = False

    @classmethod
    def of(cls, problem: Any, device: Device, blueprint: MatmulBlueprint) -> Self:
        is_mma = blueprint.tile_matmul is TileMatmulKind.MMA
        return _over(cls, MmaGeometry if is_mma else WgmmaGeometry)(problem, device, blueprint)

    @property
    def could_store_unaligned(self) -> bool:
        return False

    def validate(self) -> None:
        blueprint = self.blueprint
        is_taken = blueprint.tile_matmul is not TileMatmulKind.REGISTER
        limit = f"{self.name} takes only WGMMA and MMA"
        require(is_taken, "tile_matmul", blueprint.tile_matmul, limit)
        for field in ("tail_splits", "splits")[: 2 - self.takes_splits]:
            count = getattr(blueprint, field)
            require(count == 1, field, count, f"for {self.name} it must be 1")
        super().validate()  # type: ignore[safe-super]


@functools.cache
def _over(variant: type, instruction: type) -> type:
    return type(variant.__name__, (variant, instruction), {})


def infer(
    geometry: Callable[[MatmulBlueprint], VariantGeometry],
    matmul: MatmulProblem,
    device: Device,
    hints: MatmulHints,
    *,
    in_place: bool = False,
) -> MatmulBlueprint:
    """Where the hints allow no legal blueprint, it gives one for `validate` to refuse."""
    search, kind = Search(matmul, device, hints, geometry, in_place), hints.tile_matmul
    candidates = tensor_cores(device, kind)
    if kind is not TileMatmulKind.REGISTER and (choices := candidates.choices(search)):
        return ranked(choices)[0].blueprint
    draft = candidates.least_demanding(search)
    return replace(
        draft,
        splits=hints.splits or 1,
        tile_matmul=kind or draft.tile_matmul,
        in_place=in_place and kind is not TileMatmulKind.REGISTER,
    )
