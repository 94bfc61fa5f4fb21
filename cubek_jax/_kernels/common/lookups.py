"""Loads into a wgmma's layout from places that differ for each element. Pallas has none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from cubek_jax._compat import pallas
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.replaceable import replaceable

_TILE = plgpu.Layout.WGMMA
_TILE_ROWS = 64
_CORE = 8  # A thread has two neighbours in one row of each square of this side.


@replaceable
def gather(table: Ref, positions: jax.Array) -> jax.Array:
    """`table[positions]`, one load an element. Nothing checks the positions."""

    def loads(pointer: Any, element: Any, positions: np.ndarray) -> Callable[..., Any]:
        def load(at: tuple[int, ...], lane: int) -> Any:
            position = vector.extract(positions[at], [], [lane])
            return llvm.load(element, utils.getelementptr(pointer, [position], element))

        return load

    return _loaded(table, positions, loads)


def toeplitz(smem: Ref, corner: Index, sign: int, shape: tuple[int, int]) -> jax.Array:
    """Loads `smem.ravel()[corner + sign * (column - row)]`."""
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, x, layout=_TILE) for x in (0, 1))
    return along_diagonals(smem, corner + sign * (column - row), sign)


@replaceable
def along_diagonals(smem: Ref, positions: jax.Array, sign: int) -> jax.Array:
    """A thread's two rows share all but two diagonals, so an element takes half a load."""
    shape = positions.shape

    def loads(pointer: Any, element: Any, positions: np.ndarray) -> Callable[..., Any]:
        first = utils.getelementptr(pointer, [vector.extract(positions.flat[0], [], [0])], element)

        @functools.cache
        def diagonal(number: int) -> Any:
            return llvm.load(element, utils.getelementptr(first, [sign * number], element))

        def load(at: tuple[int, ...], lane: int) -> Any:
            tile, within = divmod(int(np.ravel_multi_index(at, positions.shape)), shape[1] // 4)
            across, down = divmod(within, 2)
            return diagonal((across - down) * _CORE + lane - tile * _TILE_ROWS)

        return load

    return _loaded(smem, positions, loads)


def _loaded(ref: Ref, positions: jax.Array, loads: Callable[..., Any]) -> jax.Array:
    """`loads(pointer, element type, registers)` gives what loads one lane of one register."""

    @plgpu.inline_mgpu(
        arg_types=(pallas.read_only_ref(), _TILE),
        return_type=plgpu.ShapeDtypeStruct(positions.shape, ref.dtype, layout=_TILE),
    )
    def run(_: Any, memory: Any, positions: Any) -> Any:
        element, registers = ir.MemRefType(memory.type).element_type, positions.registers.copy()
        load, pair = (
            loads(utils.memref_ptr(memory), element, positions.registers),
            ir.VectorType.get([2], element),
        )
        for at in np.ndindex(registers.shape):
            registers[at] = vector.from_elements(pair, [load(at, 0), load(at, 1)])
        is_signed = True if ref.dtype == jnp.int32 else None
        return mgpu.FragmentedArray(
            _registers=registers, _layout=positions.layout, _is_signed=is_signed
        )

    return run(ref, positions)
