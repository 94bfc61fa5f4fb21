"""Addresses stages of shared memory from inline PTX, in the layout that Mosaic gives them."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Any, NamedTuple, Self

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir.dialects import llvm

from cubek_jax._arch import VECTOR_BYTES, Buffer, mosaic
from cubek_jax._compat import pallas
from cubek_jax._kernels.common import inline_ptx, shared_memory
from cubek_jax._kernels.common.launch import Part, Ref
from cubek_jax._kernels.common.words import Word

_ROWS = mosaic.SWIZZLE_ROWS


class Addressing(NamedTuple):
    """Lays out a stage as tiles of 8 rows by one swizzle. The row permutes the 16-byte chunks."""

    rows: int
    row_bytes: int
    swizzle: int | None
    # Rows 0 to 3 of eight go to the even places. Lanes that take 32 bytes of each of those rows, as
    # they do to transpose f32 or to store its sums, then meet different banks.
    interleaves: bool

    def offset(self, row: Any, byte: Any) -> Any:
        """Returns the byte offset from the stage's start. It takes ints or `Word`s."""
        if not (width := self.swizzle):
            return row * self.row_bytes + byte
        line = row % 4 * 2 + row // 4 % 2 if self.interleaves else row % _ROWS
        flipped = line // (mosaic.SWIZZLE_BYTES[0] // width) * VECTOR_BYTES
        tile = row // _ROWS * self.row_bytes + byte // width * width
        return tile * _ROWS + line * width + (byte % width ^ flipped)

    def address(self, start: Word, own: Sequence[Word], step: Sequence[int]) -> tuple[Any, int]:
        """Addresses a thread's `own` row and byte plus a `step`, as a register and a constant.

        Steps by whole tiles share the register.
        """
        down, across = (step[0] % _ROWS, step[1] % self.swizzle) if self.swizzle else (0, 0)
        near = start + self.offset(own[0] + down, own[1] + across)
        return near.value, self.offset(step[0] - down, step[1] - across)

    def flipped(self, start: Word, own: Sequence[Word], step: Sequence[int]) -> tuple[Any, int]:
        """Works like `address`, for a step of whole tile rows that shares no bit with `own[1]`.

        All steps then come from one register, by an xor that LLVM cannot lift out of a loop.
        `start` is added last, so that buffers of one layout share that register too.
        """
        across = step[1] % self.swizzle if self.swizzle else 0
        near, rest = self.address(Word.of(0), own, (step[0], step[1] - across))
        if across:
            (near,) = inline_ptx.run(f"xor.b32 $0, $1, {across};", near, gives="r")
        return (start + Word(near)).value, rest

    def start(self, smem: Any, stage: Any) -> Word:
        first = Word(llvm.ptrtoint(inline_ptx.integer(), utils.memref_ptr(smem)))
        return first + Word.of(stage) * (self.rows * self.row_bytes)


class Stages(Part):
    smem: Ref  # [stages, ..., columns]
    buffer: Buffer = field(metadata={"static": True})

    @classmethod
    def create(cls, buffer: Buffer) -> Self:
        return cls(smem=shared_memory.allocate(buffer), buffer=buffer)

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the rows and columns of one stage."""
        return math.prod(self.smem.shape[1:-1]), self.smem.shape[-1]

    @property
    def itemsize(self) -> int:
        return self.smem.dtype.itemsize

    @property
    def addressing(self) -> Addressing:
        rows, columns = self.shape
        return Addressing(
            rows, columns * self.itemsize, self.buffer.swizzle, self.buffer.interleaves
        )

    @property
    def ref_type(self) -> Any:
        """Returns the type with which `smem` is passed to inline PTX."""
        return pallas.ref_type(shared_memory.transforms(self.buffer))
