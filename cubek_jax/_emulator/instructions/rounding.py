"""These functions round, flush and saturate floats."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

MODES = "rn", "rz", "rm", "rp"

type Function = Callable[..., np.ndarray]


def chained(first: Function, *others: Function) -> Function:
    """Returns a function that passes the result of `first` through each of the others in turn."""
    if not others:
        return first
    return chained(lambda *operands: others[0](first(*operands)), *others[1:])


def rounded(exact: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Rounds `exact`, a float of a wider type, to `dtype` in one of `MODES`."""
    nearest = exact.astype(dtype)
    if mode in ("", "rn"):
        return nearest
    wide = nearest.astype(exact.dtype)
    overshot = {"rz": abs(wide) > abs(exact), "rm": wide > exact, "rp": wide < exact}[mode]
    towards = np.full_like(nearest, {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
    return np.where(overshot, np.nextafter(nearest, towards), nearest)


def sticky_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Adds in float64, and sets the last bit if inexact, so that a second rounding is right."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    is_nudged = (abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(is_nudged, np.nextafter(total, error * np.inf), total)


def flusher(dtype: np.dtype) -> Function:
    """Returns a function that turns subnormals into zeros of the same sign."""
    tiny: Any = ml_dtypes.finfo(dtype).tiny
    return lambda x: x * (abs(x) >= tiny)


def saturated(x: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(x, x.dtype.type(0)), x.dtype.type(1))
