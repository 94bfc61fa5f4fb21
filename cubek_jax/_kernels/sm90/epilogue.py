"""How a matmul's sums leave a consumer: by subtiles, through an `Epilogue` and shared memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import WARP_THREADS, WARPGROUP_WARPS, ThreadTile, mosaic
from cubek_jax._core import View
from cubek_jax._kernels.common import inline_ptx, tile_ops
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.common.registers import thread_layout
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.sm90 import tma
from cubek_jax._kernels.sm90.mainloop import M, Mainloop, N, Operand, Place


class Broadcast(Part):
    """An operand of the epilogue that varies along one side of the result, or along neither."""

    gmem: Ref
    view: View
    side: int | None  # That of its last axis: `M` or `N`.

    def load(self, at: Position, shape: tuple[int, int], layout: Any) -> jax.Array:
        if self.side is None:
            return self.gmem[tuple(at[axis] for axis in self.view) or ...]
        (*batch, last), size = self.view, shape[self.side]
        # A subtile past the result's edge is dropped, so any part of the operand suits it.
        start = jnp.minimum(at[last] * size, self.gmem.shape[-1] - size)
        window = self.gmem.at[(*(at[axis] for axis in batch), pl.ds(start, size))]
        return plgpu.load(window, layout=layout.reduce(1 - self.side), optimized=False)

    def repeated(self, loaded: jax.Array, like: jax.Array, layout: Any) -> jax.Array:
        axes = [] if self.side is None else [self.side]
        tile = lax.broadcast_in_dim(loaded.astype(like.dtype), like.shape, axes)
        return plgpu.layout_cast(tile, layout)


class Source(Part):
    """An operand of the epilogue with the result's shape, such as a residual: CUTLASS's C.

    Each consumer has TMA fetch its own subtiles, two ahead.
    """

    operand: Operand
    full: Ref

    def fetch(self, at: Position, warpgroup: Index, number: int) -> None:
        stage = self._stage(warpgroup, number)
        self.operand.load(at, stage, self.full.at[stage])

    def read(self, warpgroup: Index, number: int, layout: Any) -> jax.Array:
        stage = self._stage(warpgroup, number)
        plgpu.barrier_wait(self.full.at[stage])
        return plgpu.load(self.operand.stage(stage), layout=layout, optimized=False)

    def _stage(self, warpgroup: Index, number: int) -> Index:
        return warpgroup * mosaic.STORE_STAGES + number % mosaic.STORE_STAGES


class TmaEpilogue(Part):
    out: Operand  # Its tile is a subtile, and each consumer has stages of its own.
    epilogue: Epilogue
    operands: Sequence[Broadcast | Source]  # The epilogue's.
    dtype: str  # What it computes in.
    further: Sequence[Ref] = ()  # Results like `out`, which share its stages.

    @property
    def results(self) -> list[Ref]:
        return [self.out.gmem, *self.further]

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None:
        """Stores `mainloop.multiply`'s result. It calls that itself, to start its loads first."""
        (height, width), layout = self.out.tile, mainloop.layout
        counts = [n // size for n, size in zip(mainloop.warpgroup_tile, self.out.tile, strict=True)]
        order = list(itertools.product(*map(range, counts)))
        locate = functools.partial(self._locate, mainloop, tile, place, counts)

        # Vectors are loaded one subtile ahead. Held whole through the main loop, they can spill.
        @functools.cache
        def vector(index: int, along: int) -> jax.Array:
            operand: Any = self.operands[index]
            return operand.load(locate(along, along), self.out.tile, layout)

        def vectors(number: int) -> dict[int, jax.Array]:
            within = order[min(number, len(order) - 1)]
            return {
                index: vector(index, 0 if x.side is None else within[x.side])
                for index, x in enumerate(self.operands)
                if isinstance(x, Broadcast)
            }

        def fetch(number: int) -> None:
            for x in self.operands:
                if isinstance(x, Source) and number < len(order):
                    x.fetch(locate(*order[number]), warpgroup, number)

        vectors(0)
        for number in range(mosaic.STORE_STAGES):
            fetch(number)
        strips = [
            x for sums in mainloop.multiply(tile, place) for x in tile_ops.cut(sums, 1, width)
        ]
        for number, (row, column) in enumerate(order):
            rows = slice(row * height, (row + 1) * height)
            total, *others = (x[rows].astype(self.dtype) for x in strips[column :: counts[N]])
            vectors(number + 1)
            operands = [
                x.repeated(vectors(number)[index], total, layout)
                if isinstance(x, Broadcast)
                else x.read(warpgroup, number, layout).astype(self.dtype)
                for index, x in enumerate(self.operands)
            ]
            results = self.epilogue.apply(self.epilogue.added(total, *operands), *others, *operands)
            for which, pair in enumerate(zip(jax.tree.leaves(results), self.results, strict=True)):
                own = replace(self, out=replace(self.out, gmem=pair[1]))
                tma.store_subtile(
                    pair[0],
                    self.out.smem.at[warpgroup],
                    number * len(self.results) + which,
                    len(order) * len(self.results),
                    functools.partial(own._send, locate(row, column)),
                    conflict_free=layout == plgpu.Layout.WGMMA,
                )
            fetch(number + mosaic.STORE_STAGES)  # The store's barrier came after the reads.

    def _locate(
        self, mainloop: Mainloop, tile: WorkTile, place: Place, counts: Sequence[int], *within: int
    ) -> Position:
        """From blocks to warpgroups, and from those to subtiles."""
        sides = self.out.matrices.rows, self.out.matrices.columns
        levels = zip(sides, mainloop.consumers, place, counts, within, strict=True)
        return tile.position | {
            side: (tile.position[side] * consumers + consumer) * count + subtile
            for side, consumers, consumer, count, subtile in levels
        }

    def _send(self, at: Position, stage: Ref) -> None:
        plgpu.copy_smem_to_gmem(stage, self.out.window(at))


class UnalignedEpilogue(TmaEpilogue):
    """For rows that TMA cannot address. Each warp reads a stage's rows, and stores them itself."""

    def _send(self, at: Position, stage: Ref) -> None:
        matrices, shape = self.out.matrices, self.out.tile
        lanes = min(shape[1], WARP_THREADS)
        threads = ThreadTile(shape, (1, 1), (WARPGROUP_WARPS, 1), (WARP_THREADS // lanes, lanes))
        layout = thread_layout(threads, (M, N))
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, x, layout=layout) for x in (M, N))
        rows, columns = matrices.shape[matrices.strided_axis], matrices.shape[-1]
        inline_ptx.store_where(
            self.out.window(at),
            plgpu.load(stage, layout=layout, optimized=False),
            row * math.prod(matrices.shape[matrices.strided_axis + 1 :]) + column,
            (row < rows - at[matrices.rows] * shape[0])
            & (column < columns - at[matrices.columns] * shape[1]),
            layout,
        )
