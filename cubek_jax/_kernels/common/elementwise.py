"""JAX's elementwise primitives on a tile in registers, for functions that users write.

Every float is held as f32. Nothing here makes a call, which would serialise the wgmmas near it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._kernels.common import activations, exponentials, tile_ops

_SERIES_RANGE = 2.0**-5


def holds(dtype: Any) -> bool:
    return dtype.name in ("bool", "int32", "uint32", "bfloat16", "float16", "float32", "float64")


def held_as(dtype: Any) -> np.dtype:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def apply(name: str, params: Mapping[str, Any], dtype: Any, *tiles: jax.Array) -> jax.Array:
    """`dtype` is the result's, to which a float is rounded."""
    if name == "div" and len(tiles) == 3:  # With the reciprocal of a constant.
        result = _quotient(*tiles)
    elif name == "convert_element_type":
        result = _converted(tiles[0], held_as(dtype))
    elif name == "integer_pow":
        result = _power(tiles[0], params["y"])
    else:
        result = _RULES[name](*tiles)
    return result.astype(dtype).astype(jnp.float32) if dtype.itemsize == 2 else result


def _converted(x: jax.Array, dtype: Any) -> jax.Array:
    if dtype == np.bool_:
        return x != 0
    if x.dtype == np.bool_:
        return tile_ops.select(x, lax.full(x.shape, 1, dtype), lax.full(x.shape, 0, dtype))
    if x.dtype == np.float32 and dtype != np.float32:  # XLA saturates, where LLVM promises nothing.
        limits = np.iinfo(dtype)
        highest = np.nextafter(np.float32(limits.max), np.float32(0))
        inside = lax.min(lax.max(tile_ops.mask(x, x != x, 0), np.float32(limits.min)), highest)
        return tile_ops.mask(inside.astype(dtype), x > highest, limits.max)
    return x.astype(dtype)


def _reciprocal(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(lax.abs(x))
    return tile_ops.select(lax.bitcast_convert_type(x, jnp.int32) < 0, -root, root) * root


def _quotient(x: jax.Array, y: jax.Array, reciprocal: jax.Array) -> jax.Array:
    """`x / y`, rounded as IEEE does, from a rough `1 / y`. A user may compare or floor it."""
    rough = x * reciprocal
    return _corrected(rough, x - rough * y, reciprocal)


def _corrected(rough: jax.Array, residual: jax.Array, slope: jax.Array) -> jax.Array:
    """One of Newton's steps. A multiply-add gives the residual exactly, or NaN beside infinity."""
    better = rough + residual * slope
    return tile_ops.select(lax.abs(better) < math.inf, better, rough)


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    if x.dtype == np.float32:
        return _quotient(x, y, _reciprocal(y))
    is_zero = y == 0
    return tile_ops.mask(lax.div(x, tile_ops.mask(y, is_zero, 1)), is_zero, ~x.dtype.type(0))


def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    return tile_ops.select(y == 0, x, lax.rem(x, tile_ops.mask(y, y == 0, 1)))


def _power(x: jax.Array, exponent: int) -> jax.Array:
    product = functools.reduce(lax.mul, [x] * abs(exponent)) if exponent else lax.full_like(x, 1)
    return _divide(lax.full_like(x, 1), product) if exponent < 0 else product


def _sqrt(x: jax.Array) -> jax.Array:
    reciprocal = lax.rsqrt(x)
    rough = tile_ops.select((x == 0) | (x == math.inf), x, x * reciprocal)
    return _corrected(rough, x - rough * rough, 0.5 * reciprocal)


def _sigmoid(x: jax.Array) -> jax.Array:
    """Exactly a half at zero, where a user may compare it."""
    return tile_ops.mask(activations.sigmoid(x), x == 0, 0.5)


def _log1p(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (x * (1 / 3 - x * 0.25) - 0.5))
    return tile_ops.select(lax.abs(x) < _SERIES_RANGE, series, lax.log(1.0 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24))))
    return tile_ops.select(lax.abs(x) < _SERIES_RANGE, series, exponentials.exp(x) - 1.0)


def _not(x: jax.Array) -> jax.Array:
    """Mosaic cannot compile `~` for booleans."""
    return lax.bitwise_xor(x, lax.full(x.shape, ~x.dtype.type(0), x.dtype))


_AS_THEY_ARE = """
    add sub mul neg abs sign max min eq ne lt le gt ge exp2 log rsqrt
    shift_left shift_right_arithmetic shift_right_logical
"""
_RULES: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in _AS_THEY_ARE.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "add_any": lax.add,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "div": _divide,
    "exp": exponentials.exp,
    "expm1": _expm1,
    "is_finite": lambda x: lax.abs(x) < math.inf,
    "log1p": _log1p,
    "logistic": _sigmoid,
    "not": _not,
    "one_minus_square": lambda x: 1.0 - x * x,
    "rem": _remainder,
    "select_n": lambda condition, if_false, if_true: tile_ops.select(condition, if_true, if_false),
    "sqrt": _sqrt,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
    "tanh": activations.tanh,
}
NAMES = {*_RULES, "convert_element_type", "integer_pow"}
