"""Picks a grouped matmul's blueprint. Estimates take the groups to be of one size."""

import functools
import math
from functools import cached_property

from cubek_jax._arch import Device, mosaic
from cubek_jax._core import ceil_div, extent, require
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.tiled import estimates, variants
from cubek_jax._ops.matmul.tiled.selector import tensor_cores
from cubek_jax._ops.matmul.tiled.wgmma import candidates as wgmma
from cubek_jax._ops.ragged_dot.problem import GROUPS, ROWS, RaggedProblem


class GroupedGeometry(variants.VariantGeometry):
    name = "ragged_dot"

    def __init__(self, problem: RaggedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        super().__init__(problem.matmul, device, blueprint)
        self.groups, self.rows = problem.sizes[GROUPS], problem.sizes[ROWS]


class RaggedRowsGeometry(GroupedGeometry):
    """A tile of rows is *visited* once for each group that has any of them."""

    clusters = ((1, 1), (1, 2))  # Blocks above one another may be in different groups.

    @property
    def most_visits(self) -> int:
        """The rows before and after the groups count as two more."""
        return min(ceil_div(self.rows, self.tiling.block.m) + self.groups + 1, self.rows)

    def cluster_grid(self, cluster: tuple[int, int]) -> tuple[int, int]:
        tiles, across = super().cluster_grid(cluster)
        return min(tiles + self.groups - 1, self.rows), across

    def nbytes(self, array: Matrices) -> int:
        return super().nbytes(array) * (min(self.groups, self.rows) if array is self.rhs else 1)

    def validate(self) -> None:
        super().validate()
        width, tile = mosaic.SWIZZLE_BYTES[0], tuple(self.tiling.tile)
        require(not self.layout.swapped, "tile", tile, "the result's rows must come first")
        least = width // self.out_itemsize
        is_stored = self.store_swizzle == width or not self.uses_tma
        require(is_stored, "tile", tile, f"n must be a multiple of {least}")


class RaggedSumGeometry(GroupedGeometry):
    """Each group has a result of its own, for which it takes its own steps along the rows."""

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.rows, self.groups * self.step_k) + (self.groups > 1)

    def cluster_tiles(self, cluster: tuple[int, int]) -> int:
        return self.groups * math.prod(self.cluster_grid(cluster))

    def nbytes(self, array: Matrices) -> int:
        return super().nbytes(array) * (self.groups if array is self.out else 1)

    def validate(self) -> None:
        super().validate()
        is_by_rows = all(x.view[0] == ROWS for x in (self.lhs, self.rhs))
        require(is_by_rows, "in_place", False, "f32 must be transposed on chip, so it must be True")


def geometry_of(
    problem: RaggedProblem, device: Device, blueprint: MatmulBlueprint
) -> GroupedGeometry:
    kind = RaggedSumGeometry if problem.sums_rows else RaggedRowsGeometry
    return kind.of(problem, device, blueprint)


def infer(problem: RaggedProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    converts = problem.sums_rows and problem.matmul.numerics.operands[0] == "float32"
    converts &= tensor_cores(device, hints.tile_matmul) is wgmma
    geometry = functools.partial(geometry_of, problem, device)
    return variants.infer(geometry, problem.matmul, device, hints, in_place=converts)


def validate(problem: RaggedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    geometry_of(problem, device, blueprint).validate()


def estimate(problem: RaggedProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    return estimates.seconds(geometry_of(problem, device, blueprint)) * extent(
        problem.mapped, problem.sizes
    )
