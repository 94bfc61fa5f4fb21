"""This module defines moves, logic, shifts and bit fields."""

import functools

import numpy as np

from cubek_jax._emulator.language.decoding import Decoder, Pure, assign, computes, means
from cubek_jax._emulator.language.registers import TYPES, U32, UNSIGNED, Type
from cubek_jax._emulator.sync.tensor_core import Registers

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)


@means("mov")
def _move(op: Decoder) -> Pure:
    kind = op.type()
    if (count := max(len(op.parts(0)), len(op.parts(1)))) > 1:
        return _repack(op, kind, TYPES[f"b{8 * kind.nbytes // count}"])
    source, target = op.slot(1, kind), op.target(0, kind)
    if op.width(source) != op.width(target):  # A special register may be read as 16 or 64 bits.
        return op.compute(lambda x: x, kind, kind)

    def move(registers: Registers) -> None:
        registers[target] = registers[source]

    return Pure(move, is_move=True)


def _repack(op: Decoder, whole: Type, part: Type) -> Pure:
    """Joins a vector of registers into a wider one, or splits one into a vector."""
    if len(op.parts(1)) > 1:
        readers, write = [op.reader(name, part) for name in op.parts(1)], op.writer(0, whole)
        return Pure(lambda r: write(r, np.array([read(r) for read in readers]).T.ravel()))
    read, slots = op.reader(1, whole), [op.target(name, part) for name in op.parts(0)]
    shape = -1, len(slots)
    return Pure(lambda r: assign(r, slots, read(r).view(part.dtype).reshape(shape).T.copy()))


@means(*LOGIC, "not")
def _logic(op: Decoder) -> Pure:
    kind, function = op.type(), LOGIC.get(op.opcode, np.invert)
    return op.compute(function, kind, *[kind] * function.nin)


@computes("lop3", None, None, None, None, None)
def _look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Bit 4a + 2b + c of the constant `table` is the result for the bits a, b and c."""
    rows = (n for n in range(8) if table[0] >> n & 1)
    terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows)
    return functools.reduce(np.bitwise_or, terms, np.zeros_like(a))


@means("shl", "shr")
def _shift(op: Decoder) -> Pure:
    """A count past the width shifts everything out, as in NumPy."""
    kind, shift = op.type(), np.left_shift if op.opcode == "shl" else np.right_shift
    if kind.dtype == np.uint32:
        return op.compute(shift, kind, kind, U32)
    return op.compute(lambda x, n: shift(x, np.minimum(n, 64).astype(x.dtype)), kind, kind, U32)


@means("shf")
def _funnel_shift(op: Decoder) -> Pure:
    is_left, wraps = op.one_of("l", "r") == "l", op.one_of("wrap", "clamp") == "wrap"

    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        both = high.astype(np.uint64) << 32 | low
        count = count & 31 if wraps else np.minimum(count, 32)
        return (both << count >> 32 if is_left else both >> count).astype(np.uint32)

    return op.compute(shift, op.type(), U32, U32, U32)


@computes("bfe", None, None, U32, U32)
def _extract(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    """A field that runs past the top is cut there, and takes its sign from the top bit."""
    bits, unsigned = 8 * x.itemsize, UNSIGNED[x.itemsize]
    start, length = start & 0xFF, length & 0xFF
    above = (bits - np.minimum(start + length, bits)).astype(unsigned)
    below = np.minimum(above + start, bits).astype(x.dtype)
    return ((x.view(unsigned) << above).view(x.dtype) >> below) * (length > 0)


@computes("bfi", None, None, None, U32, U32)
def _insert(field: np.ndarray, x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    start, length = ((each & 0xFF).astype(x.dtype) for each in (start, length))
    mask = ((np.ones_like(x) << length) - 1) << start
    return x & ~mask | field << start & mask


@computes("prmt", None, None, None, None)
def _permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Each nibble picks one of eight bytes, or with its top bit set, that byte's sign."""
    both, nibbles = high.astype(np.uint64) << 32 | low, selector[:, None] >> _NIBBLES
    picked = (both[:, None] >> (nibbles & 7) * 8).astype(np.int8)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).ravel()


@computes("popc", U32, None)
def _count_ones(x: np.ndarray) -> np.ndarray:
    return np.bitwise_count(x).astype(np.uint32)


@computes("clz", U32, None)
def _count_leading_zeros(x: np.ndarray) -> np.ndarray:
    for shift in 1, 2, 4, 8, 16, 32:
        x = x | x >> shift
    return np.bitwise_count(~x).astype(np.uint32)


@computes("brev", None, None)
def _reverse(x: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(x.byteswap().view(np.uint8))
    return np.packbits(bits, bitorder="little").view(x.dtype)
