"""Widens fp8 with integer instructions, two elements at a time. Ampere has no conversion.

Its bits move to the wider type's places, and a multiplication corrects the exponent's bias.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from cubek_jax._backends.sm80.stages import Stages
from cubek_jax._backends.sm80.threads import SCALAR, Threads, int32, listed, run_giving
from cubek_jax._kernels.common import inline_ptx
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.replaceable import replaceable
from cubek_jax._kernels.common.words import Word

_BOTH = 0x10001  # Repeats a constant in the two halves of a word.
_SIGN, _MAGNITUDE = 0x8000 * _BOTH, 0x7F00 * _BOTH
# What carries into the sign's place from the magnitudes that are not finite.
_CARRIES = {"float8_e4m3fn": 0x0100 * _BOTH, "float8_e5m2": 0x0400 * _BOTH}
_SPREADS = 0x1404, 0x3424  # For `prmt`: two bytes of a word, each to the top of a half.
_PIECE, _LINE = 8, 16  # The elements that a thread takes at once, and the threads along a row.


@replaceable
def from_halves(halves: jax.Array, byte: int, narrow: Any, wide: Any, *, layout: Any) -> jax.Array:
    """The numbers in the low (0) or the high (1) `byte` of uint16s, of which a register has two."""

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(halves.shape, wide, layout=layout)
    )
    def run(_: Any, halves: Any) -> Any:
        registers = halves.registers.copy()
        for at, pair in enumerate(halves.registers.flat):
            word = Word(utils.bitcast(pair, int32())) * 256 ** (1 - byte)
            registers.flat[at] = _pair(word, narrow, wide)
        return mgpu.FragmentedArray(_registers=registers, _layout=halves.layout, _is_signed=None)

    return run(halves)


@replaceable
def widen_stage(threads: Threads, narrow: Stages, stage: Index, wide: Stages) -> None:
    """Into the first of `wide`, by the whole block."""
    (rows, columns), dtypes = narrow.shape, (narrow.smem.dtype, wide.smem.dtype)
    across, source, target = math.gcd(columns // _PIECE, _LINE), narrow.addressing, wide.addressing
    down = min(threads.count // across, rows)  # Spare threads repeat the others' work.

    @plgpu.inline_mgpu(arg_types=(narrow.ref_type, wide.ref_type, SCALAR))
    def run(_: Any, narrow: Any, wide: Any, stage: Any) -> None:
        thread = Word(utils.thread_idx())
        own = thread // across % down, thread % across * _PIECE
        steps = [(x, y) for x in range(0, rows, down) for y in range(0, columns, across * _PIECE)]
        pieces = []
        for step in steps:
            near, rest = source.address(source.start(narrow, stage), own, step)
            code = f"ld.shared.v2.b32 {listed(0, 2)}, [$2+{rest}];"
            pieces.append(run_giving([int32()] * 2, code, "=r,=r,r", near))
        for (row, column), words in zip(steps, pieces, strict=True):
            pairs = (_pair(_spread(x, how), *dtypes) for x in words for how in _SPREADS)
            near, rest = target.address(
                target.start(wide, 0), (own[0], own[1] * 2), (row, column * 2)
            )
            code = f"st.shared.v4.b32 [$0+{rest}], {listed(1, 4)};"
            inline_ptx.run(code, "r,r,r,r,r", near, *(utils.bitcast(x, int32()) for x in pairs))

    run(narrow.smem, wide.smem, jnp.asarray(stage, jnp.int32))


def _spread(word: Any, selector: int) -> Word:
    return Word(llvm.inline_asm(int32(), [word], f"prmt.b32 $0, $1, 0, {selector};", "=r,r"))


def _pair(word: Word, narrow: Any, wide: Any) -> Any:
    """From the high byte of each half."""
    narrow, wide = jnp.finfo(narrow), jnp.finfo(wide)
    step, magnitude = 2 ** (wide.nexp - narrow.nexp), word & _MAGNITUDE
    is_special = (magnitude + _CARRIES[narrow.dtype.name]) & _SIGN
    bits = (magnitude // step + is_special // step * (step - 1)) | word & _SIGN
    element = utils.dtype_to_ir_type(wide.dtype)
    kind, factor = ir.VectorType.get([2], element), 2.0 ** (narrow.minexp - wide.minexp)
    return arith.mulf(
        utils.bitcast(bits.value, kind), vector.broadcast(kind, utils.c(factor, element))
    )
