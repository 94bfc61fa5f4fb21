"""This module derives a norm kernel's tile, grid and register use from its blueprint."""

import math
from dataclasses import replace
from functools import cached_property

from cubek_jax._core import ITEMSIZE, extent
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint
from cubek_jax._kernels.rows.geometry import Pass
from cubek_jax._ops.norm.problem import NormProblem


class _WholeRows(Pass):
    reads_flat_rows = False  # A weight's gradient needs each column in one thread.


class Geometry:
    """Derives a kernel's sizes. In a gradient, `splits` blocks each sum the weights' gradients."""

    def __init__(self, problem: NormProblem, blueprint: ReduceBlueprint) -> None:
        self.problem, self.blueprint = problem, blueprint
        self.each = _WholeRows(problem.rows, replace(blueprint, splits=1))
        self.tile = self.each.tile
        self.inputs = 1 + problem.is_gradient
        # Each thread handles this many elements over a whole row.
        self.thread_elements = self.each.tiles * self.tile.thread_elements

    @property
    def held_registers(self) -> float:
        """Counts the registers that a thread needs for its rows and the weights' gradients."""
        return self._row_registers + self.thread_elements * len(self.summed)

    @property
    def holds_rows(self) -> bool:
        """Says whether the rows fit in registers, and so are read only once."""
        return self._row_registers <= self.each.room

    @cached_property
    def summed(self) -> list[str]:
        """Lists the weights whose gradients the kernel has room to sum. XLA sums the others."""
        count = int(max(self.each.room - self._row_registers, 0) // self.thread_elements)
        return [role for role in self.problem.moving if role != "x"][:count]

    @property
    def grid(self) -> tuple[int, int]:
        across = self.blueprint.splits if self.summed else self.tile.whole_tiles[0]
        return extent(self.problem.outer, self.problem.sizes), across

    @property
    def partial_shape(self) -> tuple[int, ...]:
        """Returns the shape of a weight's partial gradients: one for each row of each block."""
        return math.prod(self.grid), self.tile.shape[0], self.problem.rows.length

    @property
    def _row_registers(self) -> float:
        """Counts the registers for rows. If short, ptxas packs a gradient's 16-bit rows."""
        problem = self.problem
        is_packed = problem.is_gradient and self.tile.vector > 1
        share = ITEMSIZE[problem.operands[0].dtype] / 4 if is_packed else 1
        return self.thread_elements * self.inputs * share
