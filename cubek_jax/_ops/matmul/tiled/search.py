"""What the selectors share: obeying hints, and completing a tiling into its best blueprint."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cubek_jax._arch import Device, cost, mosaic
from cubek_jax._arch.device import RESERVED_SHARED_BYTES
from cubek_jax._core import Choice, TileMatmulKind, TileSize, ceil_div, is_legal, ranked
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._ops.matmul.tiled import estimates
from cubek_jax._ops.matmul.tiled.geometry import MIN_DEPTH, Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.tiled.mma.geometry import MmaGeometry
from cubek_jax._ops.matmul.tiled.register.geometry import (
    DIRECT_DEPTH,
    DirectGeometry,
    StagedGeometry,
)
from cubek_jax._ops.matmul.tiled.tensor_cores import TensorCoreGeometry
from cubek_jax._ops.matmul.tiled.wgmma.geometry import WgmmaGeometry

type Hint = Sequence[int | None] | None

OPEN = (None, None, None)
_MAX_USEFUL_DEPTH, _MAX_MULTISTAGE_DEPTH = 8, 5
_BAND_ROWS = 2048  # A wave of 132 blocks of 128x256 is then square, so it reads the least.
_MIN_SPLIT_STEPS = 2
_LARGE_TILE, _UNROLLED = 64 * 256, 4
_MAX_TAIL = 4  # One block reads back every part of a tile.


def geometry_of(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> Geometry:
    """Which kernel a blueprint stands for."""
    if blueprint.tile_matmul is TileMatmulKind.WGMMA:
        return WgmmaGeometry(problem, device, blueprint)
    if blueprint.tile_matmul is TileMatmulKind.MMA:
        return MmaGeometry(problem, device, blueprint)
    is_direct = blueprint.pipeline_depth == DIRECT_DEPTH
    return (DirectGeometry if is_direct else StagedGeometry)(problem, device, blueprint)


def obeying(wanted: Hint, candidates: Iterable[Sequence[int]]) -> list[TileSize]:
    """The candidates with the hinted axes written over them, without repeats."""
    sizes = (
        TileSize(*(want or have for want, have in zip(wanted or OPEN, size, strict=True)))
        for size in candidates
    )
    return list(dict.fromkeys(sizes))


@dataclass(frozen=True)
class Search:
    problem: MatmulProblem
    device: Device
    hints: MatmulHints
    # For an operation with a geometry of its own: makes that, from a blueprint.
    variant: Callable[[MatmulBlueprint], Geometry] | None = None
    in_place: bool = False  # Whether every blueprint must be.

    def geometry(self, blueprint: MatmulBlueprint) -> Any:
        if self.variant:
            return self.variant(blueprint)
        return geometry_of(self.problem, self.device, blueprint)

    def complete(self, draft: MatmulBlueprint) -> Choice[MatmulBlueprint] | None:
        """The best blueprint with the tiling and the kernel of `draft`, or None if none is legal.

        `draft` has the least pipeline depth that its kernel allows.
        """
        draft = replace(draft, splits=self.hints.splits or 1, in_place=self.in_place)
        geometry = self.geometry(draft)
        geometries = [geometry] if is_legal(geometry.validate) else []
        if geometries and not self.hints.splits:
            split = (replace(draft, splits=count) for count in self._useful_splits(geometry))
            geometries += map(self.geometry, split)
        geometries += [x for each in geometries for x in self._variants(each)]
        legal = (x for x in geometries if x is geometry or is_legal(x.validate))
        choices = (self._scored(x) for each in legal for x in self._balanced(self._piped(each)))
        return next(iter(ranked(choices)), None)

    def _piped(self, geometry: Geometry) -> Geometry:
        if not isinstance(geometry, PipelinedGeometry):
            return geometry
        return self.geometry(self._with_pipeline(geometry))

    def _balanced(self, geometry: Geometry) -> list[Geometry]:
        """As it is, and with its last wave spread over the SMs that it would leave idle."""
        if not isinstance(geometry, WgmmaGeometry) or self.hints.splits or not geometry.tail_tiles:
            return [geometry]
        counts = range(2, min(geometry.resident_clusters // geometry.tail_tiles, _MAX_TAIL) + 1)
        blueprints = (replace(geometry.blueprint, tail_splits=count) for count in counts)
        spread = map(self.geometry, blueprints)
        whole = (x for x in spread if x.tail_parts == x.blueprint.tail_splits)
        return [geometry, *(x for x in whole if is_legal(x.validate))]

    def _variants(self, geometry: Geometry) -> list[Geometry]:
        """The same tensor-core tiling with ping-pong, in place or both, where those may help."""
        if not isinstance(geometry, WgmmaGeometry):
            return []
        has_waves = geometry.cluster_tiles((1, 1)) > self.device.sm_count
        takes_turns = has_waves and geometry.consumers == 1
        copies = geometry.could_store_unaligned or any(map(geometry.could_convert, (0, 1)))
        # So short a loop is unrolled, and a large tile then spills beside the unaligned store.
        is_large = math.prod(geometry.warpgroup_tile) >= _LARGE_TILE
        copies &= not (geometry.could_store_unaligned and is_large and geometry.steps <= _UNROLLED)
        flags = itertools.product({False, takes_turns}, {self.in_place, self.in_place or copies})
        blueprints = (
            replace(geometry.blueprint, ping_pong=ping_pong, in_place=in_place)
            for ping_pong, in_place in sorted(flags)[1:]
        )
        return list(map(self.geometry, blueprints))

    def _useful_splits(self, geometry: Geometry) -> list[int]:
        """Those that just fill the device once, or twice if once leaves too much of it idle."""
        if isinstance(geometry, DirectGeometry):
            tiles, places = math.prod(geometry.grid), cost.resident_blocks(self.device)
        else:
            assert isinstance(geometry, PipelinedGeometry)
            tiles, places = geometry.cluster_tiles((1, 1)), self.device.sm_count
        fillings = {places // tiles, 2 * places // tiles if 4 * tiles > places else 1}
        return sorted({min(n, geometry.steps // _MIN_SPLIT_STEPS) for n in fillings} - {0, 1})

    def _scored(self, geometry: Geometry) -> Choice[MatmulBlueprint]:
        tiling, traffic, is_shallow = geometry.tiling, 0.0, False
        if isinstance(geometry, DirectGeometry):
            traffic = estimates.direct_cycles(geometry)
        if isinstance(geometry, PipelinedGeometry):
            tiles = geometry.cluster_tiles((1, 1)) / geometry.blueprint.splits
            traffic = tiles * geometry.steps * estimates.step_bytes(geometry)
            deeper = geometry.shared_memory_bytes(MIN_DEPTH + 1)
            is_shallow = deeper > self.device.arch.shared_memory_bytes
        blueprint = geometry.blueprint
        # Of equals: tensor cores unless they round to TF32, fewer partial sums, a pipeline that
        # runs ahead, fewer instructions a step, and then less traffic on the chip.
        complexity = (
            isinstance(geometry, TensorCoreGeometry) == (geometry.itemsize == 4),
            blueprint.splits * blueprint.tail_splits,
            is_shallow,
            blueprint.ping_pong,
            0 if isinstance(geometry, MmaGeometry) else tiling.partition.m * tiling.partition.n,
            traffic,
        )
        return Choice(blueprint, estimates.seconds(geometry), complexity)

    def _with_pipeline(self, geometry: PipelinedGeometry) -> MatmulBlueprint:
        """Derives the depth, the cluster and the band."""
        device, splits = self.device, geometry.blueprint.splits
        waves = ceil_div(geometry.cluster_tiles((1, 1)), device.sm_count)
        limit, steps = device.arch.shared_memory_bytes, ceil_div(geometry.steps, splits)
        if geometry.uses_tma:
            steps *= waves
        else:
            steps, half = (
                min(steps + 1, _MAX_MULTISTAGE_DEPTH),
                (limit - RESERVED_SHARED_BYTES) // 2,
            )
            # Four warps cannot keep an SM busy, so it should hold two such blocks.
            is_small = geometry.consumers == 1 and geometry.shared_memory_bytes(3) <= half
            limit = half if is_small and waves > 1 else limit
        room = limit - geometry.shared_memory_bytes(0)
        depth = min(_MAX_USEFUL_DEPTH, steps, room // sum(geometry.stage_bytes))
        while geometry.shared_memory_bytes(depth) > limit:
            depth -= 1  # Aligning the buffers took the last of the room.
        cluster = self._cluster(geometry, waves)
        band = ceil_div(_BAND_ROWS, geometry.tiling.block.m * cluster[0])
        return replace(
            geometry.blueprint,
            pipeline_depth=max(depth, MIN_DEPTH),
            cluster=cluster,
            band=min(band, geometry.cluster_grid(cluster)[0]),
        )

    def _cluster(self, geometry: PipelinedGeometry, waves: int) -> tuple[int, int]:
        blueprint, block = geometry.blueprint, geometry.tiling.block
        pairs = self.device.sm_count // 2
        # A single wave, a thin result or a batch does not repay keeping two blocks in step.
        is_one_matrix = geometry.layout.batch_count * blueprint.splits == 1
        is_one_large_matrix = is_one_matrix and waves > 1 and 1 not in geometry.cluster_grid((1, 1))
        if not (is_one_large_matrix and pairs and isinstance(geometry, WgmmaGeometry)):
            return 1, 1
        larger_operand_first = ((2, 1), (1, 2)) if block.n >= block.m else ((1, 2), (2, 1))
        for cluster in (x for x in larger_operand_first if x in geometry.clusters):
            # An odd count of blocks leaves one of each last pair idle, which must not add a wave.
            adds_no_wave = ceil_div(geometry.cluster_tiles(cluster), pairs) == waves
            if adds_no_wave and block.n % (2 * mosaic.SWIZZLE_ROWS) == 0:
                return cluster
        return 1, 1
