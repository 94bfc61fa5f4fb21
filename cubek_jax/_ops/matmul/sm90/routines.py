"""Which of the three kernels a blueprint stands for."""

from cubek_jax._arch.device import Device
from cubek_jax._core.tiling import TileMatmulKind
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90.geometry import Geometry
from cubek_jax._ops.matmul.sm90.register.geometry import (
    DIRECT_DEPTH,
    DirectGeometry,
    StagedGeometry,
)
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry


def geometry_of(problem: MatmulProblem, blueprint: MatmulBlueprint) -> Geometry:
    if blueprint.tile_matmul is TileMatmulKind.WGMMA:
        return WgmmaGeometry(problem, blueprint)
    if blueprint.pipeline_depth == DIRECT_DEPTH:
        return DirectGeometry(problem, blueprint)
    return StagedGeometry(problem, blueprint)


def validate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    """Raises `InvalidBlueprintError` unless a kernel can be built from `blueprint`."""
    geometry_of(problem, blueprint).validate(device)
