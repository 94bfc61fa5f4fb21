"""Computes `exp` and `jax.nn`'s activations on a tile in registers, in few instructions."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._expr.selection import select

LOG2_E = math.log2(math.e)
_GELU_SCALE = 2 * math.sqrt(2 / math.pi) * LOG2_E
_GELU_CUBIC = 0.044715
_GELU_SATURATED = 16.0  # Past this magnitude, the sigmoid in GELU is exactly 0 or 1.
# The terms fit `(tanh(x) - x) / x^3` in `x^2` over this range, with the highest power first.
_POLYNOMIAL_RANGE = 0.625
_TANH_TERMS = -0.00571889155, 0.0206530639, -0.0537446403, 0.133315125, -0.333332852


def exp(x: jax.Array) -> jax.Array:
    return lax.exp2(x * LOG2_E)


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
    """Returns the activation and its derivative."""
    if name is None:
        return tile, 1.0
    if name == "relu":
        return activate(tile, name), (tile > 0).astype(jnp.int32).astype(tile.dtype)
    argument, rate = tile, tile  # The rate is `tile` times the derivative of the argument.
    if name == "gelu":  # An infinite rate would meet a sigmoid's slope of zero.
        x = lax.min(lax.max(tile, -_GELU_SATURATED), _GELU_SATURATED)
        linear, cubic = _GELU_SCALE / LOG2_E, x * x * (_GELU_SCALE / LOG2_E * _GELU_CUBIC)
        argument, rate = x * (cubic + linear), x * (3.0 * cubic + linear)
    gate = sigmoid(argument)
    return tile * gate, gate + gate * (1.0 - gate) * rate


def rough_tanh(tile: jax.Array, factor: jax.Array | float) -> jax.Array:
    """Returns `tanh(tile * factor)` to an absolute 2^-21. The GPU's own tanh has only 11 bits."""
    return 1.0 + _gated(-2.0, tile * (factor * (2 * LOG2_E)))


def tanh(x: jax.Array) -> jax.Array:
    """Computes tanh to within a few ulps. Near zero, a polynomial avoids cancellation."""
    square, size = x * x, lax.abs(x)
    series = square * _TANH_TERMS[0] + _TANH_TERMS[1]
    for term in _TANH_TERMS[2:]:
        series = square * series + term
    far = rough_tanh(size, 1.0)
    far = select(x < 0, -far, far)
    return select(size < _POLYNOMIAL_RANGE, x + x * square * series, far)


def sigmoid(tile: jax.Array) -> jax.Array:
    return _gated(1.0, tile * -LOG2_E)


def _gated(tile: jax.Array | float, exponent: jax.Array) -> jax.Array:
    """Returns `tile / (1 + 2**exponent)`. Mosaic has a one-instruction rsqrt, unlike division."""
    root = lax.rsqrt(1.0 + lax.exp2(exponent))
    return tile * root * root
