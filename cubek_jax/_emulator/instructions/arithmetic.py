"""This module defines arithmetic. An approximate instruction gives the rounded true value."""

from fractions import Fraction

import numpy as np

from cubek_jax._emulator.instructions import rounding
from cubek_jax._emulator.instructions.rounding import Function
from cubek_jax._emulator.language.decoding import Decoder, Pure, means
from cubek_jax._emulator.language.registers import CARRY, PRED, TYPES, UNSIGNED, Type
from cubek_jax._emulator.sync.tensor_core import Registers

_SUMS: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
_EXACT_SUMS: dict[str, Function] = {
    "add": rounding.sticky_sum,
    "sub": lambda a, b: rounding.sticky_sum(a, -b),
}
_FUNCTIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "copysign": lambda sign, size: np.copysign(size, sign),
}


@means(*_SUMS, "addc", "subc")
def _sum(op: Decoder) -> Pure:
    if "cc" in op.modifiers or op.opcode.endswith("c"):
        return _with_carry(op)
    kind, function = op.type(), _SUMS[op.opcode]
    if kind.is_float:
        return _on_floats(op, kind, function, _EXACT_SUMS.get(op.opcode))
    return op.compute(function, kind, *[kind] * function.nin)


@means("mul")
def _multiply(op: Decoder) -> Pure:
    kind = op.type()
    if kind.is_float:
        return _on_floats(op, kind, np.multiply)
    multiply, result = _product(op, kind)
    return op.compute(multiply, result, kind, kind)


@means("mad", "fma", "madc")
def _multiply_add(op: Decoder) -> Pure:
    if "cc" in op.modifiers or op.opcode.endswith("c"):
        return _with_carry(op)
    kind = op.type()
    if kind.name == "f64":
        return _on_floats(op, kind, np.vectorize(_fused_double, [np.float64]))
    if kind.is_float:
        return _on_floats(op, kind, _fused, lambda a, b, c: rounding.sticky_sum(a * b, c))
    multiply, result = _product(op, kind)
    return op.compute(lambda a, b, c: multiply(a, b) + c, result, kind, kind, result)


def _with_carry(op: Decoder) -> Pure:
    """`.cc` leaves a carry or a borrow, and `addc`, `subc` and `madc` take it in."""
    kind = op.type()
    multiply = _product(op, kind)[0] if op.opcode.startswith("mad") else lambda x: x
    *factors, last = (op.reader(at, kind) for at in range(1, len(op.operands)))
    carried = op.reader(CARRY if op.opcode.endswith("c") else "0", PRED)
    result, carry = op.target(0, kind), op.target(CARRY if op.flag("cc") else "_", PRED)
    sign, bits = -1 if op.opcode.startswith("sub") else 1, UNSIGNED[kind.nbytes]

    def compute(registers: Registers) -> None:
        terms = multiply(*(read(registers) for read in factors)), last(registers)
        first, second = (x.view(bits).astype(object) for x in terms)
        exact = first + sign * (second + carried(registers))
        kept = exact % 256**kind.nbytes
        registers[result], registers[carry] = kept.astype(bits), kept != exact

    return Pure(compute)


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The product is exact in float64. Rounding twice changes about one sum in 2^29."""
    wide = a.astype(np.float64)
    wide *= b.astype(np.float64)
    wide += c.astype(np.float64)
    return wide.astype(np.float32)


def _fused_double(a: float, b: float, c: float) -> float:
    if a * b == 0 or not abs(a * b) + abs(c) < 1e308:  # A Fraction cannot hold NaN, inf or -0.
        return a * b + c
    return float(Fraction(a) * Fraction(b) + Fraction(c))


def _product(op: Decoder, kind: Type) -> tuple[Function, Type]:
    part, bits = op.one_of("lo", "hi", "wide"), 8 * kind.nbytes
    if part == "lo":
        return np.multiply, kind
    if part == "wide":
        wide = TYPES[f"{kind.name[0]}{2 * bits}"]
        return lambda a, b: a.astype(wide.dtype) * b.astype(wide.dtype), wide
    exact = object if bits == 64 else f"{kind.dtype.kind}8"
    return lambda a, b: (a.astype(exact) * b.astype(exact) >> bits).astype(kind.dtype), kind


@means("div", "rem")
def _divide(op: Decoder) -> Pure:
    kind = op.type()
    if kind.is_float and op.opcode == "div":
        op.ignore("approx", "full")
        return _on_floats(op, kind, np.divide)
    if op.opcode == "rem":
        return op.compute(np.fmod, kind, kind, kind)
    return op.compute(lambda a, b: (a - np.fmod(a, b)) // b, kind, kind, kind)  # It truncates.


@means(*_FUNCTIONS)
def _function(op: Decoder) -> Pure:
    op.ignore("approx")
    return _on_floats(op, op.type(), _FUNCTIONS[op.opcode])


@means("min", "max")
def _extreme(op: Decoder) -> Pure:
    kind, is_max = op.type(), op.opcode == "max"
    pick: Function = np.maximum if is_max else np.minimum
    if not kind.is_float:
        steps = [lambda x: np.maximum(x, 0)] * op.flag("relu")
        return op.compute(rounding.chained(pick, *steps), kind, kind, kind)
    if not op.flag("NaN"):
        pick = np.fmax if is_max else np.fmin
    signs = np.bitwise_and if is_max else np.bitwise_or

    def with_ordered_zeros(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """PTX puts -0 below +0."""
        if np.count_nonzero(chosen := pick(a, b)) == len(chosen):
            return chosen
        bits = UNSIGNED[a.itemsize]
        return np.where(a == b, signs(a.view(bits), b.view(bits)).view(a.dtype), chosen)

    return _on_floats(op, kind, with_ordered_zeros)


def _on_floats(op: Decoder, kind: Type, nearest: Function, exact: Function | None = None) -> Pure:
    """`nearest` rounds to nearest in f32 or wider. `exact` serves the other modes, in float64."""
    dtype, mode, function = kind.dtype, op.choice(*rounding.MODES), nearest
    is_directed, steps = mode not in ("", "rn"), list[Function]()
    if is_directed and dtype == np.float64:
        op.refuse("directed rounding at 64 bits")
    if is_directed or dtype.itemsize == 2:
        wide, function = (np.float64, exact or nearest) if is_directed else (np.float32, nearest)
        function = _after(lambda x: x.astype(wide), function)
        steps.append(lambda x: rounding.rounded(x, dtype, mode))
    if op.flag("ftz"):
        steps.append(flush := rounding.flusher(dtype))
        function = function if op.opcode == "ex2" else _after(flush, function)
    if op.flag("sat"):
        steps.append(rounding.saturated)
    if op.flag("relu"):
        steps.append(lambda x: np.maximum(x, dtype.type(0)))
    operands = [kind] * (len(op.operands) - 1)
    if op.opcode in ("add", "sub", "fma") and (half := op.choice("f16", "bf16")):
        # Mixed precision: every operand but the last has the second type.
        operands[:-1] = [TYPES[half]] * (len(operands) - 1)
        function = _after(lambda x: x.astype(dtype), function)
    return op.compute(rounding.chained(function, *steps), kind, *operands)


def _after(each: Function, function: Function) -> Function:
    return lambda *operands: function(*map(each, operands))
