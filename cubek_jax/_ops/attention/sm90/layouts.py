"""What TMA asks of an attention kernel's arrays."""

import math
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._arch import VECTOR_BYTES, mosaic
from cubek_jax._core import FP8, ITEMSIZE, Slice, View, round_up
from cubek_jax._ops.attention.fused.arrays import Array
from cubek_jax._ops.attention.fused.geometry import Geometry


@dataclass(frozen=True)
class TmaLayouts(Geometry):
    moved_elements = 2

    @cached_property
    def widened(self) -> tuple[str, ...]:
        """The fp8 operands that the producer widens. TMA cannot tile the others' rows."""
        dtype, widths = self.problem.operand("key").dtype, (self.width((c,)) for c in "de")
        fits = all(width % mosaic.SWIZZLE_BYTES[-1] == 0 for width in widths)
        return self.spec.columns if dtype in FP8 and fits else ()

    def has_ragged_rows(self, role: str) -> bool:
        array = self.operands[role]
        rows = array.shape[array.view.index(self.sides(array.view)[0])]
        return rows > mosaic.SWIZZLE_ROWS and rows % mosaic.SWIZZLE_ROWS != 0

    def can_read(self, role: str, part: Slice) -> bool:
        array = self.operands[role]
        (side,), swizzle = self.sides(array.view), self.swizzle(array.view)
        at, itemsize = array.view.index(side), ITEMSIZE[array.dtype]
        whole, any_rows = (part.whole[at], part.whole[-1]), self.has_ragged_rows(role)
        # A tile that overhangs must read zeros, which come only after the whole array.
        tiles = {at: self.block(side), -1: self.width(array.view)}
        return (
            mosaic.swizzled_extents(*whole, itemsize, swizzle, any_rows=any_rows) == whole
            and part.starts[at] % mosaic.SWIZZLE_ROWS == part.starts[-1] * itemsize % swizzle == 0
            and all(
                part.shape[x] % n == 0 or part.box[x].stop == part.whole[x]
                for x, n in tiles.items()
            )
        )

    def tile_swizzle(self, dtype: str) -> int:
        """The widest that needs no padding, and that divides a warpgroup's keys."""
        keys = math.gcd(self.extent("s"), self.warpgroup_tile[not self.spec.holds_keys])
        return mosaic.widest_swizzle(keys * ITEMSIZE[dtype])

    def tiled(self, view: View, dtype: str, swizzle: int, *, any_rows: bool = False) -> Array:
        """An array that TMA copies to or from a tiled buffer."""
        shape = list(map(self.extent, view))
        at = view.index(self.sides(view)[0])
        shape[at], shape[-1] = mosaic.swizzled_extents(
            shape[at], shape[-1], ITEMSIZE[dtype], swizzle, any_rows=any_rows
        )
        return Array(view, tuple(shape), dtype)

    def like_heads(self, view: View, dtype: str) -> Array:
        swizzle = self.swizzle(view)
        any_rows = self.width(view) * ITEMSIZE[dtype] == swizzle and not self.device.is_interpreted
        return self.tiled(view, dtype, swizzle, any_rows=any_rows)

    def clipped(self, view: View, dtype: str) -> Array:
        """One that TMA stores from an untiled buffer, so that only its rows need padding."""
        shape = list(map(self.size, view))
        shape[-1] = round_up(shape[-1], VECTOR_BYTES // ITEMSIZE[dtype])
        return Array(view, tuple(shape), dtype)
