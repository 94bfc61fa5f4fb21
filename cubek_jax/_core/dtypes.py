"""Kernels read and write these dtypes, which go by their NumPy names."""

HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")

ITEMSIZE = (
    dict.fromkeys(("bool", "int8", "uint8", *FP8), 1)
    | dict.fromkeys(("int16", "uint16", *HALVES), 2)
    | dict.fromkeys(("int32", "uint32", "float32"), 4)
)
