"""A matmul's hints and blueprint, what follows from a blueprint, and when one is legal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from cubek_jax._ops.matmul.problem import MatmulProblem, Matrices
from cubek_jax._plan import budgets
from cubek_jax._plan.arithmetic import ceil_div, round_up
from cubek_jax._plan.device import MAX_EXTENT, VECTOR_BYTES, WARPGROUP_THREADS, Device
from cubek_jax._plan.dtypes import ITEMSIZE
from cubek_jax._plan.strategy import Hints
from cubek_jax._plan.tiling import TileMatmulKind, TilingScheme
from cubek_jax._plan.validation import counts, require, require_one_of, set_count

MIN_PIPELINE_DEPTH = 2  # One slot is still being read while the next is multiplied.

# Larger clusters leave SMs idle: a cluster must fit within one group of SMs.
CLUSTERS = ((1, 1), (2, 1), (1, 2))


@dataclass(frozen=True, kw_only=True)
class MatmulHints(Hints):
    """A partial wish for a matmul's blueprint. Sizes are `(m, n, k)`, and an axis may be None.

    Attributes:
        tile_matmul: What multiplies one tile.
        tile: The elements of one instruction.
        partition: The tiles of one worker.
        stage: The workers of one block.
    """

    tile_matmul: TileMatmulKind | None = None
    tile: Sequence[int | None] | None = None
    partition: Sequence[int | None] | None = None
    stage: Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        require_one_of("tile_matmul", self.tile_matmul, (*TileMatmulKind, None))
        for field in "tile", "partition", "stage":
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, counts(field, value, "mnk", optional=True))

    def with_tile_matmul(self, kind: TileMatmulKind) -> Self:
        """A copy that asks for `kind`."""
        return replace(self, tile_matmul=kind)


@dataclass(frozen=True, kw_only=True)
class MatmulBlueprint:
    """Every choice that shapes a matmul kernel.

    Attributes:
        tiling: The tile, partition and stage.
        tile_matmul: What multiplies one tile.
        pipeline_depth: How many steps of the operands shared memory holds at once.
        cluster: The blocks, along `(m, n)`, that load the operand they share only once.
        band: The result is walked in bands this many clusters tall, for reuse in L2.
    """

    tiling: TilingScheme
    tile_matmul: TileMatmulKind = TileMatmulKind.WGMMA
    pipeline_depth: int = 4
    cluster: tuple[int, int] = (1, 1)
    band: int = 8

    def __post_init__(self) -> None:
        is_scheme = isinstance(self.tiling, TilingScheme)
        require(is_scheme, "tiling", self.tiling, "it must be a TilingScheme")
        require_one_of("tile_matmul", self.tile_matmul, tuple(TileMatmulKind))
        set_count(self, "pipeline_depth")
        set_count(self, "band")
        object.__setattr__(self, "cluster", counts("cluster", self.cluster, "mn"))

    def __str__(self) -> str:
        tiling = self.tiling
        return (
            f"{self.tile_matmul.value} tile {tiling.tile}, partition {tiling.partition}, "
            f"stage {tiling.stage}, depth {self.pipeline_depth}, "
            f"cluster {self.cluster[0]}x{self.cluster[1]}, band {self.band}"
        )


class Geometry:
    """The buffers and the padding that a tiling implies for a problem."""

    def __init__(self, problem: MatmulProblem, tiling: TilingScheme) -> None:
        self.problem = problem
        self.layout = problem.layout
        self.tiling = tiling
        self.itemsize = ITEMSIZE[problem.operands[0].dtype]
        self.out_itemsize = ITEMSIZE[problem.out_dtype]
        self.math_warpgroups = math.prod(tiling.stage)
        self.k_steps = ceil_div(self.layout.size.k, tiling.block.k)
        self.steps = self.k_steps * self.layout.summed_count
        self.slot_bytes = [side * tiling.block.k * self.itemsize for side in tiling.block[:2]]
        self.store_width = math.gcd(tiling.tile.n, budgets.SWIZZLE_BYTES[0] // self.out_itemsize)

    def cluster_grid(self, cluster: tuple[int, int]) -> tuple[int, int]:
        """How many clusters cover one result matrix, along m and n."""
        size, block = self.layout.size, self.tiling.block
        return ceil_div(size.m, block.m * cluster[0]), ceil_div(size.n, block.n * cluster[1])

    def cluster_tiles(self, cluster: tuple[int, int]) -> int:
        return self.layout.batch_count * math.prod(self.cluster_grid(cluster))

    def shared_memory_bytes(self, depth: int) -> int:
        piece = budgets.WGMMA_M * self.store_width * self.out_itemsize
        return budgets.shared_memory_bytes(
            [depth * nbytes for nbytes in self.slot_bytes]
            + [self.math_warpgroups * budgets.STORE_SLOTS * piece]
        )

    @cached_property
    def swizzle(self) -> int:
        """The widest swizzle among those that pad the least. Mosaic wants one for both operands."""
        side = self.tiling.block.k
        if not self.layout.rhs.transposed:
            side = math.gcd(side, self.tiling.tile.n)

        def padded_elements(swizzle: int) -> int:
            operands = self.layout.lhs, self.layout.rhs
            return sum(math.prod(x.shape) for x in operands if self._padded(x, swizzle) != x.shape)

        fitting = [width for width in budgets.SWIZZLE_BYTES if side * self.itemsize % width == 0]
        return min(fitting, key=padded_elements) if padded_elements(fitting[0]) else fitting[0]

    @property
    def copied_bytes(self) -> list[int]:
        """The size of each array that XLA has to pad, slice or transpose."""
        itemsizes = self.itemsize, self.itemsize, self.out_itemsize
        return [
            math.prod(padded) * itemsize
            for array, itemsize in zip(self.layout.arrays, itemsizes, strict=True)
            if (padded := self.padded_shape(array)) != array.shape or array.reordered
        ]

    def padded_shape(self, array: Matrices) -> tuple[int, ...]:
        """The shape that the kernel sees, which is the array's own if TMA can address it."""
        if array is self.layout.out:
            return (*array.shape[:-1], round_up(array.shape[-1], VECTOR_BYTES // self.out_itemsize))
        return self._padded(array, self.swizzle)

    def _padded(self, operand: Matrices, swizzle: int) -> tuple[int, ...]:
        shape, strided = list(operand.shape), operand.strided_axis
        shape[strided], shape[-1] = budgets.swizzled_extents(
            shape[strided], shape[-1], self.itemsize, swizzle
        )
        return tuple(shape)


def validate(problem: MatmulProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    """Raises `InvalidBlueprintError` unless the kernel can be built from `blueprint`."""
    require(
        blueprint.tile_matmul is TileMatmulKind.WGMMA,
        "tile_matmul",
        blueprint.tile_matmul,
        "only TileMatmulKind.WGMMA has a kernel",
    )
    _validate_tiling(problem, blueprint.tiling)
    geometry, depth = Geometry(problem, blueprint.tiling), blueprint.pipeline_depth
    require(
        MIN_PIPELINE_DEPTH <= depth <= budgets.MAX_PIPELINE_DEPTH,
        "pipeline_depth",
        depth,
        f"it must be from {MIN_PIPELINE_DEPTH} to {budgets.MAX_PIPELINE_DEPTH}",
    )
    block, needed = blueprint.tiling.block, geometry.shared_memory_bytes(depth)
    require(
        needed <= device.shared_memory_bytes,
        "pipeline_depth",
        depth,
        f"with tile x partition x stage = {block} it needs {needed} bytes of shared memory, "
        f"and an {device.name.upper()} has {device.shared_memory_bytes}",
    )
    require_one_of("cluster", blueprint.cluster, CLUSTERS)
    require(
        blueprint.cluster[0] == 1 or block.n % (2 * budgets.SWIZZLE_ROWS) == 0,
        "cluster",
        blueprint.cluster,
        f"each block loads half of the right operand, so the block's n, {block.n}, "
        f"must be a multiple of {2 * budgets.SWIZZLE_ROWS}",
    )
    tiles = geometry.cluster_tiles((1, 1))
    require(
        max(tiles, 2 * ceil_div(tiles, device.sm_count) * geometry.steps) <= MAX_EXTENT,
        "tile",
        tuple(blueprint.tiling.tile),
        f"a block of {block} cuts this problem into more than {MAX_EXTENT} pieces",
    )


def _validate_tiling(problem: MatmulProblem, tiling: TilingScheme) -> None:
    tile, partition, stage = tiling.tile, tiling.partition, tiling.stage
    k = budgets.WGMMA_K_BYTES // ITEMSIZE[problem.operands[0].dtype]
    require(
        (tile.m, tile.k) == (budgets.WGMMA_M, k)
        and tile.n % budgets.WGMMA_N_STEP == 0
        and tile.n <= budgets.WGMMA_MAX_N,
        "tile",
        tuple(tile),
        f"a wgmma tile is ({budgets.WGMMA_M}, n, {k}), with n a multiple of "
        f"{budgets.WGMMA_N_STEP} up to {budgets.WGMMA_MAX_N}",
    )
    require(
        problem.layout.rhs.transposed or tile.n % k == 0,
        "tile",
        tuple(tile),
        f"n must be a multiple of {k} when the right operand is contiguous along n",
    )
    require(
        stage.k == 1 and stage.m * stage.n <= budgets.MAX_MATH_WARPGROUPS,
        "stage",
        tuple(stage),
        f"a block has at most {budgets.MAX_MATH_WARPGROUPS} math warpgroups, along m or n",
    )
    registers = tile.m * partition.m * tile.n * partition.n // WARPGROUP_THREADS
    require(
        registers <= budgets.MAX_ACCUMULATOR_REGISTERS,
        "partition",
        tuple(partition),
        f"with tile={tuple(tile)} it needs {registers} accumulator registers a thread, "
        f"and the limit is {budgets.MAX_ACCUMULATOR_REGISTERS}",
    )
