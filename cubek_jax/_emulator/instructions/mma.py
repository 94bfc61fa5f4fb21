"""With `mma.sync`, a warp computes a tile of 16 rows by 8 columns, all in registers."""

import functools
import re

import numpy as np

from cubek_jax._emulator.faults import require
from cubek_jax._emulator.instructions.factors import Widen, from_registers, widening
from cubek_jax._emulator.lanes import Lanes
from cubek_jax._emulator.language.decoding import Decoder, Effect, means
from cubek_jax._emulator.language.registers import TYPES, U32
from cubek_jax._emulator.machine import Warpgroup
from cubek_jax._emulator.settings import WARP, WARPGROUP, WARPS
from cubek_jax._emulator.sync.tensor_core import dot

_M, _N = 16, 8
_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "s4": 4, "u4": 4}
_BITS |= dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), 8)


@means("mma")
def _multiply(op: Decoder) -> Effect:
    op.ignore("sync", "aligned", "row", "col")
    shape = re.fullmatch(r"m16n8k(\d+)", op.modifiers.pop(0)) or op.refuse("its shape")
    depth, saturates, result = int(shape[1]), op.flag("satfinite"), op.type()
    a_type, b_type, addend = op.one_of(*_BITS), op.one_of(*_BITS), op.type()
    a, b = ([op.reader(name, U32) for name in op.parts(at)] for at in (1, 2))
    if {len(a) * 64, len(b) * 128} != {depth * _BITS[a_type], depth * _BITS[b_type]}:
        op.refuse("its shape")
    addend, result = (TYPES["f16x2"] if x.name == "f16" else x for x in (addend, result))
    c = [op.reader(name, addend) for name in op.parts(3)]
    slots = [op.target(name, result) for name in op.parts(0)]
    widen_a, widen_b = _widening(a_type), _widening(b_type)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        require(lanes.count == WARP * len(lanes.warps), "divergence: mma needs a whole warp")
        registers = group.registers
        left = from_registers([read(registers) for read in a], _M, widen_a)
        right = from_registers([read(registers) for read in b], _N, widen_b)
        total = dot(left.reshape(WARPS, _M, -1), right.reshape(WARPS, _N, -1))
        # Thread 32w + 4g + q holds rows g + 8h and columns 2q + c, in the order h, c.
        order = (1, 0, 2, 3, 4) if len(slots) == 2 else (1, 4, 0, 2, 3)
        total = total.reshape(WARPS, 2, 8, 4, 2).transpose(order).reshape(len(slots), -1)
        total = total + np.array([read(registers) for read in c])
        if not result.is_float:
            total = (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype(np.int64)
        for slot, value in zip(slots, total.astype(result.dtype), strict=True):
            registers[slot] = value if len(value) == WARPGROUP else value.view(np.uint32)
        if counts := group.grid.counts:
            counts.tensor_flops += 2 * _M * _N * depth * len(lanes.warps)

    return Effect(run, together=WARP)


def _widening(name: str) -> Widen:
    if _BITS[name] >= 8:
        return widening(TYPES[name], 1)
    return functools.partial(_nibbles, np.int8 if name == "s4" else np.uint8)


def _nibbles(dtype: type, data: np.ndarray) -> np.ndarray:
    pairs = np.stack([data << 4, data], -1).view(dtype) >> 4
    return pairs.reshape(*data.shape[:-1], -1).astype(np.float64)
