"""This module defines comparisons and selection."""

import numpy as np

from cubek_jax._emulator.instructions import rounding
from cubek_jax._emulator.instructions.bits import LOGIC
from cubek_jax._emulator.instructions.rounding import Function
from cubek_jax._emulator.language.decoding import Decoder, Pure, assign, means
from cubek_jax._emulator.language.registers import PRED, TYPES, Type
from cubek_jax._emulator.sync.tensor_core import Registers

_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
# Relations that end in "u" (unordered) are true if either side is NaN.
_FLOAT_RELATIONS: dict[str, Function] = _RELATIONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
}


@means("setp")
def _set_predicate(op: Decoder) -> Pure:
    kind = op.type()
    relation, logic = _relation(op, kind), LOGIC.get(op.choice(*LOGIC))
    if len(op.parts(0)) == 2:
        return _set_two(op, kind, relation, logic)
    if kind.nbytes != kind.dtype.itemsize:
        op.refuse("a packed comparison with one result")
    if logic:
        return op.compute(lambda a, b, c: logic(relation(a, b), c), PRED, kind, kind, PRED)
    return op.compute(relation, PRED, kind, kind)


def _set_two(op: Decoder, kind: Type, relation: Function, logic: Function | None) -> Pure:
    """Sets two predicates: one for each half of a packed type, or a result and its negation."""
    a, b, c = op.reader(1, kind), op.reader(2, kind), op.reader(3, PRED) if logic else None
    slots, is_packed = [op.target(x, PRED) for x in op.parts(0)], kind.nbytes > kind.dtype.itemsize

    def compute(registers: Registers) -> None:
        holds = relation(a(registers), b(registers))
        pair = holds.reshape(-1, 2).T.copy() if is_packed else np.array([holds, ~holds])
        assign(registers, slots, logic(pair, c(registers)) if logic and c else pair)

    return Pure(compute)


def _relation(op: Decoder, kind: Type) -> Function:
    relations = _FLOAT_RELATIONS if kind.is_float else _RELATIONS
    relation = relations[op.one_of(*relations)]
    if not op.flag("ftz"):
        return relation
    flush = rounding.flusher(kind.dtype)
    return lambda a, b: relation(flush(a), flush(b))


@means("testp")
def _test(op: Decoder) -> Pure:
    return op.compute(_CLASSES[op.one_of(*_CLASSES)], PRED, op.type())


@means("selp")
def _select(op: Decoder) -> Pure:
    kind = TYPES[f"b{8 * op.type().nbytes}"]
    where: Function = np.where
    return op.compute(lambda a, b, holds: where(holds, a, b), kind, kind, kind, PRED)
