"""What operations share that give the tensor-core kernel another scheduler, main loop or epilogue.

Each describes its work as a plain matmul, and says in a geometry of its own what differs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from cubek_jax._arch import Device
from cubek_jax._core import TileMatmulKind, ranked, require
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90.search import Search
from cubek_jax._ops.matmul.sm90.wgmma import candidates
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry


class VariantGeometry(WgmmaGeometry):
    name: ClassVar[str]  # The public function's.
    takes_splits: ClassVar[bool] = False

    @property
    def could_store_unaligned(self) -> bool:
        return False

    def validate(self) -> None:
        blueprint = self.blueprint
        is_wgmma = blueprint.tile_matmul is TileMatmulKind.WGMMA
        require(is_wgmma, "tile_matmul", blueprint.tile_matmul, f"{self.name} takes only WGMMA")
        for field in ("tail_splits", "splits")[: 2 - self.takes_splits]:
            count = getattr(blueprint, field)
            require(count == 1, field, count, f"for {self.name} it must be 1")
        super().validate()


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
    if kind is not TileMatmulKind.REGISTER and (choices := candidates.choices(search)):
        return ranked(choices)[0].blueprint
    return replace(
        candidates.least_demanding(search),
        splits=hints.splits or 1,
        tile_matmul=kind or TileMatmulKind.WGMMA,
        in_place=in_place and kind is not TileMatmulKind.REGISTER,
    )
