"""Builds the FMA matmul for thin or tiny matrices, which reads device memory directly."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
from jax import lax

from cubek_jax._backends.fma.direct import DirectMatmul
from cubek_jax._kernels.common import indexing, launch, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import Registers, Starts
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import Geometry


def matmul(geometry: Geometry, name: str, *arrays: Any) -> list[jax.Array]:
    """Launches the kernel. `arrays` are A, B and a list of the epilogue's operands."""
    kernel = _Kernel(geometry)
    options: Any = dict(name=name, blocks=math.prod(kernel.backend.grid), approximate=True)
    return [launch.launch(kernel.body, *arrays, parts.written(geometry), **options)[-1]]


class _Kernel:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.backend = geometry, cast(DirectMatmul, geometry.backend)
        self._k = k = self.backend.axes((geometry.lhs.columns,))[0]
        threads = self.backend.threads
        self._products = Registers(threads)
        # Threads that share k reduce it at the end, and others at each step.
        repeats, runs = list(threads.repeats), list(threads.runs)
        repeats[k], runs[k] = 1, runs[k] if geometry.tiling.stage.k > 1 else 1
        vector = min(threads.vector, runs[-1])
        sums = replace(threads, repeats=tuple(repeats), runs=tuple(runs), vector=vector)
        self._sums = Registers(sums)

    def body(self, lhs_gmem: Ref, rhs_gmem: Ref, others: Sequence[Ref], out_gmem: Ref) -> None:
        geometry, sums = self.geometry, self._sums
        split, *numbers = indexing.unravel(lax.axis_index(launch.BLOCK), self.backend.grid)
        first, steps = indexing.split_range(geometry.steps, geometry.blueprint.splits, split)
        kept = self.backend.axes(geometry.layout.out.view)
        out_gmem = out_gmem.at[split] if geometry.blueprint.splits > 1 else out_gmem

        def visit(starts: Starts) -> None:
            def step(number: Index, total: jax.Array) -> jax.Array:
                return self._step(lhs_gmem, rhs_gmem, starts, first + number, total)

            total = lax.fori_loop(0, steps, step, self._start(starts, others))
            total = sums.reduce(lax.reduce_sum, total, self._k)
            operands = self._epilogue_operands(starts, others, without=self._k)
            sums.store(out_gmem, starts, kept, geometry.epilogue.apply(total, *operands))

        sums.visit_own(dict(zip(kept, numbers, strict=True)), visit)

    def _start(self, starts: Starts, others: Sequence[Ref]) -> jax.Array:
        """Returns the initial sums: the epilogue's addend at the first k, and zero elsewhere."""
        geometry, sums, k = self.geometry, self._sums, self._k
        addend = geometry.epilogue.addend(*self._epilogue_operands(starts, others))
        if addend is None:
            return sums.full(0, geometry.problem.numerics.accumulator)
        return tile_ops.mask(addend, sums.offsets(k) != 0 if k in sums.axes else None, 0)

    def _epilogue_operands(
        self, starts: Starts, others: Sequence[Ref], without: int | None = None
    ) -> Iterator[jax.Array]:
        """Loads every operand. The compiler drops the loads that the epilogue does not use."""
        geometry, dtype = self.geometry, self.geometry.problem.numerics.accumulator
        for gmem, view in zip(others, geometry.epilogue_views, strict=True):
            yield self._sums.load(gmem, starts, self.backend.axes(view), dtype, without=without)

    def _step(
        self, lhs_gmem: Ref, rhs_gmem: Ref, starts: Starts, step: Index, total: jax.Array
    ) -> jax.Array:
        geometry, products, k = self.geometry, self._products, self._k
        *summed, number = indexing.locate(step, geometry.k_grid).values()
        summed_axes = self.backend.axes(tuple(axis for axis, _ in geometry.layout.summed))
        at = starts | dict(zip(summed_axes, summed, strict=True)) | {k: products.start(k, number)}

        def add(*, overlaps: bool) -> jax.Array:
            lhs, rhs = (
                products.load(gmem, at, self.backend.axes(array.view), total.dtype)
                for gmem, array in ((lhs_gmem, geometry.lhs), (rhs_gmem, geometry.rhs))
            )
            repeated = products.repeated(k, number) if overlaps else None
            # Both operands are hidden, since zero times infinity is not zero.
            lhs, rhs = (tile_ops.mask(x, repeated, 0) for x in (lhs, rhs))
            return self._add(total, lhs * rhs)

        whole = self.backend.threads.whole_tiles[k]
        if whole == self.backend.threads.covering_tiles[k]:
            return add(overlaps=False)
        return lax.cond(number == whole, lambda: add(overlaps=True), lambda: add(overlaps=False))

    def _add(self, total: jax.Array, products: jax.Array) -> jax.Array:
        if self._k not in self._products.axes:
            return total + products
        axis = self._products.axes.index(self._k)
        if self._k not in self._sums.axes:
            return total + lax.reduce_sum(products, [axis])
        return functools.reduce(lax.add, tile_ops.cut(products, axis, total.shape[axis]), total)
