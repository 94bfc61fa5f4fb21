"""What any attention kernel keeps in shared memory."""

import abc
import math
from dataclasses import dataclass
from functools import cached_property

from cubek_jax._core import ITEMSIZE
from cubek_jax._ops.attention.fused.arrays import FIELD
from cubek_jax._ops.attention.fused.layouts import STATISTICS, Layouts
from cubek_jax._ops.attention.problem import DIAGONALS


@dataclass(frozen=True)
class Buffer:
    """One stage of shared memory. One with a swizzle is tiled."""

    shape: tuple[int, ...]
    dtype: str
    swizzle: int | None = None
    has_ragged_rows: bool = False  # TMA must then fill it as if it had no tiles.
    parts: int = 1  # Each has this shape.

    @property
    def nbytes(self) -> int:
        return self.parts * math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Geometry(Layouts):
    # Whether partial blocks on one side take the outer loop of two sides. It costs registers.
    always_walks_twice = True

    @property
    @abc.abstractmethod
    def shared_memory_bytes(self) -> int:
        """What a block needs; never below what Mosaic allocates."""

    def has_ragged_rows(self, role: str) -> bool:
        return False

    @property
    def has_long_score_mod(self) -> bool:
        """Whether it does more than add its terms to the score."""
        program = self.problem.score_mod
        return bool(
            program
            and any(x.op not in ("input", "constant", "add", "sub", "neg") for x in program.steps)
        )

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """The operands that pass through shared memory. Consumers load the rest themselves."""
        buffers, problem = {}, self.problem
        for role, array in self.operands.items():
            view, sides = array.view, self.sides(array.view)
            blocks = tuple(map(self.block, sides))
            if role in self.spec.operands:
                shape, is_ragged = (*blocks, self.width(view)), self.has_ragged_rows(role)
                buffers[role] = Buffer(
                    shape, problem.mma_dtype, self.swizzle(view), is_ragged, problem.parts
                )
            elif DIAGONALS in view:
                runs = (self.block("t") + self.block("s")) // self.granule
                buffers[role] = Buffer((runs, self.granule), array.dtype)
            elif len(sides) == 2:
                buffers[role] = Buffer(blocks, array.dtype, self.tile_swizzle(array.dtype))
            elif sides == (self.columns,):
                shape = (len(STATISTICS), *blocks) if FIELD in view else blocks
                buffers[role] = Buffer(shape, array.dtype)
        return buffers

    @cached_property
    def auxiliary(self) -> tuple[str, ...]:
        """The masks, the bias, the terms and the statistics that change at each step."""
        return tuple(role for role in self.buffers if role not in self.spec.operands)
