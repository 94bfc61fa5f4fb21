"""This module runs a Mosaic module's host function, to learn its launch and TMA descriptors.

That function is straight-line LLVM IR, which fills arrays on its stack and calls Mosaic's runtime.
"""

import operator
import re
from dataclasses import dataclass
from typing import Any

from cubek_jax._emulator.faults import UnknownInstructionError
from cubek_jax._emulator.storage import addresses
from cubek_jax._emulator.storage.tensor_map import TensorMap

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "shl": operator.lshift,
}
_CASTS = "inttoptr", "ptrtoint", "trunc", "zext", "sext", "bitcast"
# JAX 0.11 launches a kernel with the first of these, and JAX 0.12 with the second.
_LAUNCHES = "mosaic_gpu_launch_kernel", "mosaic_gpu_build_kernel_spec"
_FLAGS = re.compile(r"\b(inbounds|nuw|nsw|nusw) |, align \d+|, !.*")
_PART = re.compile(r"(?:\{[^}]*\}|[^,])+")
_FRAME = 1 << 24  # Each allocation gets this much of the host's addresses.
_WORD = 8

type Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    grid: Dim3  # This counts blocks, not clusters.
    cluster: Dim3
    block: Dim3
    shared_memory_bytes: int
    parameters: list[dict[int, int | TensorMap]]  # Each maps a byte offset to the value there.


def run_host(llvm_ir: str) -> Launch:
    function = re.search(r"^define [^\n]*(%\w+)\)[^\n]*\{\n(.*?)^\}", llvm_ir, re.DOTALL | re.M)
    if function:
        host = _Host(buffers=function[1])
        for line in function[2].splitlines():
            if launch := host.run(_FLAGS.sub("", line.strip())):
                return launch
    raise UnknownInstructionError("the host function launches no kernel")


class _Host:
    """Memory holds whole values by their addresses, and an aggregate is a dictionary."""

    def __init__(self, buffers: str) -> None:
        self._values: dict[str, Any] = {buffers: _FRAME}
        self._memory: dict[int, Any] = {}
        self._frames = 1

    def run(self, line: str) -> Launch | None:
        name, _, statement = line.rpartition(" = ")
        opcode, _, rest = statement.partition(" ")
        if call := re.fullmatch(r"call \w+ @(\w+)\((.*)\)", statement):
            return self._call(call[1], list(map(self._value, _PART.findall(call[2]))))
        self._values[name] = self._result(opcode, [x.strip() for x in _PART.findall(rest)], line)
        return None

    def _result(self, opcode: str, parts: list[str], line: str) -> Any:
        if opcode == "alloca":
            self._frames += 1
            return self._frames * _FRAME
        if opcode in _CASTS:
            return self._value(parts[0].partition(" to ")[0])
        if opcode in _ARITHMETIC:
            return _ARITHMETIC[opcode](*map(self._value, parts))
        if opcode == "insertvalue":
            return self._value(parts[0]) | {tuple(parts[2:]): self._value(parts[1])}
        if opcode == "extractvalue":
            return self._value(parts[0])[tuple(parts[1:])]
        if opcode == "getelementptr":
            base, index, *field = map(self._value, parts[1:])
            skipped = _sizes(parts[0])[: field[0]] if field else []
            return base + index * _size(parts[0]) + sum(skipped)
        if opcode == "load" and parts[0].startswith("["):
            return self._contents(self._value(parts[1]), _size(parts[0]))
        if opcode == "load":
            return self._load(self._value(parts[1]))
        if opcode == "store":
            value, address = map(self._value, parts)
            pieces = value if isinstance(value, dict) else {0: value}
            return self._memory.update({address + at: x for at, x in pieces.items()})
        raise UnknownInstructionError(f"the emulator does not know the host's `{line}`")

    def _call(self, function: str, arguments: list[Any]) -> Launch | None:
        if function in _LAUNCHES:
            return self._launch(arguments)
        if function != "mosaic_gpu_init_tma_desc":
            raise UnknownInstructionError(f"the emulator does not know the host's `{function}`")
        address, base, element, rank, sizes, strides, swizzle, box = arguments
        sizes, strides, box = (
            [self._load(x + _WORD * n) for n in range(rank)] for x in (sizes, strides, box)
        )
        self._memory[address] = TensorMap.encode(base, element, sizes, strides, box, swizzle)
        return None

    def _launch(self, arguments: list[Any]) -> Launch:
        grid, cluster, block = (tuple(max(x, 1) for x in arguments[n : n + 3]) for n in (1, 4, 7))
        pointers = self._contents(arguments[13], _FRAME)
        parameters = [self._contents(pointers[at], _FRAME // 2) for at in sorted(pointers)]
        return Launch(grid, cluster, block, arguments[10], parameters)  # type: ignore[arg-type]

    def _value(self, typed: str) -> Any:
        word = typed.split()[-1]
        if word.startswith("%"):
            return self._values.get(word)  # Values that we do not need, like the stream, are None.
        return {} if word in ("undef", "poison") else 0 if word == "null" else int(word)

    def _load(self, address: int) -> Any:
        if address // _FRAME == 1:
            return addresses.of_buffer((address - _FRAME) // _WORD)
        return self._memory[address]

    def _contents(self, start: int, size: int) -> dict[int, Any]:
        return {at - start: x for at, x in self._memory.items() if 0 <= at - start < size}


def _size(kind: str) -> int:
    if kind.startswith(("{", "[")):
        return sum(_sizes(kind))
    return _WORD if kind == "ptr" else -(-int(kind.lstrip("i")) // 8)


def _sizes(aggregate: str) -> list[int]:
    """Lists the sizes of an aggregate's parts. Only this module reads them, so none is padded."""
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", aggregate):
        return [_size(array[2])] * int(array[1])
    return [_size(field.strip()) for field in aggregate[1:-1].split(",")]
