"""Persistent blocks, each with a loader and one or two math warpgroups. A subclass multiplies."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import budgets
from cubek_jax._arch.device import Device
from cubek_jax._kernels.common import activations, indexing, launch
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.sm90 import pipeline, tma
from cubek_jax._ops.matmul.sm90.geometry import SPLIT, PipelinedGeometry

type Position = dict[str, Index]  # A tile's number along each named axis.


class Work(NamedTuple):
    """One tile of the result, or one split of it."""

    position: Position
    start: Index  # Its first step along the contracted axes.
    steps: Index
    done: Index  # The steps that this block has taken before it.


class Refs(NamedTuple):
    lhs_gmem: Ref
    rhs_gmem: Ref
    bias_gmem: Ref | None
    out_gmem: Ref
    lhs_smem: Ref
    rhs_smem: Ref
    out_smem: Ref
    ring: pipeline.Ring


@dataclass(frozen=True)
class RingKernel[G: PipelinedGeometry](abc.ABC):
    geometry: G
    device: Device

    @property
    @abc.abstractmethod
    def result_layout(self) -> Any:
        """The layout of what `multiply` returns."""

    @abc.abstractmethod
    def operand_buffer(self, operand: Matrices, shape: Sequence[int], dtype: jnp.dtype) -> object:
        """Shared memory for the slots of one operand."""

    @abc.abstractmethod
    def multiply(self, refs: Refs, work: Work, place: Sequence[Index]) -> list[jax.Array]:
        """The share of the warpgroup at `place` in the block, as arrays side by side."""

    @property
    @abc.abstractmethod
    def feeds_wgmma(self) -> bool:
        """Whether the operands' buffers are tiled, and the result has a wgmma's layout."""

    def launch(
        self, name: str, operands: Sequence[jax.Array], out: jax.ShapeDtypeStruct
    ) -> jax.Array:
        geometry, cluster = self.geometry, self.geometry.blueprint.cluster
        block, depth = geometry.tiling.block, geometry.blueprint.pipeline_depth

        def slots(array: Matrices, rows: int, columns: int, dtype: jnp.dtype) -> object:
            shape = (columns, rows) if array.transposed else (rows, columns)
            return self.operand_buffer(array, (depth, *shape), dtype)

        warpgroups = geometry.consumers
        subtiles = warpgroups, budgets.STORE_SLOTS, *geometry.subtile
        return launch.launch(
            self._body,
            operands,
            name=name,
            out=out,
            blocks=self._clusters,
            cluster_size=math.prod(cluster),
            warpgroups=warpgroups + 1,
            approximate=True,
            scratch=[
                slots(geometry.lhs, block.m, geometry.step_k, operands[0].dtype),
                slots(geometry.rhs, geometry.step_k, block.n, operands[1].dtype),
                tma.untiled_buffer(subtiles, out.dtype, geometry.store_swizzle),
                pipeline.ring_barriers(
                    depth=depth, copies=2, consumers=warpgroups, clustered=cluster != (1, 1)
                ),
            ],
        )

    @property
    def _clusters(self) -> int:
        cluster = self.geometry.blueprint.cluster
        return min(self.geometry.cluster_tiles(cluster), self.device.sm_count // math.prod(cluster))

    def _body(self, lhs_gmem: Ref, rhs_gmem: Ref, *others: Any) -> None:
        *bias, out_gmem, lhs_smem, rhs_smem, out_smem, (full, free) = others
        ring = pipeline.Ring(full, free, self.geometry.blueprint.pipeline_depth)
        bias_gmem = bias[0] if bias else None
        refs = Refs(lhs_gmem, rhs_gmem, bias_gmem, out_gmem, lhs_smem, rhs_smem, out_smem, ring)
        pipeline.specialise(
            self.geometry.consumers,
            load=functools.partial(self._load, refs),
            compute=functools.partial(self._compute, refs),
        )

    def _for_each_tile(self, visit: Callable[[Work], None]) -> Index:
        """Visits this block's tiles, and returns the steps that they took."""
        geometry, blueprint = self.geometry, self.geometry.blueprint
        cluster, out = blueprint.cluster, geometry.out
        grid = geometry.cluster_grid(cluster)
        stacked = {SPLIT: blueprint.splits, **dict(geometry.layout.batch)}

        def locate(index: Index, done: Index) -> Index:
            *outer, within = indexing.unravel(index, [*stacked.values(), math.prod(grid)])
            m, n = indexing.banded(within, grid, blueprint.band)
            if cluster[0] > 1:
                m = m * cluster[0] + lax.axis_index(launch.CLUSTER)
            if cluster[1] > 1:
                n = n * cluster[1] + lax.axis_index(launch.CLUSTER)
            position = dict(zip(stacked, outer, strict=True)) | {out.rows: m, out.columns: n}
            start, steps = indexing.stretch(geometry.steps, blueprint.splits, position[SPLIT])
            visit(Work(position, start, steps, done))
            return done + steps

        tiles = geometry.cluster_tiles(cluster)
        return indexing.persistent_loop(tiles, self._clusters, locate, jnp.int32(0))

    def _load(self, refs: Refs) -> None:
        geometry, block = self.geometry, self.geometry.tiling.block
        along_m, along_n = geometry.blueprint.cluster
        contracted = [*(axis for axis, _ in geometry.layout.summed), geometry.lhs.columns]

        def copy(work: Work, step: Index, slot: Index, full: Ref) -> None:
            numbers = indexing.unravel(work.start + step, geometry.step_grid)
            at = work.position | dict(zip(contracted, numbers, strict=True))
            lhs = self._window(refs.lhs_gmem, geometry.lhs, at, block.m, geometry.step_k)
            rhs = self._window(refs.rhs_gmem, geometry.rhs, at, geometry.step_k, block.n)
            tma.load(lhs, refs.lhs_smem.at[slot], full, multicast=along_n > 1)
            tma.load(rhs, refs.rhs_smem.at[slot], full, multicast=along_m > 1)

        def load_tile(work: Work) -> None:
            refs.ring.produce(work.done, work.steps, functools.partial(copy, work))

        refs.ring.drain(self._for_each_tile(load_tile))

    def _compute(self, refs: Refs, warpgroup: Index) -> None:
        geometry, out = self.geometry, self.geometry.out
        place = indexing.unravel(warpgroup, geometry.warpgroups)
        down, across = (
            n // size for n, size in zip(geometry.warpgroup_tile, geometry.subtile, strict=True)
        )

        def piece_at(work: Work, row: int, column: int) -> Position:
            """From blocks to warpgroups, and from those to the pieces that they store."""
            at, (along_m, along_n) = work.position, geometry.warpgroups
            return at | {
                out.rows: (at[out.rows] * along_m + place[0]) * down + row,
                out.columns: (at[out.columns] * along_n + place[1]) * across + column,
            }

        def compute_tile(work: Work) -> None:
            # The bias is loaded one piece ahead. Held whole through the main loop, it can spill.
            @functools.cache
            def bias(column: int) -> jax.Array | None:
                return self._bias(refs, piece_at(work, 0, column))

            def finish(subtile: jax.Array, column: int) -> jax.Array:
                bias(min(column + 1, across - 1))
                return self._finish(subtile, bias(column))

            bias(0)
            tma.store_in_pieces(
                self.multiply(refs, work, place),
                refs.out_smem.at[warpgroup],
                lambda *at: self._window(
                    refs.out_gmem, out, piece_at(work, *at), *geometry.subtile
                ),
                finish=finish,
                conflict_free=self.feeds_wgmma,
            )

        self._for_each_tile(compute_tile)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _bias(self, refs: Refs, at: Position) -> jax.Array | None:
        """A piece that lies past the result's edge is dropped, so any part of the bias suits it."""
        view, width = self.geometry.bias_view, self.geometry.subtile[1]
        if not view or refs.bias_gmem is None:
            return None
        start = jnp.minimum(at[view[-1]] * width, refs.bias_gmem.shape[-1] - width)
        window = refs.bias_gmem.at[(*(at[axis] for axis in view[:-1]), pl.ds(start, width))]
        return plgpu.load(window, layout=self.result_layout.reduce(0), optimized=False)

    def _finish(self, subtile: jax.Array, bias: jax.Array | None) -> jax.Array:
        if bias is not None:
            rows = lax.broadcast_in_dim(bias.astype(subtile.dtype), subtile.shape, [1])
            subtile += plgpu.layout_cast(rows, self.result_layout)
        geometry = self.geometry
        return activations.activate(
            subtile, geometry.problem.activation if geometry.fuses_epilogue else None
        )

    def _window(self, gmem: Ref, array: Matrices, at: Position, rows: int, columns: int) -> Ref:
        sides = {array.rows: rows, array.columns: columns}
        tiled = self.feeds_wgmma and array is not self.geometry.out
        parts = [(at[axis], sides.get(axis)) for axis in array.view]
        return tma.window(gmem, parts, tiled=tiled)
