"""What the kernels of the two tensor-core instructions share."""

from collections.abc import Sequence
from functools import cached_property

from cubek_jax._arch import WGMMA, mosaic
from cubek_jax._core import FP8, ITEMSIZE, View, require
from cubek_jax._ops.matmul.tiled.geometry import PipelinedGeometry

# Larger clusters leave SMs idle: a cluster must fit within one group of SMs.
CLUSTERS = ((1, 1), (2, 1), (1, 2))


class TensorCoreGeometry(PipelinedGeometry):
    products = 1  # How many accumulators each element of the tile has.
    unpacks = False  # Whether lhs is a quantised weight.
    clusters: Sequence[tuple[int, int]] = CLUSTERS  # For TMA.
    converts: Sequence[bool] = False, False  # Whether lhs and rhs are converted on chip.

    @property
    def is_fp8(self) -> bool:
        return self.dtypes[0] in FP8

    @property
    def store_swizzle(self) -> int | None:
        return self.subtile_swizzle(self.out_itemsize)

    def subtile_swizzle(self, itemsize: int) -> int | None:
        width = self.subtile[1] * itemsize
        return width if width in mosaic.SWIZZLE_BYTES else None

    @cached_property
    def epilogue_views(self) -> list[View]:
        if not (self.fuses_epilogue and self.epilogue.fuses_rows):
            return super().epilogue_views
        out = self.layout.out
        views = (tuple(x for x in out.view if x[0] in axes) for axes in self.problem.epilogue_axes)
        # A vector along the rows needs them last.
        return [x if out.columns in x else tuple(sorted(x, key=out.rows.__eq__)) for x in views]

    def is_source(self, view: View) -> bool:
        """Whether an operand of the epilogue varies along both sides."""
        return self.out.rows in view and self.out.columns in view

    @cached_property
    def sources(self) -> dict[int, str]:
        """The dtypes of those, by their numbers among the epilogue's operands."""
        operands = enumerate(zip(self.problem.operands[2:], self.epilogue_views, strict=False))
        return {number: x.dtype for number, (x, view) in operands if self.is_source(view)}

    @property
    def source_itemsizes(self) -> list[int]:
        return [ITEMSIZE[dtype] for dtype in self.sources.values()]

    def _takes_epilogue(self) -> bool:
        return self.problem.epilogue.fuses_rows or super()._takes_epilogue()

    @property
    def own_step_cycles(self) -> float:
        """What a variant's main loop adds to each step of a block."""
        return 0.0

    @property
    def _column_vectors(self) -> int:
        return sum(self.out.columns in x and not self.is_source(x) for x in self.epilogue_views)

    def _validate_numerics(self) -> None:
        require(
            self.problem.numerics.allows_tensor_cores,
            "tile_matmul",
            self.blueprint.tile_matmul,
            f"tensor cores cannot multiply {self.problem.numerics.operands[0]} at this precision; "
            "use TileMatmulKind.REGISTER",
        )

    def _validate_promotion(self) -> None:
        partition = self.tiling.partition
        require(
            not self.is_fp8 or self.step_k <= WGMMA.max_fp8_terms,
            "partition",
            tuple(partition),
            f"tensor cores sum fp8 coarsely, so a step may be at most {WGMMA.max_fp8_terms} deep",
        )
