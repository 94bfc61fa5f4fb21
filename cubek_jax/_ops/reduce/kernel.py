"""In the reduction kernel, threads accumulate on their own and exchange values once at the end."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.tile_ops import State
from cubek_jax._kernels.common.views import from_view, to_view
from cubek_jax._kernels.rows.blocks import Fold, RowBlocks
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint
from cubek_jax._kernels.rows.iterator import RowIterator, RowTile
from cubek_jax._ops.reduce import selector
from cubek_jax._ops.reduce.definitions import REDUCTIONS, Reduction
from cubek_jax._ops.reduce.problem import ReduceProblem
from cubek_jax._runtime.target import KernelPlan


def run(plan: KernelPlan[ReduceProblem, ReduceBlueprint], *operands: jax.Array) -> jax.Array:
    problem = plan.problem
    passes = selector.passes(problem, plan.device, plan.blueprint)
    arrays: Sequence[jax.Array] = list(
        map(to_view, operands, problem.signature.inputs, passes[0].rows.operands)
    )
    written = "int8" if problem.out_dtype == "bool" else problem.out_dtype
    for number, each in enumerate(passes):
        blocks, is_last = RowBlocks(each), each is passes[-1]
        arrays = blocks.launch(
            _Kernel(problem, blocks, len(arrays), is_first=number == 0, is_last=is_last).visit,
            [blocks.arrange(x, i) for i, x in enumerate(arrays)],
            [
                jax.ShapeDtypeStruct(each.partial_shape, dtype)
                for dtype in ([written] if is_last else problem.partial_dtypes)
            ],
            plan.name.replace("reduce", problem.reduction + "_partials" * (number > 0), 1),
        )
    result = arrays[0].astype(problem.out_dtype)
    return from_view(result, (problem.kept,), problem.signature.output, problem.sizes)


@dataclass(frozen=True)
class _Kernel:
    """Runs one pass. The first reads x and any mask, and later ones read the previous pass."""

    problem: ReduceProblem
    blocks: RowBlocks
    inputs: int
    is_first: bool
    is_last: bool

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.problem.reduction]

    @property
    def identity(self) -> float:
        """Returns what a fully masked row gives, which must survive the cast to the result."""
        return self.reduction.identity(jnp.dtype(self.problem.value_dtype))

    def visit(self, iterator: RowIterator, split: Index, *gmems: Ref) -> None:
        reduction, dtype = self.reduction, self.problem.partial_dtypes[0]
        identity = [(self.identity, dtype), *((0, each) for each in reduction.extras)]
        read = functools.partial(self._read, gmems[: self.inputs])
        fold = Fold(identity, read, reduction.combine, reduction.along)
        results = reduction.partial(self.blocks.fold(fold, iterator, split))
        if self.is_last:
            results = [reduction.finish(results[-1], self.problem.count)]
        for gmem, result in zip(gmems[self.inputs :], results, strict=True):
            self.blocks.store_per_row(gmem, iterator, split, result)

    def _read(self, gmems: Sequence[Ref], tile: RowTile) -> State:
        rows, reduction = self.blocks.each.rows, self.reduction
        x, *others = (tile.load(gmem, rows.axes_of(i)) for i, gmem in enumerate(gmems))
        if self.is_first:
            x = reduction.prepare(x, self.problem.partial_dtypes[0])
            x = tile_ops.mask(x, others[0] == 0 if others else None, self.identity)
        x = tile_ops.mask(x, tile.repeated, self.identity)
        return reduction.start(x, lambda: tile.indices(rows.axis) if self.is_first else others[0])
