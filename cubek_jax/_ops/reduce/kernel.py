"""The reduction kernel: threads accumulate on their own, and exchange once at the end."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._mosaic import launch, tile_ops, tile_order
from cubek_jax._mosaic.direct import FlatRow, Registers, Starts
from cubek_jax._mosaic.launch import Index, Ref
from cubek_jax._mosaic.views import from_view
from cubek_jax._ops.reduce import selector
from cubek_jax._ops.reduce.blueprint import OUTER, REDUCED, Pass, ReduceBlueprint
from cubek_jax._ops.reduce.definitions import REDUCTIONS, Reduction
from cubek_jax._ops.reduce.problem import ReduceProblem
from cubek_jax._plan.plan import KernelPlan

type Loaded = tuple[jax.Array, jax.Array | None]  # A tile, and where it must not be counted.


def run(plan: KernelPlan[ReduceProblem, ReduceBlueprint], x: jax.Array) -> jax.Array:
    problem = plan.problem
    passes = selector.passes(problem, plan.device, plan.blueprint)
    for number, each in enumerate(passes):
        is_last = number == len(passes) - 1
        extents = each.source.extents
        # A kernel cannot write booleans.
        finishes_dtype = is_last and problem.out_dtype != "bool"
        x = launch.launch(
            _Kernel(problem, each, Registers(each.tile), is_last).body,
            [x.reshape(-1 if each.reads_flat_rows else extents)],
            name=plan.name.replace("reduce", problem.reduction + "_partials" * (number > 0), 1),
            out=jax.ShapeDtypeStruct(
                (each.blueprint.splits, *(extents[axis] for axis in each.kept_axes)),
                problem.out_dtype if finishes_dtype else problem.accumulator_dtype,
            ),
            blocks=math.prod(each.grid),
        )
    x = x.astype(problem.out_dtype)
    return from_view(x, (problem.kept,), problem.signature.output, problem.sizes)


@dataclass(frozen=True)
class _Kernel:
    problem: ReduceProblem
    each: Pass
    registers: Registers
    is_last: bool

    def body(self, x_gmem: Ref, out_gmem: Ref) -> None:
        split, *numbers = tile_order.unravel(lax.axis_index(launch.BLOCK), self.each.grid)
        reduce = self._reduce_flat_row if self.each.reads_flat_rows else self._reduce_tiles

        def visit(starts: Starts) -> None:
            total = reduce(x_gmem, split, starts)
            if self.is_last:
                total = self.reduction.finish(total, self.problem.count)
            self.registers.store(out_gmem.at[split], starts, self.each.kept_axes, total)

        self.registers.visit_own(dict(zip(self.each.kept_axes, numbers, strict=True)), visit)

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.problem.reduction]

    def _reduce_tiles(self, x_gmem: Ref, split: Index, starts: Starts) -> jax.Array:
        registers, axes = self.registers, range(len(self.registers.tile.extents))

        def load(number: Index) -> Loaded:
            at = starts | {REDUCED: registers.start(REDUCED, number)}
            return registers.load(x_gmem, at, axes), registers.repeated(REDUCED, number)

        return self._accumulate(load, registers.tile.covering_tiles[REDUCED], split)

    def _reduce_flat_row(self, x_gmem: Ref, split: Index, starts: Starts) -> jax.Array:
        length = self.each.source.extents[REDUCED]
        row = FlatRow(x_gmem, self.registers, starts[OUTER] * length, length)
        ends = self.reduction.combine(*(self._visible(*end) for end in row.load_ends()))
        ends = self._visible(self.reduction.along(ends, (0,)), jnp.int32(split) != 0)
        return self.reduction.combine(ends, self._accumulate(row.load_middle, row.tiles, split))

    def _accumulate(self, load: Callable[[Index], Loaded], tiles: int, split: Index) -> jax.Array:
        """Reduces this split's share of the tiles along the axis: every `splits`th."""
        splits, dtype = self.each.blueprint.splits, self.problem.accumulator_dtype

        def step(visited: Index, total: jax.Array) -> jax.Array:
            return self.reduction.combine(total, self._visible(*load(split + visited * splits)))

        start = self.registers.full(self.reduction.identity(dtype), dtype)
        total = lax.fori_loop(0, tile_order.share(tiles, splits, split), step, start)
        if REDUCED not in self.registers.axes:
            return total
        return self.reduction.along(total, (self.registers.axes.index(REDUCED),))

    def _visible(self, values: jax.Array, hidden: jax.Array | None) -> jax.Array:
        dtype = self.problem.accumulator_dtype
        return tile_ops.mask(values.astype(dtype), hidden, self.reduction.identity(dtype))
