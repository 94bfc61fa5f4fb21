"""Which of the three kernels a blueprint stands for."""

from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.geometry import Geometry
from cubek_jax._ops.matmul.geometry_register import DIRECT_DEPTH, DirectGeometry, StagedGeometry
from cubek_jax._ops.matmul.geometry_wgmma import WgmmaGeometry
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._plan.device import Device
from cubek_jax._plan.tiling import TileMatmulKind


def geometry_of(problem: MatmulProblem, blueprint: MatmulBlueprint) -> Geometry:
    if blueprint.tile_matmul is TileMatmulKind.WGMMA:
        return WgmmaGeometry(problem, blueprint)
    if blueprint.pipeline_depth == DIRECT_DEPTH:
        return DirectGeometry(problem, blueprint)
    return StagedGeometry(problem, blueprint)


def validate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    """Raises `InvalidBlueprintError` unless a kernel can be built from `blueprint`."""
    geometry_of(problem, blueprint).validate(device)
