"""The softmax of a wgmma's rows, built up one tile of columns at a time.

A logit is `score * unit`, for a positive `unit`. With `is_fused` its exponent takes one
multiply-add, and otherwise a subtraction and a multiply, which are exact at the top of a row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._mosaic import tile_ops
from cubek_jax._mosaic.exponentials import LOG2_E

type Unit = jax.Array | float

TILE = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)

_LOWEST = float(jnp.finfo(jnp.float32).min)
_COARSE = 2.0**26
_LANE_COLUMNS = 8


def along_rows(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), TILE)


def as_stored(x: jax.Array, dtype: str) -> jax.Array:
    """Rounded to `dtype`, in f32."""
    return x.astype(dtype).astype(jnp.float32)


class Running(NamedTuple):
    top: jax.Array  # The largest score.
    shift: jax.Array  # What exponents are taken from. It is finite, so -inf gives zero, not NaN.
    totals: jax.Array  # Each lane's own sums, so that lanes add them up only once.
    rounded_totals: jax.Array | None  # Likewise, of the weights as a wgmma gets them.

    @classmethod
    def start(cls, rows: int, *, sums_rounded: bool) -> Self:
        top, shift = (tile_ops.fill((rows,), x, jnp.float32, PER_ROW) for x in (-jnp.inf, _LOWEST))
        zeros = tile_ops.fill_zero((rows, _LANE_COLUMNS), jnp.float32, TILE)
        return cls(top, shift, zeros, zeros if sums_rounded else None)

    def absorb(
        self, scores: jax.Array, unit: Unit, dtype: str, *, is_fused: bool
    ) -> tuple["Running", jax.Array, jax.Array]:
        """The next state, the tile's weights in `dtype`, and the factor by which others decay."""
        top = lax.max(self.top, lax.reduce_max(scores, [1]))
        if is_fused:
            slope = _slope(top, unit)
            shift = lax.max(self.shift, top * slope)
            exponents = scores * along_rows(slope, scores.shape) - along_rows(shift, scores.shape)
            decay = lax.exp2(self.shift - shift)
        else:
            shift = lax.max(self.shift, top)
            exponents = (scores - along_rows(shift, scores.shape)) * (unit * LOG2_E)
            decay = lax.exp2((self.shift - shift) * (unit * LOG2_E))
        weights = lax.exp2(exponents)
        totals, rounded_totals = _added(self.totals, decay, weights), self.rounded_totals
        weights = weights.astype(dtype)
        if rounded_totals is not None:
            # Without the barrier the compiler rounds them one by one, and not in pairs.
            weights = lax.optimization_barrier(weights)
            rounded_totals = _added(rounded_totals, decay, weights.astype(jnp.float32))
        return Running(top, shift, totals, rounded_totals), weights, decay

    def finish(self, unit: Unit, dtype: str, *, is_fused: bool) -> tuple[jax.Array, jax.Array]:
        """What normalises the weights, and the logsumexp less the top logit; zeros if empty."""
        total, is_empty = lax.reduce_sum(self.totals, [1]), self.top == -jnp.inf
        log_total = lax.log(total)
        if is_fused:  # The top's exponent was not zero, but the rounding error of `shift`.
            exponent = self.top * _slope(self.top, unit) - self.shift
            log_total -= exponent * math.log(2)
            # Its weight was then rounded, which must not scale a row that has no other.
            weight = lax.exp2(exponent)
            total *= as_stored(weight, dtype) / weight
        return tile_ops.mask(1 / total, is_empty, 0), tile_ops.mask(log_total, is_empty, 0)

    def rounded_reciprocal(self) -> jax.Array:
        """What makes the rounded weights sum to one; zero if empty."""
        assert self.rounded_totals is not None
        return tile_ops.mask(1 / lax.reduce_sum(self.rounded_totals, [1]), self.top == -jnp.inf, 0)


def _added(totals: jax.Array, decay: jax.Array, weights: jax.Array) -> jax.Array:
    totals *= along_rows(decay, totals.shape)
    for part in tile_ops.cut(weights, 1, _LANE_COLUMNS):
        totals += part
    return totals


def _slope(top: jax.Array, unit: Unit) -> jax.Array:
    """The exponent for each unit of score.

    A multiply-add does not round its product, so in a huge row the top's exponent could be far
    from zero, and overflow. Such a row takes the next power of two, whose products are exact.
    Its scores that differ at all are then too far apart for that to matter.
    """
    slope = jnp.float32(unit * LOG2_E)
    bits = lax.bitcast_convert_type(slope, jnp.int32)
    power = lax.bitcast_convert_type((bits + 0x007FFFFF) & 0x7F800000, jnp.float32)
    fine, coarse = (lax.broadcast(x, top.shape) for x in (slope, power))
    return tile_ops.select(lax.abs(top * slope) < _COARSE, fine, coarse)
