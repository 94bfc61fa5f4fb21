"""This module defines `cvt`, which converts between integers, floats and packed narrow floats."""

import ml_dtypes
import numpy as np

from cubek_jax._emulator.instructions import rounding
from cubek_jax._emulator.instructions.rounding import Function
from cubek_jax._emulator.language.decoding import Decoder, Pure, means
from cubek_jax._emulator.language.registers import Type

_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TF32_DROPPED_BITS = 13


@means("cvt")
def _convert(op: Decoder) -> Pure:
    result, source = op.type(), op.type()
    if not result.is_float:
        return op.compute(_to_integer(op, result, source), result, source)
    convert = _to_tf32(op) if result.name == "tf32" else _to_float(op, result, source)
    if len(op.operands) == 2:
        return op.compute(convert, result, source)

    def pack(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        pair = np.empty(2 * len(low), low.dtype)
        pair[0::2], pair[1::2] = low, high
        return convert(pair)

    return op.compute(pack, result, source, source)


def _to_integer(op: Decoder, result: Type, source: Type) -> Function:
    dtype, limits = result.dtype, np.iinfo(result.dtype)
    if not source.is_float:
        if not op.flag("sat"):
            return lambda x: x.astype(dtype)
        own = np.iinfo(source.dtype)
        return lambda x: x.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)
    op.ignore("sat")  # A float is always clamped.
    whole, widen = _TO_WHOLE[op.one_of(*_TO_WHOLE)], _widening(op, source)

    def convert(x: np.ndarray) -> np.ndarray:
        x = np.nan_to_num(whole(widen(x).astype(np.float64)))
        inside = np.maximum(x, limits.min).astype(dtype)
        return np.where(x >= float(limits.max), dtype.type(limits.max), inside)

    return convert


def _to_float(op: Decoder, result: Type, source: Type) -> Function:
    dtype, mode = result.dtype, op.choice(*rounding.MODES)
    flushes = "ftz" in op.modifiers and result.name == "f32"
    steps = [_widening(op, source)]
    if whole := op.choice(*_TO_WHOLE):
        steps.append(_TO_WHOLE[whole])
    if op.flag("relu"):
        steps.append(lambda x: np.maximum(x, 0))
    if op.flag("sat"):
        steps.append(rounding.saturated)
    if op.flag("satfinite"):
        largest = float(ml_dtypes.finfo(dtype).max)
        steps.append(lambda x: x.clip(-largest, largest))
    steps.append(lambda x: rounding.rounded(x, dtype, mode))
    if flushes:
        steps.append(rounding.flusher(dtype))
    return rounding.chained(*steps)


def _widening(op: Decoder, source: Type) -> Function:
    """Converts to a native NumPy float, which is exact except for integers above 2^53."""
    if op.flag("ftz") and source.name == "f32":
        return rounding.flusher(source.dtype)
    is_narrow = source.is_float and source.dtype.itemsize <= 4
    return lambda x: x.astype(np.float32 if is_narrow else np.float64, copy=False)


def _to_tf32(op: Decoder) -> Function:
    mode, half = op.one_of("rna", "rn", "rz"), 1 << _TF32_DROPPED_BITS - 1

    def convert(x: np.ndarray) -> np.ndarray:
        bits = x.view(np.uint32)
        if mode != "rz":
            bits = bits + half - (~bits >> _TF32_DROPPED_BITS & 1) * (mode == "rn")
        kept = bits >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS
        return np.where(np.isfinite(x), kept.view(np.float32), x)

    return convert
