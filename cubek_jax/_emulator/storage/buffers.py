"""This module puts a kernel's operands and results in emulated global memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from cubek_jax._emulator.storage import addresses
from cubek_jax._emulator.storage.memory import Memory, padded, unwritten
from cubek_jax._emulator.storage.races import GlobalShadow


def allocate(
    operands: Sequence[np.ndarray], results: Sequence[Any], aliases: Mapping[int, int]
) -> list[Memory]:
    """An operand may only be read, unless it shares its bytes, and their shadow, with a result."""
    buffers = []
    for number, array in enumerate(operands):
        given = _bytes(array)
        if number in aliases or len(given) != padded(len(given)):
            data = unwritten(len(given))
            data[: len(given)] = given
        else:
            data = given.view()
        data.flags.writeable = number in aliases
        shadow = GlobalShadow(len(data)) if number in aliases else None
        name = f"operand {number} ({array.dtype}{list(array.shape)})"
        buffers.append(Memory(name, addresses.of_buffer(number), len(given), data, shadow))
    sources = {result: buffers[operand] for operand, result in aliases.items()}
    for number, like in enumerate(results):
        nbytes = -(-math.prod(like.shape) * _bits(like.dtype) // 8)
        source = sources.get(number)
        data = source.data if source else unwritten(nbytes)
        own = source.shadow if source else GlobalShadow(len(data))
        name = f"result {number} ({like.dtype}{list(like.shape)})"
        buffers.append(Memory(name, addresses.of_buffer(len(buffers)), nbytes, data, own))
    return buffers


def _bits(dtype: np.dtype) -> int:
    """NumPy gives an int4 a byte of its own, and XLA packs it."""
    if dtype.itemsize > 1 or dtype.kind in "biu":
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


def _bytes(array: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := _bits(array.dtype)) >= 8:
        return data
    return np.packbits(np.unpackbits(data[:, None], 1, bits, "little"), bitorder="little")


def as_array(memory: Memory, like: Any) -> np.ndarray:
    data = memory.data[: memory.nbytes]
    if (bits := _bits(like.dtype)) < 8:
        each = np.unpackbits(data, count=bits * math.prod(like.shape), bitorder="little")
        data = np.packbits(each.reshape(-1, bits), 1, "little")
    return data.view(like.dtype).reshape(like.shape)
