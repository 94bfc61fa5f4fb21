"""Tells the emulator which shared buffer each access of a kernel is meant for.

PTX has one range of shared memory, and LLVM folds each buffer's start into its offsets. But in
Mosaic's module every address still derives from one buffer. So each access there gets a source
location that names the buffer's bytes. It comes out as a `.loc` directive, and changes no code.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any

from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import gpu

from cubek_jax._emulator.language.ptx import bounds_file
from cubek_jax._runtime.hlo.alignment import find

_BARRIER_TYPE = "i64"  # A copy names its barrier too, which the emulator checks as a barrier.


def label(module: Any) -> None:
    """Labels each access with its buffer. One whose address cannot be followed is not checked."""
    with module.context:
        meant: dict[Any, dict[int, range]] = collections.defaultdict(dict)
        for view, bounds in _buffers(module):
            for access, operand in _accesses(view):
                # An address that is chosen between two buffers may lie anywhere between them.
                other = meant[access].get(operand, bounds)
                start, stop = min(other.start, bounds.start), max(other.stop, bounds.stop)
                meant[access][operand] = range(start, stop)
        for access, by_operand in meant.items():
            name = bounds_file([by_operand[operand] for operand in sorted(by_operand)])
            access.location = ir.Location.file(name, 1, 1)


def _buffers(module: Any) -> Iterator[tuple[Any, range]]:
    """Yields each view of the block's shared memory, with its range of bytes."""
    wholes = (x.result for x in find(module, gpu.DynamicSharedMemoryOp))
    for view in (use.owner.operation for whole in wholes for use in whole.uses):
        if view.name == "memref.view":
            kind = ir.MemRefType(view.result.type)
            if str(kind.element_type) != _BARRIER_TYPE:
                start = view.operands[1].owner.attributes["value"].value
                nbytes = math.prod(kind.shape) * utils.bitwidth(kind.element_type) // 8
                yield view.result, range(start, start + nbytes)


def _accesses(view: Any) -> Iterator[tuple[Any, int]]:
    """Yields each operation that reaches memory through `view`, with that operand's number."""
    pending, seen = [view], set()
    while pending:
        for use in pending.pop().uses:
            if _is_access(operation := use.owner.operation):
                yield operation, use.operand_number
            elif operation not in seen and not operation.regions:
                seen.add(operation)
                # A buffer's strides, which follow its pointer here, may serve another buffer too.
                is_metadata = operation.name == "memref.extract_strided_metadata"
                pending += list(operation.results)[: 1 if is_metadata else None]


def _is_access(operation: Any) -> bool:
    """Says whether `operation` reads or writes memory, and does not just compute an address."""
    if operation.name == "llvm.inline_asm":
        return any(x in operation.attributes["asm_string"].value for x in ("[", "wgmma"))
    return not operation.results or any(x in operation.name for x in ("load", "ldmatrix", "atomic"))
