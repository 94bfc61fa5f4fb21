"""Applies an `Epilogue` to a consumer's sums, and stores them one subtile at a time."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import mosaic
from cubek_jax._core import View
from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.indexing import Index, Position
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.mainloop import Mainloop, N, Place, TiledMatrices
from cubek_jax._kernels.gemm.scheduler import WorkTile


class Subtile(NamedTuple):
    at: Position
    number: int  # This counts a consumer's subtiles from zero.
    warpgroup: Index
    layout: Any


class Broadcast(Part):
    """Holds an epilogue's operand that varies along one side of the result, or along neither."""

    gmem: Ref
    view: View
    side: int | None  # Its last axis lies along this side: `M` or `N`.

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
    """Loads an epilogue's operand with the result's shape, such as a residual (CUTLASS's C)."""

    def fetch(self, subtile: Subtile) -> None:
        """Starts to load a subtile. It is called two subtiles before `read`."""

    def read(self, subtile: Subtile) -> jax.Array:
        raise NotImplementedError


class SubtileEpilogue(Part):
    out: TiledMatrices  # Its tile is a subtile.
    epilogue: Epilogue
    operands: Sequence[Broadcast | Source]
    dtype: str  # The epilogue computes in this.
    further: Sequence[Ref] = ()  # These results are like `out`, and share its stages.

    # Whether the main loop has registers to spare for the first of the vectors.
    loads_early: ClassVar[bool] = False

    @property
    def results(self) -> list[Ref]:
        return [self.out.gmem, *self.further]

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None:
        """Runs `mainloop.multiply` and stores its result. The epilogue's loads start first."""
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

        def subtile(number: int) -> Subtile:
            return Subtile(locate(*order[number]), number, warpgroup, layout)

        def fetch(number: int) -> None:
            for x in self.operands:
                if isinstance(x, Source) and number < len(order):
                    x.fetch(subtile(number))

        if self.loads_early:
            vectors(0)
        for number in range(mosaic.STORE_STAGES):
            fetch(number)
        strips = [
            x for sums in mainloop.multiply(tile, place) for x in tile_ops.cut(sums, 1, width)
        ]
        for number, (row, column) in enumerate(order):
            rows = slice(row * height, (row + 1) * height)
            total, *others = (x[rows].astype(self.dtype) for x in strips[column :: counts[N]])
            loaded = vectors(number)
            vectors(number + 1)
            operands = [
                x.repeated(loaded[index], total, layout)
                if isinstance(x, Broadcast)
                else x.read(subtile(number)).astype(self.dtype)
                for index, x in enumerate(self.operands)
            ]
            results = self.epilogue.apply(self.epilogue.added(total, *operands), *others, *operands)
            for which, pair in enumerate(zip(jax.tree.leaves(results), self.results, strict=True)):
                count = len(self.results)
                self.store(*pair, subtile(number), number * count + which, len(order) * count)
            fetch(number + mosaic.STORE_STAGES)  # The store's barrier came after the reads.

    def store(self, value: jax.Array, gmem: Ref, subtile: Subtile, number: int, count: int) -> None:
        """Makes the `number`th of a consumer's `count` stores for a tile."""
        raise NotImplementedError

    def _locate(
        self, mainloop: Mainloop, tile: WorkTile, place: Place, counts: Sequence[int], *within: int
    ) -> Position:
        """Finds a subtile's position from its block's, its consumer's and its own in those."""
        sides = self.out.matrices.rows, self.out.matrices.columns
        levels = zip(sides, mainloop.consumers, place, counts, within, strict=True)
        return tile.position | {
            side: (tile.position[side] * consumers + consumer) * count + subtile
            for side, consumers, consumer, count, subtile in levels
        }
