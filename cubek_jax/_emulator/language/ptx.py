"""This module parses the text of a PTX module with one kernel. It interprets no instruction."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubek_jax._emulator.faults import UnknownInstructionError

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\((.*?)\)(.*?)\{", re.DOTALL)
_STATEMENT = re.compile(r"\s*([{}]|\.loc\s[^\n]*|[\w$]+:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(r"(?:@(!?%?[\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"\.(param|shared|local|global|const)\b[^;,=]*?\.[bsuf](\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*"
    r"([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{([^}]*)\})?"
)
_EXPRESSION = re.compile(r"(?=.*[&^(])(?:0x[0-9a-fA-F]++|\d++|[\s()&|^~])+")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_BOUNDS_FILE = re.compile(r'\.file\s+(\d+)\s+"(?:[^"]*/)?shared bytes ([\d: ]+)"')

DYNAMIC_SHARED = "__dynamic_shmem"  # Dynamic shared memory's name starts with this.


def bounds_file(buffers: Sequence[range]) -> str:
    """Encodes buffers' bounds as a source file name, which survives compilation to PTX.

    The instructions located in that file must stay inside these buffers, one for each operand in
    shared memory. Bytes count from the start of dynamic shared memory.
    """
    return " ".join(["shared bytes", *(f"{x.start}:{x.stop}" for x in buffers)])


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple[str, ...]  # Only an address of a tensor map has these.


# An operand is a register, number or symbol, a vector or pair of those, or an address.
type Operand = str | tuple[str, ...] | Address


@dataclass
class Scope:
    """Inline assembly declares its registers and labels between braces of its own."""

    # This maps a name or prefix to its type.
    registers: dict[str, str] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)  # Each is the next instruction's number.
    tables: dict[str, list[str]] = field(default_factory=dict)  # A branch table lists labels.


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    scopes: tuple[Scope, ...]  # The innermost is first.
    line: int
    text: str
    used_bytes: int | None  # This is set if the compiler made a load wider than it needs.
    buffers: tuple[range, ...]  # These come from its source location: see `bounds_file`.

    def __str__(self) -> str:
        brief = re.sub(r"\{(%\w+),[^}]{40,}\}", r"{\1, ...}", " ".join(self.text.split()))
        return f"`{brief}` (line {self.line} of its PTX)"


class Variable(NamedTuple):
    space: str
    name: str
    nbytes: int
    initial: bytes


class Module(NamedTuple):
    name: str
    variables: list[Variable]
    instructions: list[Instruction]


def parse(text: str) -> Module:
    text = re.sub(r"//[^\n]*", "", text)
    if not (entry := _ENTRY.search(text)):
        raise UnknownInstructionError("the PTX has no kernel")
    outside = re.sub(r"\.func\b.*?[;{]", "", text[: entry.start()], flags=re.DOTALL)
    module = Module(entry[1], [*_variables(outside), *_variables(entry[2])], [])
    scopes: tuple[Scope, ...] = (Scope(),)
    at, line, used_bytes = entry.end(), text.count("\n", 0, entry.end()) + 1, None
    files = {number: _ranges(bounds) for number, bounds in _BOUNDS_FILE.findall(text)}
    buffers: tuple[range, ...] = ()
    while scopes and (match := _STATEMENT.match(text, at)):
        line += text.count("\n", at, match.start(1))
        statement, at = match[1], match.end()
        if statement in "{}":
            scopes = (Scope(), *scopes) if statement == "{" else scopes[1:]
        elif statement.endswith(":"):
            scopes[0].labels[statement[:-1]] = len(module.instructions)
        elif statement.startswith(".reg"):
            kind, *names = re.findall(r"[%\w$]+<?", re.sub(r"\d+>", "", statement[4:]))
            scopes[0].registers |= dict.fromkeys(names, kind)
        elif statement.startswith(".branchtargets"):
            scopes[0].tables[list(scopes[0].labels)[-1]] = re.findall(r"[\w$]+", statement)[1:]
        elif location := re.match(r"\.loc\s+(\d+)\s+(\d+)", statement):
            # Line 0 is that of an instruction which the compiler made from several.
            buffers = files.get(location[1], ()) if location[2] != "0" else ()
        elif mask := re.match(r'\.pragma "used_bytes_mask (\w+)"', statement):
            used_bytes = int(mask[1], 0).bit_length()
        elif statement.startswith("."):
            module.variables.extend(_variables(statement))
        elif parts := _INSTRUCTION.fullmatch(statement[:-1]):
            operands = tuple(map(_operand, _OPERAND.findall(parts[3])))
            notes = line, statement[:-1], used_bytes, buffers
            module.instructions.append(Instruction(parts[2], operands, parts[1], scopes, *notes))
            used_bytes = None
        elif statement != ";":
            raise UnknownInstructionError(f"cannot parse `{statement}`, on line {line} of the PTX")
        line += statement.count("\n")
    return module


def _ranges(text: str) -> tuple[range, ...]:
    return tuple(range(*map(int, each.split(":"))) for each in text.split())


def _variables(text: str) -> Iterator[Variable]:
    for space, bits, name, count, values in _VARIABLE.findall(text):
        size = int(bits) // 8
        numbers = (int(x, 0) % 256**size for x in values.split(",") if values)
        initial = b"".join(x.to_bytes(size, "little") for x in numbers)
        yield Variable(space, name, size * int(count or 1), initial)


def _operand(text: str) -> Operand:
    # It holds only numbers, and operators that Python shares with C.
    if _EXPRESSION.fullmatch(text):
        return str(eval(text))
    names = tuple(re.findall(r"[^\s,|{}\[\]]+", text))
    if text.startswith("["):
        base, _, offset = re.sub(r"\s", "", text[1:-1]).partition(",")[0].partition("+")
        return Address(base, int(offset or "0", 0), names[1:] if "," in text else ())
    return names if text.startswith("{") or "|" in text else names[0]
