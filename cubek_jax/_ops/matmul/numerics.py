"""This module decides which dtypes a kernel multiplies, and whether tensor cores may do it."""

from dataclasses import dataclass
from typing import Any

from cubek_jax._core import FLOATS, FP8, HALVES, INTEGERS

_MAX_INT8_TERMS = 2**31 // 128**2 - 1  # A sum of more products can overflow an int32.
_ROUNDING_ALGORITHMS = {"BF16_BF16_F32": "bfloat16", "F16_F16_F32": "float16"}
_FP8_ALGORITHMS = "ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"
_ALGORITHMS = (*_ROUNDING_ALGORITHMS, "TF32_TF32_F32", "F32_F32_F32")


@dataclass(frozen=True)
class Numerics:
    """Holds the dtypes that a kernel multiplies. XLA first converts an operand of any other."""

    operands: tuple[str, str]
    allows_tensor_cores: bool

    @property
    def accumulator(self) -> str:
        return "float32" if _is_float(self.operands[0]) else "int32"


def why_unserved(a: str, b: str, out: str, precision: Any) -> str | None:
    for dtype in a, b, out:
        if dtype.startswith("complex") or dtype.endswith("64"):
            return f"there is no matmul kernel for {dtype}; use a real dtype of 32 bits or fewer"
    if (_is_float(a) and not _is_float(out)) or (out == "bool" and a != "bool"):
        return f"no matmul kernel turns {a} into {out}; cast the result instead"
    algorithm = _algorithm(precision)
    served = (*_ALGORITHMS, *(_FP8_ALGORITHMS if a in FP8 and b in FP8 else ()))
    if algorithm and not (_is_float(a) and algorithm in served):
        choices = ", ".join(["a lax.Precision", *served[: len(served) * _is_float(a)]])
        return f"no matmul kernel computes precision={algorithm} on {a}; use one of: {choices}"
    return None


def choose(a: str, b: str, out: str, precision: Any, terms: int) -> Numerics:
    """Chooses how to multiply. `terms` counts the products summed into one result element."""
    if not _is_float(a):
        return _for_integers(a, out, terms)
    algorithm = _algorithm(precision)
    if rounded := _ROUNDING_ALGORITHMS.get(algorithm or ""):
        return Numerics((rounded, rounded), allows_tensor_cores=True)
    if algorithm == "F32_F32_F32":
        return Numerics((_holding(a, b),) * 2, allows_tensor_cores=False)
    if a in FP8 and b in FP8 and algorithm in (None, *_FP8_ALGORITHMS):
        return Numerics((a, b), allows_tensor_cores=True)
    # Products of 16-bit floats are exact in f32, so only f32 itself loses bits on tensor cores.
    dtype = _holding(a, b)
    is_highest = type(precision) is tuple and any(level.name == "HIGHEST" for level in precision)
    return Numerics((dtype, dtype), allows_tensor_cores=dtype in HALVES or not is_highest)


def _for_integers(dtype: str, out: str, terms: int) -> Numerics:
    """Chooses how to multiply integers. An integer result wraps in int32; a float one must not."""
    dtype = dtype if dtype in INTEGERS else "int8"  # Booleans and int4 widen to int8.
    if _is_float(out) and (dtype != "int8" or terms > _MAX_INT8_TERMS):
        dtype = "bfloat16" if dtype.endswith("8") else "float32"
    return Numerics((dtype, dtype), allows_tensor_cores=dtype in ("int8", "bfloat16"))


def _holding(a: str, b: str) -> str:
    """Returns the narrowest of `FLOATS` that holds every value of two float dtypes."""
    wide = {dtype if dtype in FLOATS else "bfloat16" for dtype in (a, b) if dtype not in FP8}
    return "float32" if len(wide) > 1 else min(wide, default="bfloat16")


def _algorithm(precision: Any) -> str | None:
    """Returns the dot algorithm's name (a custom one's repr), or None for `lax.Precision`s."""
    name = "DEFAULT" if type(precision) is tuple else getattr(precision, "name", repr(precision))
    return None if name == "DEFAULT" else name


def _is_float(dtype: str) -> bool:
    return "float" in dtype
