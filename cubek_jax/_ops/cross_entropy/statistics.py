"""This epilogue keeps three numbers for each row of a tile of logits, and may keep its weights."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._compat import pallas
from cubek_jax._core import View
from cubek_jax._expr import activations
from cubek_jax._kernels.common import exponentials, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.common.views import pad_to
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import M, Mainloop, N, Place
from cubek_jax._kernels.gemm.scheduler import WorkTile
from cubek_jax._kernels.gemm.subtiles import SubtileEpilogue
from cubek_jax._ops.matmul.tiled.geometry import Geometry

_STRIP = 8  # One pair of each thread's registers covers this many of a warp's columns.
_LIFT = 2.0**15  # A weight is at most 1, so this uses the upper half of f16's range too.


def view_of(geometry: Geometry) -> View:
    """Returns the axes of an array that has one number for each row of the logits."""
    return *(axis for axis, _ in geometry.layout.batch), geometry.out.rows


def epilogue(
    geometry: Geometry,
    labels: jax.Array,
    soft_cap: float | None,
    keeper: SubtileEpilogue | None = None,
) -> "RowStatistics":
    out, (height, width), batch = geometry.out, geometry.covered, labels.shape[:-1]
    partial = jax.ShapeDtypeStruct((width // geometry.warpgroup_tile[N], *batch, height), "float32")
    labels = tile_ops.mask(labels, (labels < 0) | (labels >= out.shape[-1]), -1)
    return RowStatistics(
        labels=pad_to(labels, (*batch, height)),
        partials=[partial] * (4 if keeper and soft_cap else 3),
        keeper=keeper,
        logits=out,
        view=view_of(geometry),
        soft_cap=soft_cap,
        strip=_STRIP * geometry.backend.warps[1],
        overhangs=width > out.shape[-1],
    )


def packed(weights: jax.Array, dtype: Any) -> jax.Array:
    """Rounds weights for an array of `dtype`. A bf16 array holds f16's bits, for their digits."""
    if dtype == jnp.float32:
        return weights
    halves = (weights * _LIFT).astype(jnp.float16)
    return halves if dtype == jnp.float16 else lax.bitcast_convert_type(halves, dtype)


def unpacked(kept: jax.Array) -> jax.Array:
    if kept.dtype == jnp.float32:
        return kept
    halves = kept if kept.dtype == jnp.float16 else lax.bitcast_convert_type(kept, jnp.float16)
    return halves.astype(jnp.float32) * (1 / _LIFT)


class RowStatistics(Part):
    """Stores each row's softmax sum, its label's logit and its largest logit, for each tile.

    A *weight* is `exp(z - the largest logit in the tile's row)`, times a soft cap's slope. A keeper
    stores those, `packed`. With a cap their sum is a fourth statistic, and else it is the first.
    """

    labels: Ref
    # Each is [tiles along the vocabulary, *view], padded to whole tiles. The label's logit is 0 if
    # the label is in another tile.
    partials: list[Ref]
    keeper: SubtileEpilogue | None
    logits: Matrices
    view: tuple[str, ...]
    soft_cap: float | None
    strip: int
    overhangs: bool

    @property
    def results(self) -> list[Ref]:
        return self.partials + (self.keeper.results if self.keeper else [])

    def run(self, mainloop: Mainloop, tile: WorkTile, warpgroup: Index, place: Place) -> None:
        (height, width), layout = mainloop.warpgroup_tile, mainloop.layout
        down, across = (
            tile.position[axis] * mainloop.consumers[side] + place[side]
            for side, axis in enumerate((self.logits.rows, self.logits.columns))
        )
        rows = *(tile.position[axis] for axis in self.view[:-1]), pl.ds(down * height, height)
        labels = plgpu.load(self.labels.at[rows], layout=layout.reduce(N), optimized=False)
        labels -= across * width
        size = self.keeper.out.tile[N] if self.keeper else self.strip
        pieces = [x for sums in mainloop.multiply(tile, place) for x in tile_ops.cut(sums, N, size)]
        left = self.logits.shape[-1] - across * width

        @functools.cache
        def columns(count: int) -> jax.Array:
            return plgpu.broadcasted_iota(jnp.int32, (height, count), N, layout=layout)

        def repeated(x: jax.Array, count: int) -> jax.Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(x, (height, count), [M]), layout)

        if cap := self.soft_cap:  # They stay in units of the cap, as its slope needs them so.
            pieces = [activations.tanh(x * (1 / cap)) for x in pieces]

        def in_full(x: jax.Array) -> jax.Array:
            return x * cap if cap else x

        # Each strip compares with constants, so that no column's number takes a register.
        to_label, strips = repeated(labels, self.strip) - columns(self.strip), self._strips(pieces)
        chosen = tile_ops.mask(strips[0], to_label != 0, 0)
        for number, strip in enumerate(strips[1:], 1):
            chosen = tile_ops.select(to_label == number * self.strip, strip, chosen)
        chosen = lax.reduce_sum(chosen, [N])
        if self.overhangs:
            to_end = left - columns(size)
            pieces = [tile_ops.mask(x, to_end <= n * size, -jnp.inf) for n, x in enumerate(pieces)]
        row_max = lax.reduce_max(functools.reduce(lax.max, self._strips(pieces)), [N])
        shift = repeated(tile_ops.mask(row_max, lax.abs(row_max) == jnp.inf, 0), size)
        # A piece is finished before the next starts, so its logits and weights share registers.
        total, sloped, kept = None, None, []
        for piece in pieces:
            weights = exponentials.exp(in_full(piece - shift))
            total = self._added(total, weights)
            if self.keeper and cap:
                slope = 1.0 - piece * piece
                weights *= lax.max(slope, 0.0) if self.overhangs else slope
                sloped = self._added(sloped, weights)
            if self.keeper:
                kept.append(packed(weights, jnp.dtype(self.keeper.dtype)))
        row_sum, *more = (lax.reduce_sum(x, [N]) for x in (total, sloped) if x is not None)
        found = row_sum, in_full(chosen), in_full(row_max), *more
        for gmem, vector in zip(self.partials, found, strict=True):
            pallas.store(gmem.at[(across, *rows)], vector)
        if self.keeper:
            finished: Any = _Finished(mainloop, kept)
            self.keeper.run(finished, tile, warpgroup, place)

    def _strips(self, pieces: list[jax.Array]) -> list[jax.Array]:
        return [x for piece in pieces for x in tile_ops.cut(piece, N, self.strip)]

    def _added(self, total: jax.Array | None, piece: jax.Array) -> jax.Array:
        return functools.reduce(lax.add, ([] if total is None else [total]) + self._strips([piece]))


@dataclass(frozen=True)
class _Finished:
    """Stands in for a main loop that has run: its `multiply` returns what is to be stored."""

    mainloop: Mainloop
    pieces: list[jax.Array]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mainloop, name)

    def multiply(self, tile: WorkTile, place: Place) -> list[jax.Array]:
        return self.pieces
