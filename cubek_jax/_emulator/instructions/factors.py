"""This module turns the bytes of a tensor core's operands into the values that it multiplies."""

import functools
from collections.abc import Callable

import numpy as np

from cubek_jax._emulator.language.registers import UNSIGNED, Type

_TF32_BITS = 0xFFFFE000

type Widen = Callable[[np.ndarray], np.ndarray]  # It takes bytes along the last axis.


def widening(kind: Type, sign: int) -> Widen:
    """Converts to a float in which products are exact. TF32 drops its low bits, unrounded."""
    if kind.name == "tf32":
        return lambda x: (x.view(np.uint32) & _TF32_BITS).view(np.float32) * np.float32(sign)
    if kind.name == "bf16" and sign > 0:
        return lambda x: x.view(kind.dtype).astype(np.float32)
    values, bits = _values(kind, sign), UNSIGNED[kind.nbytes]
    return lambda x: values.take(x.view(bits))


@functools.cache
def _values(kind: Type, sign: int) -> np.ndarray:
    every = np.arange(256**kind.nbytes, dtype=f"u{kind.nbytes}").view(kind.dtype)
    with np.errstate(invalid="ignore"):
        return every.astype(np.float32 if kind.is_float else np.float64) * sign
