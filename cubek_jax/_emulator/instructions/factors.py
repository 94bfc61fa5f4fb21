"""This module holds what `mma.sync` and wgmma share: how a tensor core reads its operands."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from cubek_jax._emulator.language.registers import UNSIGNED, Type
from cubek_jax._emulator.settings import WARPS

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


def from_registers(registers: Sequence[np.ndarray], rows: int, widen: Widen) -> np.ndarray:
    """Returns an operand of `rows` rows for each warp. Lane 4g + q holds word q of rows g + 8h.

    Its registers go through the groups h of 8 rows, and then on to the next four words.
    """
    words = np.array([x.view(np.uint32) for x in registers]).reshape(-1, rows // 8, WARPS, 8, 4)
    return widen(words.transpose(2, 1, 3, 0, 4).reshape(WARPS * rows, -1).copy().view(np.uint8))
