"""What an instruction's meaning is written with: its modifiers, its operands, and the registers.

A meaning is a function of a `Decoder`. It runs once for each instruction of a kernel, takes every
modifier that it understands, and returns what runs each time. A modifier left over is an error.
"""

import re
from collections.abc import Callable, Sequence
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
    """The instruction is done, but others should run: it only saw what it saw a moment ago."""

    on: object


@dataclass(frozen=True)
class Pure:
    """Changes only registers, and may compute them for threads that are masked off."""

    compute: Callable[[Registers], None]
    is_move: bool = False


@dataclass(frozen=True)
class Effect:
    run: Callable[[Warpgroup, Lanes], Blocked | Polled | None]
    together: int = 1  # The threads that must reach it as one: 1, a warp or a warpgroup.
    checks_registers: bool = False  # It knows for itself which may be in flight.


@dataclass(frozen=True)
class Jump:
    target: int | None  # An instruction's number. None ends the thread.
    when: Reader | None = None  # A condition, beside the instruction's guard.


type Action = Pure | Effect | Jump
type Meaning = Callable[["Decoder"], Action | Sequence[Action]]

MEANINGS: dict[str, Meaning] = {}


def means(*opcodes: str) -> Callable[[Meaning], Meaning]:
    """Gives their meaning to the instructions that start with these words. The longest wins."""

    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(opcodes, meaning))
        return meaning

    return register


class Decoder:
    """One instruction. An operand is given by its position, or as a part of one."""

    def __init__(self, instruction: Instruction, opcode: str, file: RegisterFile) -> None:
        self.instruction, self.opcode, self.operands = instruction, opcode, instruction.operands
        self.modifiers = instruction.opcode[len(opcode) :].split(".")[1:]
        self.reads: list[int] = []
        self.writes: list[int] = []
        self._file = file

    def flag(self, name: str) -> bool:
        return bool(self.choice(name))

    def choice(self, *names: str) -> str:
        """Takes the first modifier that is one of these, or gives the empty string."""
        found = next((each for each in self.modifiers if each in names), "")
        if found:
            self.modifiers.remove(found)
        return found

    def one_of(self, *names: str) -> str:
        return self.choice(*names) or self.refuse(f"it has none of {', '.join(names)}")

    def ignore(self, *names: str) -> None:
        """For modifiers that cannot change a value."""
        self.modifiers = [each for each in self.modifiers if each not in names]

    def type(self) -> Type:
        return TYPES[self.choice(*TYPES) or self.refuse("its type")]

    def refuse(self, what: str) -> Any:
        raise UnknownInstructionError(what)

    def parts(self, at: int) -> tuple[str, ...]:
        """Those of a vector or a pair. A scalar is its own."""
        operand = self.operands[at]
        return (operand,) if isinstance(operand, str) else operand  # type: ignore[return-value]

    def number(self, at: int) -> int:
        text = self._name(at)
        return int(text, 0) if re.fullmatch(r"-?\d\w*", text) else self.refuse(f"operand {text}")

    def table(self, at: int) -> list[int]:
        name, scopes = self._name(at), self.instruction.scope.outwards()
        return list(map(self.label, next(x.tables[name] for x in scopes if name in x.tables)))

    def label(self, operand: int | str) -> int:
        name = self._name(operand)
        return next(x.labels[name] for x in self.instruction.scope.outwards() if name in x.labels)

    def slot(self, operand: int | str, kind: Type) -> int:
        """Of a source."""
        name = self._name(operand)
        slot = self._file.register(name, self.instruction.scope)
        self.reads.append(self._file.constant(name, kind) if slot is None else slot)
        return self.reads[-1]

    def target(self, operand: int | str, kind: Type) -> int:
        name = self._name(operand)
        slot = self._file.register(name, self.instruction.scope)
        if slot is None:
            slot = self._file.sink(kind) if name == "_" else self.refuse(f"the register {name}")
        self.writes.append(slot)
        return slot

    def is_predicate(self, at: int) -> bool:
        slot = self._file.register(self._name(at).lstrip("!"), self.instruction.scope)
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
        """As int64. A 32-bit register's sum wraps at 32 bits."""
        operand = self._address(at)
        slot, offset = self.slot(operand.base, U64), operand.offset
        if self.width(slot) == 4:
            wrapped = np.uint32(offset % 2**32)
            return lambda registers: (registers[slot].view(np.uint32) + wrapped).astype(np.int64)
        return lambda registers: registers[slot].view(np.int64) + offset

    def buffer(self, number: int = 0, count: int = 1) -> range | None:
        """The addresses that one of its `count` operands in shared memory may reach, if known."""
        if len(buffers := self.instruction.buffers) != count:
            return None
        (start,) = (at for x, at in self._file.symbols.items() if x.startswith(DYNAMIC_SHARED))
        return range(start + buffers[number].start, start + buffers[number].stop)

    def coordinates(self, at: int) -> list[Reader]:
        return [self.reader(name, S32) for name in self._address(at).coordinates]

    def compute(self, function: Callable[..., np.ndarray], result: Type, *kinds: Type) -> Pure:
        """The first operand becomes `function` of the others, which have these types."""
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


def _canonical(value: np.ndarray) -> np.ndarray:
    """A GPU computes only one NaN, where a CPU keeps signs and payloads.

    Loads and selections give unsigned arrays, so an array of floats has been computed.
    """
    if value.dtype.kind in "iub" or not np.count_nonzero(is_nan := value != value):
        return value
    bits = value.view(UNSIGNED[value.itemsize])
    return np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits)


def _computing(
    function: Callable[..., np.ndarray], slot: int, readers: Sequence[Reader]
) -> Callable[[Registers], None]:
    """Spelled out for two operands, as most instructions have: it is the emulator's inner loop."""
    first, last = readers[0], readers[-1]

    def of_two(registers: Registers) -> None:
        registers[slot] = function(first(registers), last(registers))

    def of_any(registers: Registers) -> None:
        registers[slot] = function(*[read(registers) for read in readers])

    return of_two if len(readers) == 2 else of_any
