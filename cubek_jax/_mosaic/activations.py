"""`jax.nn`'s activations on a tile in registers, in few instructions."""

import math

import jax
from jax import lax

from cubek_jax._mosaic.exponentials import LOG2_E

_GELU_SCALE = 2 * math.sqrt(2 / math.pi) * LOG2_E
_GELU_CUBIC = 0.044715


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


def _gated(tile: jax.Array, exponent: jax.Array) -> jax.Array:
    """`tile / (1 + 2**exponent)`. Mosaic has a one-instruction rsqrt, and no such division."""
    root = lax.rsqrt(1.0 + lax.exp2(exponent))
    return tile * root * root
