"""Does arithmetic on one thread's own int32s, inside `inline_mgpu`, with no cost in tracing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir.dialects import arith

from cubek_jax._kernels.common.inline_ptx import integer


def _binary(operation: Callable[[Any, Any], Any]) -> Callable[["Word", "Word | int"], "Word"]:
    return lambda x, y: Word(operation(x.value, Word.of(y).value))


@dataclass(frozen=True)
class Word:
    """Holds a uint32. A Python int may stand on the right of an operator, or left of + and *."""

    value: Any

    @classmethod
    def of(cls, x: Any) -> "Word":
        """Wraps an int, or a scalar that `inline_mgpu` was given."""
        if isinstance(x, int):
            return cls(utils.c(x - (x >> 31 << 32), integer()))
        return x if isinstance(x, Word) else cls(x.registers.item())

    __add__ = __radd__ = _binary(arith.addi)
    __mul__ = __rmul__ = _binary(arith.muli)
    __and__ = _binary(arith.andi)
    __or__ = _binary(arith.ori)
    __xor__ = _binary(arith.xori)
    __floordiv__ = _binary(arith.divui)
    __mod__ = _binary(arith.remui)
