"""Defines what a matmul's main loops share, however they load and multiply their tiles."""

import functools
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
    """Holds a stack of matrices in device memory, cut into tiles."""

    gmem: Ref
    matrices: Matrices
    tile: tuple[int, int]  # Rows and columns, whichever of them is contiguous.

    @property
    def sides(self) -> dict[str, int]:
        """Maps the names of the row and column axes to a tile's size along each."""
        return {self.matrices.rows: self.tile[0], self.matrices.columns: self.tile[1]}


class Mainloop(Part):
    a: TiledMatrices
    b: TiledMatrices
    k_grid: tuple[tuple[str, int], ...]  # The contracted axes: their names, and their steps.
    consumers: tuple[int, int]  # The warpgroups that share a tile, along m and n.
    accumulator: str

    @property
    def layout(self) -> Any:
        """Returns the register layout of the sums that `multiply` returns."""
        raise NotImplementedError

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        """Returns a consumer's part of the tile: each product's accumulators, left to right."""
        raise NotImplementedError

    @property
    def warpgroup_tile(self) -> tuple[int, int]:
        return self.a.tile[M] // self.consumers[M], self.b.tile[N] // self.consumers[N]


@functools.cache
def loading_as(loads: type | None, kind: type) -> Any:
    """Makes the main loop that multiplies as `kind` does, and loads as `loads` does, if given."""
    return type(f"{kind.__name__}With{loads.__name__}", (loads, kind), {}) if loads else kind


class Writer(Protocol):
    """Describes an epilogue, which runs the main loop on a tile and stores the results."""

    @property
    def results(self) -> list[Ref]: ...

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None: ...
