"""Picks a matmul's blueprint: a tile for each way of arranging workers, then the cheapest."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cubek_jax._ops.matmul.blueprint import (
    MIN_PIPELINE_DEPTH,
    Geometry,
    MatmulBlueprint,
    MatmulHints,
    validate,
)
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._plan import budgets, cost
from cubek_jax._plan.arithmetic import ceil_div
from cubek_jax._plan.cost import Choice
from cubek_jax._plan.device import Device
from cubek_jax._plan.dtypes import ITEMSIZE
from cubek_jax._plan.tiling import TileMatmulKind, TileSize, TilingScheme, find_instruction_size
from cubek_jax.errors import InvalidBlueprintError

_TILE_WIDTHS = (16, 32, 64, 128, 192, 256)
_K_TILES = (1, 2, 4)  # Four tiles along k make the 128-byte rows that TMA moves fastest.
_MAX_USEFUL_DEPTH = 8
_BAND_ROWS = 2048  # A wave of 132 blocks of 128x256 is then square, so it reads the least.
_OPEN = (None, None, None)


def infer(problem: MatmulProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    size, kind = problem.layout.size, hints.tile_matmul or TileMatmulKind.WGMMA
    # A second warpgroup takes more rows if there are any, and otherwise more columns.
    stages = _obeying(
        hints.stage, [(1, 1, 1), (2, 1, 1) if size.m > budgets.WGMMA_M else (1, 2, 1)]
    )
    m_tiles = _up_to((1, 2), size.m / (2 * budgets.WGMMA_M))
    # Shorter steps are tried only if the hints leave no room for longer ones.
    for k_tiles in reversed(_up_to(_K_TILES, size.k / _wgmma(problem, 0).k)):
        partitions = _obeying(hints.partition, [(count, 1, k_tiles) for count in m_tiles])
        choices = [
            choice
            for partition, stage in itertools.product(partitions, stages)
            if (choice := _Arrangement(problem, device, kind, partition, stage).best(hints.tile))
        ]
        if choices:
            return cost.ranked(choices)[0].blueprint
    # The least demanding blueprint that obeys the hints; validating it names the limit.
    (tile,) = _obeying(hints.tile, [_wgmma(problem, _TILE_WIDTHS[0])])
    tiling = TilingScheme(tile=tile, partition=partitions[0], stage=stages[0])
    return MatmulBlueprint(tiling=tiling, tile_matmul=kind, pipeline_depth=MIN_PIPELINE_DEPTH)


def estimate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    return _scored(Geometry(problem, blueprint.tiling), device, blueprint).seconds


@dataclass
class _Arrangement:
    """A partition and a stage, in search of their tile."""

    problem: MatmulProblem
    device: Device
    kind: TileMatmulKind
    partition: TileSize
    stage: TileSize
    tried: dict[tuple[int, ...], Choice[MatmulBlueprint] | None] = field(default_factory=dict)

    def best(self, wish: Sequence[int | None] | None) -> Choice[MatmulBlueprint] | None:
        tile = find_instruction_size(
            self.problem.layout.size,
            wish or _OPEN,
            lambda m, n, k: self._choice(m, n, k) is not None,
            lambda: self._every_legal_tile((wish or _OPEN)[1]),
            ladder=self._ladder,
        )
        return self._choice(*tile) if tile else None

    def _ladder(self, size: TileSize) -> list[TileSize]:
        widths = _up_to(_TILE_WIDTHS, size.n / (self.partition.n * self.stage.n))
        # Narrow tiles are slow, and serve only to give idle SMs something to do.
        if size.m * size.n > _TILE_WIDTHS[-1] * budgets.WGMMA_M * self.device.sm_count:
            widths = [n for n in widths if n >= budgets.WGMMA_M] or widths[-1:]
        legal = filter(None, (self._choice(*_wgmma(self.problem, n)) for n in widths))
        return [choice.blueprint.tiling.tile for choice in cost.ranked(legal)]

    def _every_legal_tile(self, width: int | None) -> Iterator[TileSize]:
        step = budgets.WGMMA_N_STEP
        for n in [width] if width else range(step, budgets.WGMMA_MAX_N + 1, step):
            if self._choice(*(tile := _wgmma(self.problem, n))):
                yield tile

    def _choice(self, *tile: int) -> Choice[MatmulBlueprint] | None:
        if tile not in self.tried:
            tiling = TilingScheme(tile=tile, partition=self.partition, stage=self.stage)
            geometry = Geometry(self.problem, tiling)
            blueprint = _completed(geometry, self.device, self.kind)
            try:
                validate(self.problem, self.device, blueprint)
                self.tried[tile] = _scored(geometry, self.device, blueprint)
            except InvalidBlueprintError:
                self.tried[tile] = None
        return self.tried[tile]


def _wgmma(problem: MatmulProblem, n: int) -> TileSize:
    itemsize = ITEMSIZE[problem.operands[0].dtype]
    return TileSize(budgets.WGMMA_M, n, budgets.WGMMA_K_BYTES // itemsize)


def _up_to(sizes: Sequence[int], needed: float) -> Sequence[int]:
    """Stops at the first size that covers `needed`, since a larger one adds only padding."""
    return sizes[: 1 + sum(size < needed for size in sizes)]


def _obeying(
    wish: Sequence[int | None] | None, candidates: Sequence[Sequence[int]]
) -> list[TileSize]:
    """The candidates with the wished-for axes written over them, without repeats."""
    sizes = (
        TileSize(*(want or have for want, have in zip(wish or _OPEN, size, strict=True)))
        for size in candidates
    )
    return list(dict.fromkeys(sizes))


def _completed(geometry: Geometry, device: Device, kind: TileMatmulKind) -> MatmulBlueprint:
    """Derives the rest of a blueprint from its tiling."""
    tiling = geometry.tiling
    waves = ceil_div(geometry.cluster_tiles((1, 1)), device.sm_count)
    room = device.shared_memory_bytes - geometry.shared_memory_bytes(0)
    depth = min(_MAX_USEFUL_DEPTH, waves * geometry.steps, room // sum(geometry.slot_bytes))
    if geometry.shared_memory_bytes(depth) > device.shared_memory_bytes:
        depth -= 1  # Aligning the buffers took the last of the room.
    cluster = _cluster(geometry, device, waves)
    band = min(ceil_div(_BAND_ROWS, tiling.block.m * cluster[0]), geometry.cluster_grid(cluster)[0])
    return MatmulBlueprint(
        tiling=tiling,
        tile_matmul=kind,
        pipeline_depth=max(depth, MIN_PIPELINE_DEPTH),
        cluster=cluster,
        band=band,
    )


def _cluster(geometry: Geometry, device: Device, waves: int) -> tuple[int, int]:
    # A single wave or a batch does not repay keeping two blocks in step.
    if waves == 1 or geometry.layout.batch_count > 1 or device.sm_count < 2:
        return 1, 1
    block = geometry.tiling.block
    larger_operand_first = ((2, 1), (1, 2)) if block.n >= block.m else ((1, 2), (2, 1))
    for cluster in larger_operand_first:
        # An odd count of blocks leaves one of each last pair idle, which must not add a wave.
        adds_no_wave = ceil_div(geometry.cluster_tiles(cluster), device.sm_count // 2) == waves
        if adds_no_wave and block.n % (2 * budgets.SWIZZLE_ROWS) == 0:
            return cluster
    return 1, 1


def _scored(
    geometry: Geometry, device: Device, blueprint: MatmulBlueprint
) -> Choice[MatmulBlueprint]:
    tiling, cluster = blueprint.tiling, blueprint.cluster
    # A tile under 64 wide waits for shared memory: it reads its 64 rows whatever its width.
    starvation = max(1.0, (budgets.WGMMA_M + tiling.tile.n) / (2 * tiling.tile.n))
    # TMA takes as long over a narrow row as over a full one (guessed).
    narrowness = budgets.SWIZZLE_BYTES[0] / geometry.swizzle
    lhs_bytes, rhs_bytes = geometry.slot_bytes
    step_bytes = (lhs_bytes / cluster[1] + rhs_bytes / cluster[0]) * narrowness
    tiles = geometry.cluster_tiles(cluster) * math.prod(cluster)
    on_chip = cost.pipelined_seconds(
        device,
        tiles=tiles,
        steps=geometry.steps,
        step_flops=2 * math.prod(tiling.block) * starvation,
        step_bytes=step_bytes,
        result_bytes=tiling.block.m * tiling.block.n * geometry.out_itemsize,
        depth=blueprint.pipeline_depth,
    )
    memory = geometry.problem.nbytes / device.memory_bytes_per_second
    copies = sum(cost.copy_seconds(device, nbytes) for nbytes in geometry.copied_bytes)
    # Of equals, the one with fewer instructions a step; then the one that reads less from L2.
    complexity = tiling.partition.m * tiling.partition.n, tiles * geometry.steps * step_bytes
    return Choice(blueprint, max(on_chip, memory) + copies, complexity)
