"""Picks a matmul's blueprint: which kernels compete, and then the cheapest of their candidates."""

from dataclasses import replace

from cubek_jax._arch import Device
from cubek_jax._core import TileMatmulKind, TileSize, ranked
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.sm90 import estimates
from cubek_jax._ops.matmul.sm90.register import candidates as register
from cubek_jax._ops.matmul.sm90.register.geometry import MAX_TILE_SIDE
from cubek_jax._ops.matmul.sm90.search import Search, geometry_of
from cubek_jax._ops.matmul.sm90.wgmma import candidates as wgmma

_THIN_SIDE = 16
_SMALL_MATRIX = 32 * 32


def infer(problem: MatmulProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    search, kind = Search(problem, device, hints), hints.tile_matmul
    # Sizes that suit tensor cores are taken to be meant for them.
    is_sized = any((hints.tile, hints.partition, hints.stage))
    is_open = _is_degenerate(problem.layout.size) and not is_sized
    may_be_wgmma = kind is TileMatmulKind.WGMMA or (
        not kind and problem.numerics.allows_tensor_cores
    )
    # XLA multiplies an f32 vector exactly at any precision, and TF32 would not be faster.
    is_f32_vector = problem.numerics.operands[0] == "float32" and 1 in problem.layout.size
    choices = wgmma.choices(search) if may_be_wgmma else []
    if kind is not TileMatmulKind.WGMMA and (is_open or is_f32_vector or not choices):
        units = register.staged_choices(search)
        if is_open or not units:
            units += register.direct_choices(search)
        choices = units if units and is_f32_vector else choices + units
    if choices:
        return ranked(choices)[0].blueprint
    # Validating this names the limit that the hints pass.
    has_unit_rows = bool(hints.tile and hints.tile[0] and hints.tile[0] <= MAX_TILE_SIDE)
    meant = wgmma if may_be_wgmma and (kind or not has_unit_rows) else register
    return replace(meant.least_demanding(search), splits=hints.splits or 1)


def validate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    geometry_of(problem, device, blueprint).validate()


def estimate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    return estimates.seconds(geometry_of(problem, device, blueprint))


def _is_degenerate(size: TileSize) -> bool:
    """Whether most of a tensor-core tile would be padding."""
    return min(size) <= _THIN_SIDE or size.m * size.n <= _SMALL_MATRIX
