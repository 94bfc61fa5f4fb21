"""A matmul's hints and blueprint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from cubek_jax._core import (
    Hints,
    TileMatmulKind,
    TilingScheme,
    counts,
    require,
    require_one_of,
    set_count,
)


@dataclass(frozen=True, kw_only=True)
class MatmulHints(Hints):
    """Constraints on a matmul's blueprint. Sizes are `(m, n, k)`, and an axis may be None.

    Attributes:
        tile_matmul: What multiplies one tile.
        tile: The elements of one instruction.
        partition: The tiles of one worker.
        stage: The workers of one block.
        splits: How many blocks share the contracted axis. 1 keeps it whole.
    """

    tile_matmul: TileMatmulKind | None = None
    tile: Sequence[int | None] | None = None
    partition: Sequence[int | None] | None = None
    stage: Sequence[int | None] | None = None
    splits: int | None = None

    def __post_init__(self) -> None:
        require_one_of("tile_matmul", self.tile_matmul, (*TileMatmulKind, None))
        for field in "tile", "partition", "stage":
            if (value := getattr(self, field)) is not None:
                object.__setattr__(self, field, counts(field, value, "mnk", optional=True))
        set_count(self, "splits", optional=True)

    def with_tile_matmul(self, kind: TileMatmulKind) -> Self:
        """A copy that asks for `kind`."""
        return replace(self, tile_matmul=kind)


@dataclass(frozen=True, kw_only=True)
class MatmulBlueprint:
    """Every choice that shapes a matmul kernel.

    Attributes:
        tiling: The tile, partition and stage.
        tile_matmul: What multiplies one tile.
        pipeline_depth: How many steps of the operands shared memory holds at once. With
            `REGISTER` tiles it may be 1, and threads then read straight from device memory.
        cluster: The blocks, along `(m, n)`, that load the operand they share only once.
        band: The result is covered in bands this many clusters tall, for reuse in L2.
        splits: How many blocks share the contracted axis. Above 1, a second pass adds their sums.
    """

    tiling: TilingScheme
    tile_matmul: TileMatmulKind = TileMatmulKind.WGMMA
    pipeline_depth: int = 4
    cluster: tuple[int, int] = (1, 1)
    band: int = 8
    splits: int = 1

    def __post_init__(self) -> None:
        is_scheme = isinstance(self.tiling, TilingScheme)
        require(is_scheme, "tiling", self.tiling, "it must be a TilingScheme")
        require_one_of("tile_matmul", self.tile_matmul, tuple(TileMatmulKind))
        set_count(self, "pipeline_depth")
        set_count(self, "band")
        set_count(self, "splits")
        object.__setattr__(self, "cluster", counts("cluster", self.cluster, "mn"))

    def __str__(self) -> str:
        tiling = self.tiling
        return (
            f"{self.tile_matmul.value} tile {tiling.tile}, partition {tiling.partition}, "
            f"stage {tiling.stage}, depth {self.pipeline_depth}, "
            f"cluster {self.cluster[0]}x{self.cluster[1]}, band {self.band}"
            + (f", splits {self.splits}" if self.splits > 1 else "")
        )
