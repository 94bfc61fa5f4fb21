"""Picks a matmul's blueprint: which kernels compete, and then the cheapest of their candidates."""

from dataclasses import replace
from types import ModuleType

from cubek_jax._arch import Device
from cubek_jax._core import TileMatmulKind, TileSize, ranked
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import estimates
from cubek_jax._ops.matmul.tiled.mma import candidates as mma
from cubek_jax._ops.matmul.tiled.register import candidates as register
from cubek_jax._ops.matmul.tiled.register.geometry import MAX_TILE_SIDE
from cubek_jax._ops.matmul.tiled.search import Search, geometry_of
from cubek_jax._ops.matmul.tiled.wgmma import candidates as wgmma

_THIN_SIDE = 16
_SMALL_MATRIX = 32 * 32


def infer(problem: MatmulProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    search, kind = Search(problem, device, hints), hints.tile_matmul
    # Sizes that suit tensor cores are taken to be meant for them.
    is_sized = any((hints.tile, hints.partition, hints.stage))
    is_open = _is_degenerate(problem.layout.size) and not is_sized
    is_wanted = kind not in (None, TileMatmulKind.REGISTER)
    may_be_cores = is_wanted or (not kind and problem.numerics.allows_tensor_cores)
    cores = tensor_cores(device, kind)
    # XLA multiplies an f32 vector exactly at any precision, and TF32 would not be faster.
    is_f32_vector = problem.numerics.operands[0] == "float32" and 1 in problem.layout.size
    choices = cores.choices(search) if may_be_cores else []
    if not is_wanted and (is_open or is_f32_vector or not choices):
        units = register.staged_choices(search)
        if is_open or not units:
            units += register.direct_choices(search)
        choices = units if units and is_f32_vector else choices + units
    if choices:
        return ranked(choices)[0].blueprint
    # Validating this names the limit that the hints pass.
    has_unit_rows = bool(hints.tile and hints.tile[0] and hints.tile[0] <= MAX_TILE_SIDE)
    has_unit_rows &= cores is wgmma
    meant = cores if may_be_cores and (kind or not has_unit_rows) else register
    return replace(meant.least_demanding(search), splits=hints.splits or 1)


def tensor_cores(device: Device, kind: TileMatmulKind | None) -> ModuleType:
    """The candidates of the instruction that is asked for, or else of the device's best."""
    is_wgmma = kind is TileMatmulKind.WGMMA or (
        kind is not TileMatmulKind.MMA and device.arch.has_wgmma
    )
    return wgmma if is_wgmma else mma


def validate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    geometry_of(problem, device, blueprint).validate()


def estimate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    return estimates.seconds(geometry_of(problem, device, blueprint))


def _is_degenerate(size: TileSize) -> bool:
    """Whether most of a tensor-core tile would be padding."""
    return min(size) <= _THIN_SIDE or size.m * size.n <= _SMALL_MATRIX
