"""What every main loop of a matmul has, however its tiles are loaded and multiplied."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.scheduler import WorkTile

M, N, K = range(3)

type Place = Sequence[Index]  # This says where a consumer is in its block, along m and n.


class TiledMatrices(Part):
    """A stack of matrices in device memory, cut into tiles."""

    gmem: Ref
    matrices: Matrices
    tile: tuple[int, int]  # Rows and columns, whichever of them is contiguous.

    @property
    def sides(self) -> dict[str, int]:
        """A tile's size along the two axes that it has."""
        return {self.matrices.rows: self.tile[0], self.matrices.columns: self.tile[1]}


class Mainloop(Part):
    a: TiledMatrices
    b: TiledMatrices
    k_grid: tuple[tuple[str, int], ...]  # The contracted axes: their names, and their steps.
    consumers: tuple[int, int]  # The warpgroups that share a tile, along m and n.
    accumulator: str

    @property
    def layout(self) -> Any:
        """The register layout of the sums that `multiply` returns."""
        raise NotImplementedError

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        """Returns a consumer's part of the tile: each product's accumulators, left to right."""
        raise NotImplementedError

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        return self.a.tile[M] // self.consumers[M], self.b.tile[N] // self.consumers[N]


class Writer(Protocol):
    """An epilogue: it runs the main loop on a tile, and stores what becomes of the sums."""

    @property
    def results(self) -> list[Ref]: ...

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None: ...
