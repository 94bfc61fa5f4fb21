"""`jax.nn`'s activations on a tile in registers, in few instructions."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.exponentials import LOG2_E

_GELU_SCALE = 2 * math.sqrt(2 / math.pi) * LOG2_E
_GELU_CUBIC = 0.044715
_HARMLESS_MAGNIFICATION = 128
_SERIES_RANGE = 0.125


def activate(tile: jax.Array, name: str | None) -> jax.Array:
    match name:
        case None:
            return tile
        case "relu":
            return lax.max(tile, tile.dtype.type(0))
        case "silu":
            return _gated(tile, tile * -LOG2_E)
        case "gelu":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u < 0.
            return _gated(tile, tile * (tile * tile * (-_GELU_SCALE * _GELU_CUBIC) - _GELU_SCALE))
    raise ValueError(name)


def with_slope(tile: jax.Array, name: str | None) -> tuple[jax.Array, jax.Array | float]:
    """The activation, and its derivative."""
    if name is None:
        return tile, 1.0
    if name == "relu":
        return activate(tile, name), (tile > 0).astype(jnp.int32).astype(tile.dtype)
    argument, rate = tile, tile  # Of the sigmoid, and its derivative times `tile`.
    if name == "gelu":
        linear, cubic = _GELU_SCALE / LOG2_E, tile * tile * (_GELU_SCALE / LOG2_E * _GELU_CUBIC)
        argument, rate = tile * (cubic + linear), tile * (3.0 * cubic + linear)
    gate = sigmoid(argument)
    return tile * gate, gate + gate * (1.0 - gate) * rate


def tanh(tile: jax.Array, factor: jax.Array | float, *, magnified_by: float) -> jax.Array:
    """`tanh(tile * factor)`. The GPU's own is good to only 11 bits, too few for a logit.

    This errs by about 2^-21 whatever its size. If the caller will magnify that enough to matter,
    small arguments take a series.
    """
    result = 1.0 + _gated(-2.0, tile * (factor * (2 * LOG2_E)))
    if magnified_by <= _HARMLESS_MAGNIFICATION:
        return result
    x = tile * factor
    series = x * (1.0 + x * x * (x * x * (2 / 15) - 1 / 3))
    return tile_ops.select(lax.abs(x) < _SERIES_RANGE, series, result)


def sigmoid(tile: jax.Array) -> jax.Array:
    return _gated(1.0, tile * -LOG2_E)


def _gated(tile: jax.Array | float, exponent: jax.Array) -> jax.Array:
    """`tile / (1 + 2**exponent)`. Mosaic has a one-instruction rsqrt, and no such division."""
    root = lax.rsqrt(1.0 + lax.exp2(exponent))
    return tile * root * root
