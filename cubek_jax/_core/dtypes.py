"""Kernels read and write these dtypes, which go by their NumPy names."""

from collections.abc import Iterable, Sequence

HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")

ITEMSIZE = (
    dict.fromkeys(("bool", "int8", "uint8", *FP8), 1)
    | dict.fromkeys(("int16", "uint16", *HALVES), 2)
    | dict.fromkeys(("int32", "uint32", "float32"), 4)
)


def why_unsupported(
    op: str, dtypes: Iterable[str], advice: str = "use", supported: Sequence[str] = FLOATS
) -> str | None:
    """Names the first of `dtypes` that has no kernel, or returns None if all have one."""
    dtype = next((x for x in dtypes if x not in supported), None)
    return dtype and f"there is no {op} kernel for {dtype}; {advice} one of {', '.join(supported)}"
