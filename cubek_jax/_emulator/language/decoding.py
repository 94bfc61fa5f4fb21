"""Instructions are defined with these tools, which read their modifiers and operands.

A *meaning* is a function of a `Decoder`. It runs once for each instruction of a kernel, consumes
every modifier that it understands, and returns the action to run each time the instruction is
reached. A modifier that is left over is an error.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cubek_jax._emulator.faults import UnknownInstructionError
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.ptx import DYNAMIC_SHARED, Address, Instruction, Operand
from cubek_jax._emulator.language.registers import S32, TYPES, U64, UNSIGNED, RegisterFile, Type
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.sync.tensor_core import Registers

type Reader = Callable[[Registers], np.ndarray]
type Writer = Callable[[Registers, np.ndarray], None]


class Blocked(NamedTuple):
    """The threads must try the instruction again. `on` prints as what they wait for."""

    on: object


class Polled(NamedTuple):
    """The instruction is done, but is spinning on an unchanged value, so others should run."""

    on: object


@dataclass(frozen=True)
class Pure:
    """This action changes only registers, so it may also be computed for inactive threads."""

    compute: Callable[[Registers], None]
    is_move: bool = False


@dataclass(frozen=True)
class Effect:
    run: Callable[[Warpgroup, Lanes], Blocked | Polled | None]
    together: int = 1  # This many threads must reach it together: 1, a warp or a warpgroup.
    checks_registers: bool = False  # If set, it does its own checks of registers in flight.


@dataclass(frozen=True)
class Jump:
    target: int | None  # This is an instruction's number, or None to end the thread.
    when: Reader | None = None  # This condition applies as well as the instruction's guard.


type Action = Pure | Effect | Jump
type Meaning = Callable[["Decoder"], Action | Sequence[Action]]

MEANINGS: dict[str, Meaning] = {}


def means(*opcodes: str) -> Callable[[Meaning], Meaning]:
    """Registers a meaning for the instructions that start with these words. The longest wins."""

    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(opcodes, meaning))
        return meaning

    return register


def computes(opcode: str, *kinds: Type | None) -> Callable[[Callable[..., np.ndarray]], Meaning]:
    """Registers a function of arrays as an instruction whose only modifier is its type.

    `kinds` are the types of the result and then the operands. None is the instruction's own type.
    """

    def register(function: Callable[..., np.ndarray]) -> Meaning:
        def meaning(op: Decoder) -> Pure:
            own = op.type()
            return op.compute(function, *(kind or own for kind in kinds))

        return means(opcode)(meaning)

    return register


class Decoder:
    """This decodes one instruction. Methods take an operand's position, or a name in it."""

    def __init__(self, instruction: Instruction, opcode: str, file: RegisterFile) -> None:
        self.instruction, self.opcode, self.operands = instruction, opcode, instruction.operands
        self.modifiers = instruction.opcode[len(opcode) :].split(".")[1:]
        self.reads: list[int] = []
        self.writes: list[int] = []
        self._file = file

    def flag(self, name: str) -> bool:
        return bool(self.choice(name))

    def choice(self, *names: str) -> str:
        """Consumes and returns the first modifier that is one of these, or returns ""."""
        found = next((each for each in self.modifiers if each in names), "")
        if found:
            self.modifiers.remove(found)
        return found

    def one_of(self, *names: str) -> str:
        return self.choice(*names) or self.refuse(f"it has none of {', '.join(names)}")

    def ignore(self, *names: str) -> None:
        """Consumes modifiers that cannot change a value."""
        self.modifiers = [each for each in self.modifiers if each not in names]

    def type(self) -> Type:
        return TYPES[self.choice(*TYPES) or self.refuse("its type")]

    def refuse(self, what: str) -> Any:
        raise UnknownInstructionError(what)

    def parts(self, at: int) -> tuple[str, ...]:
        """Returns the names in a vector or pair operand, or a scalar's one name."""
        operand = self.operands[at]
        return (operand,) if isinstance(operand, str) else operand  # type: ignore[return-value]

    def number(self, at: int) -> int:
        text = self._name(at)
        return int(text, 0) if re.fullmatch(r"-?\d\w*", text) else self.refuse(f"operand {text}")

    def table(self, at: int) -> list[int]:
        name, scopes = self._name(at), self.instruction.scopes
        return list(map(self.label, next(x.tables[name] for x in scopes if name in x.tables)))

    def label(self, operand: int | str) -> int:
        name = self._name(operand)
        return next(x.labels[name] for x in self.instruction.scopes if name in x.labels)

    def slot(self, operand: int | str, kind: Type) -> int:
        """Returns the register slot of a source operand, and notes that it is read."""
        name = self._name(operand)
        slot = self._file.register(name, self.instruction.scopes)
        self.reads.append(self._file.constant(name, kind) if slot is None else slot)
        return self.reads[-1]

    def target(self, operand: int | str, kind: Type) -> int:
        name = self._name(operand)
        slot = self._file.register(name, self.instruction.scopes)
        if slot is None:
            slot = self._file.sink(kind) if name == "_" else self.refuse(f"the register {name}")
        self.writes.append(slot)
        return slot

    def is_predicate(self, at: int) -> bool:
        slot = self._file.register(self._name(at).lstrip("!"), self.instruction.scopes)
        return slot is not None and self._file.initial[slot].dtype == bool

    def width(self, slot: int) -> int:
        return self._file.initial[slot].itemsize

    def reader(self, operand: int | str, kind: Type) -> Reader:
        """A register that is wider than the type gives its low bits."""
        name, dtype = self._name(operand), kind.dtype
        slot = self.slot(name.lstrip("!"), kind)
        if name.startswith("!"):
            return lambda registers: ~registers[slot]
        if self.width(slot) != kind.nbytes:
            wide, narrow = UNSIGNED[self.width(slot)], UNSIGNED[kind.nbytes]
            return lambda registers: (
                _canonical(registers[slot]).view(wide).astype(narrow).view(dtype)
            )

        def read(registers: Registers) -> np.ndarray:
            value = registers[slot]
            if value.dtype is dtype:
                return value
            return (value if value.dtype.kind == "u" else _canonical(value)).view(dtype)

        return read

    def writer(self, operand: int | str, kind: Type) -> Writer:
        """A register that is wider than the type gets the value extended, by its sign if any."""
        slot = self.target(operand, kind)
        own = kind.dtype if kind.dtype.kind == "i" else UNSIGNED[kind.nbytes]
        own = own if own.itemsize == kind.nbytes else UNSIGNED[kind.nbytes]
        wide = UNSIGNED[self.width(slot)]

        def write(registers: Registers, value: np.ndarray) -> None:
            registers[slot] = _canonical(value).view(own).astype(wide, copy=False)

        return write

    def address(self, at: int) -> Reader:
        """Reads an address as int64. A 32-bit register plus its offset wraps at 32 bits."""
        operand = self._address(at)
        slot, offset = self.slot(operand.base, U64), operand.offset
        if self.width(slot) == 4:
            wrapped = np.uint32(offset % 2**32)
            return lambda registers: (registers[slot].view(np.uint32) + wrapped).astype(np.int64)
        return lambda registers: registers[slot].view(np.int64) + offset

    def buffer(self, number: int = 0, count: int = 1) -> range | None:
        """Returns the bounds of operand `number` of `count` in shared memory, if they are known."""
        if len(buffers := self.instruction.buffers) != count:
            return None
        (start,) = (at for x, at in self._file.symbols.items() if x.startswith(DYNAMIC_SHARED))
        return range(start + buffers[number].start, start + buffers[number].stop)

    def coordinates(self, at: int) -> list[Reader]:
        return [self.reader(name, S32) for name in self._address(at).coordinates]

    def compute(self, function: Callable[..., np.ndarray], result: Type, *kinds: Type) -> Pure:
        """Sets the first operand to `function` of the others, which have the types `kinds`."""
        if len(self.operands) != len(kinds) + 1:
            self.refuse(f"it has {len(self.operands)} operands")
        readers = [self.reader(at, kind) for at, kind in enumerate(kinds, 1)]
        slot = self.target(0, result)
        if self.width(slot) != result.dtype.itemsize:
            write = self.writer(0, result)
            return Pure(lambda r: write(r, function(*[read(r) for read in readers])))
        return Pure(_computing(function, slot, readers))

    def _name(self, operand: int | str) -> str:
        name: Operand = self.operands[operand] if isinstance(operand, int) else operand
        if isinstance(name, str):
            return name
        return name[0] if len(name) == 1 else self.refuse(f"the operand {name}")

    def _address(self, at: int) -> Address:
        operand = self.operands[at]
        return operand if isinstance(operand, Address) else self.refuse(f"the address {operand}")


def assign(registers: Registers, slots: Sequence[int], values: Iterable[np.ndarray]) -> None:
    for slot, value in zip(slots, values, strict=True):
        registers[slot] = value


def _canonical(value: np.ndarray) -> np.ndarray:
    """Gives every NaN the one bit pattern that a GPU computes, where a CPU keeps payloads.

    Loads and selections give unsigned arrays, so an array of floats has been computed.
    """
    if value.dtype.kind in "iub" or not np.count_nonzero(is_nan := value != value):
        return value
    bits = value.view(UNSIGNED[value.itemsize])
    return np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits)


def _computing(
    function: Callable[..., np.ndarray], slot: int, readers: Sequence[Reader]
) -> Callable[[Registers], None]:
    """This is the emulator's inner loop, so the usual two operands get a faster path."""
    first, last = readers[0], readers[-1]

    def of_two(registers: Registers) -> None:
        registers[slot] = function(first(registers), last(registers))

    def of_any(registers: Registers) -> None:
        registers[slot] = function(*[read(registers) for read in readers])

    return of_two if len(readers) == 2 else of_any
