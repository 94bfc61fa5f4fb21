"""Describes the elementwise work that follows a matmul."""

from dataclasses import dataclass
from typing import Any, ClassVar

type Tile = Any  # This is a tile in a kernel's registers, or a whole array in plain JAX.


@dataclass(frozen=True)
class Epilogue:
    """Computes `D = apply(A @ B + addend)` on unrounded sums. This base class changes nothing.

    Its `operands` are the primitive's, after A and B. Each comes broadcast to the tile's shape, in
    the tile's dtype, which is f32 if the result is a float. Where no kernel can, XLA runs `plain`.

    If the main loop makes several products, the others come before the operands. For several
    results, of one shape and dtype, `apply` returns a list.
    """

    # Whether the tensor-core kernel reads operands that vary along the rows.
    fuses_rows: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """Returns the name that goes into tuning keys, so it must not change."""
        return "" if type(self) is Epilogue else type(self).__name__

    @property
    def sigmoids(self) -> int:
        """Counts the sigmoids or tanhs for each element, which take most of an epilogue's time."""
        return 0

    def addend(self, *operands: Tile) -> Tile | None:
        """Returns a term to add to the product. A kernel may start from it, or add it last."""
        return None

    def apply(self, total: Tile, *operands: Tile) -> Tile:
        return total

    def plain(self, total: Tile, *operands: Tile) -> Tile:
        """Does what `apply` does, outside a kernel."""
        return self.apply(total, *operands)

    def added(self, product: Tile, *operands: Tile) -> Tile:
        addend = self.addend(*operands)
        return product if addend is None else product + addend
