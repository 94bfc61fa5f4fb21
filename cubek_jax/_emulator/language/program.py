"""A program is a kernel's instructions, decoded into steps that can run."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cubek_jax._emulator import instructions  # noqa: F401
from cubek_jax._emulator.faults import UnknownInstructionError
from cubek_jax._emulator.language.decoding import MEANINGS, Action, Decoder, Jump, Pure, Reader
from cubek_jax._emulator.language.ptx import Instruction, Module
from cubek_jax._emulator.language.registers import PRED, RegisterFile
from cubek_jax._emulator.language.special_registers import SPECIAL_REGISTERS
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.settings import WARPGROUP
from cubek_jax._emulator.sync.tensor_core import Registers

_STRONG = {"volatile", "relaxed", "acquire"}


@dataclass(frozen=True, slots=True)
class Step:
    instruction: Instruction
    action: Action
    guard: Reader | None
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    touches: frozenset[int]


class Program:
    def __init__(self, module: Module, symbols: Mapping[str, int]) -> None:
        self.file = RegisterFile(symbols)
        decoded = [self._decode(module.name, each) for each in module.instructions]
        starts = [0, *itertools.accumulate(map(len, decoded))]
        steps = [_relocated(step, starts) for each in decoded for step in each]
        read = {slot for step in steps for slot in step.reads}
        self.steps = [_unless_dead(step, read) for step in steps]
        self.stretch = functools.cache(self._stretch)

    def registers(self, group: Warpgroup) -> Registers:
        registers = self.file.initial.copy()
        for name, slot in self.file.special.items():
            registers[slot] = np.full(WARPGROUP, SPECIAL_REGISTERS[name](group), np.uint32)
        return registers

    def _stretch(self, start: int) -> tuple[list[Callable[[Registers], None]], set[int]]:
        """Lists the next unguarded steps that change only registers, and the slots they touch."""
        computes, touches = [], set[int]()
        for step in itertools.islice(self.steps, start, None):
            if step.guard or not isinstance(step.action, Pure):
                break
            computes.append(step.action.compute)
            touches |= step.touches
        return computes, touches

    def _decode(self, kernel: str, instruction: Instruction) -> list[Step]:
        words = instruction.opcode.split(".")
        opcodes = (".".join(words[:count]) for count in range(len(words), 0, -1))
        try:
            if not (opcode := next((each for each in opcodes if each in MEANINGS), None)):
                raise UnknownInstructionError("its opcode")
            decoder = Decoder(instruction, opcode, self.file)
            actions = MEANINGS[opcode](decoder)
            decoder.ignore("sync", "aligned", "uni")  # An `Effect` says who must run it together.
            if decoder.modifiers:
                raise UnknownInstructionError(f"the modifier .{decoder.modifiers[0]}")
            guard = decoder.reader(instruction.guard, PRED) if instruction.guard else None
        except UnknownInstructionError as error:
            raise UnknownInstructionError(
                f"kernel {kernel} has an unknown instruction, {instruction}: "
                f"the emulator does not know {error}"
            ) from None
        reads, writes = tuple(decoder.reads), tuple(dict.fromkeys(decoder.writes))
        return [
            Step(instruction, action, guard, reads, writes, frozenset(reads + writes))
            for action in (actions if isinstance(actions, Sequence) else [actions])
        ]


def _relocated(step: Step, starts: Sequence[int]) -> Step:
    if isinstance(step.action, Jump) and step.action.target is not None:
        return replace(step, action=replace(step.action, target=starts[step.action.target]))
    return step


def _unless_dead(step: Step, read: set[int]) -> Step:
    """Drops a load that nothing reads, as ptxas does. Mosaic emits one before each store."""
    opcode, *modifiers = step.instruction.opcode.split(".")
    is_plain_load = opcode in ("ld", "ldmatrix") and _STRONG.isdisjoint(modifiers)
    if is_plain_load and read.isdisjoint(step.writes):
        return Step(step.instruction, Pure(lambda _: None), None, (), (), frozenset())
    return step
