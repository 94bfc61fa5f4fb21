"""Copies tiles between device memory and shared memory, with a piece for each thread.

`cp.async` checks no bounds, so each piece that may lie outside its array has a predicate. Mosaic's
own copy has none, and loses a window's stride. So these are inline PTX.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from cubek_jax._arch import VECTOR_BYTES, WARPGROUP_THREADS, mosaic
from cubek_jax._backends.sm80.stages import Stages
from cubek_jax._backends.sm80.threads import Threads, thread_index
from cubek_jax._backends.sm80.windows import Window, all_of
from cubek_jax._compat import pallas
from cubek_jax._kernels.common.indexing import Index, divide
from cubek_jax._kernels.common.inline_ptx import (
    SCALAR,
    global_pointer,
    inline,
    integer,
    listed,
    run,
)
from cubek_jax._kernels.common.replaceable import replaceable
from cubek_jax._kernels.common.words import Word

_LINE_BYTES = 128
_MAX_IMMEDIATE = 2**23  # An instruction holds a smaller offset itself.


class _Piece(NamedTuple):
    """Describes one piece that a thread copies, by its offset from the thread's first piece."""

    down: int
    across: int
    is_inside: Any  # This says whether it lies in the array. None means always.
    exists: Any  # This says whether it lies in the tile. None means always.


@replaceable
def load(threads: Threads, window: Window, stages: Stages, stage: Index, when: Any = None) -> None:
    """Starts the whole block's `cp.async` of `window` into a stage, unless `when` is false."""
    _move(_copy_in, window, stages, stage, threads.count, VECTOR_BYTES, when)


def rows_of_thread(threads: Threads, stages: Stages) -> list[Index]:
    """Lists the rows of a stage of which this thread loads pieces. The last may not exist."""
    (row, _), (step, _) = _own_pieces(stages, threads.count, VECTOR_BYTES)
    return [row + down for down in range(0, stages.shape[0], step)]


def load_rows(
    threads: Threads,
    window: Window,
    sources: Sequence[Index],
    stages: Stages,
    stage: Index,
    when: Any = None,
) -> None:
    """Works like `load`, but fills each of `rows_of_thread` from a matrix's row in `sources`.

    A negative source gives zeros. Only the window's columns count.
    """
    own, steps = _own_pieces(stages, threads.count, VECTOR_BYTES)
    window = window._replace(row_axis=None, rows=(None, None))
    rows = itertools.groupby(_pieces(window, stages.shape, own, steps), lambda x: x.down)
    for source, (_, row) in zip(sources, rows, strict=True):
        pieces = [
            x._replace(is_inside=all_of(x.is_inside, source >= 0), exists=all_of(x.exists, when))
            for x in row
        ]
        scalars = [stage, *own, source, window.corner[-1] + own[1]]
        _emit(_copy_in, window, stages, VECTOR_BYTES, pieces, scalars, is_gathered=True)


@replaceable
def store(stages: Stages, stage: Index, window: Window) -> None:
    """Copies a stage to `window` with one warpgroup, in the widest pieces that the rows allow."""
    sides = window.gmem.shape[-1], stages.shape[1]
    size = math.gcd(VECTOR_BYTES, *(x * stages.itemsize for x in sides))
    _move(_copy_out, window, stages, stage, WARPGROUP_THREADS, size, None)


def _move(
    emit: Callable[..., None],
    window: Window,
    stages: Stages,
    stage: Index,
    threads: int,
    size: int,
    when: Any,
) -> None:
    """Copies a tile in pieces of `size` bytes."""
    assert window.gmem.shape[-1] * stages.itemsize % size == 0, "rows would be misaligned"
    (row, column), steps = _own_pieces(stages, threads, size)
    pieces = list(_pieces(window, stages.shape, (row, column), steps))
    pieces = [x._replace(exists=all_of(x.exists, when)) for x in pieces]
    # One pointer serves every row, unless they are gathered.
    for first, group in itertools.groupby(pieces, lambda x: x.down if window.gather else 0):
        indices = window.indices(row + first, column) if window.gather else window.corner
        scalars = [stage, row, column, *indices]
        _emit(emit, window, stages, size, list(group), scalars, is_gathered=bool(window.gather))


def _own_pieces(stages: Stages, threads: int, size: int) -> tuple[Any, tuple[int, int]]:
    """Returns the row and column of a thread's first piece, and the steps to its others.

    Adjacent threads take their pieces along a row first.
    """
    (rows, columns), width = stages.shape, size // stages.itemsize
    assert columns % width == 0, "rows would be misaligned"
    across = math.gcd(columns // width, _LINE_BYTES // size, threads // mosaic.SWIZZLE_ROWS)
    while columns // width % (2 * across) == 0 and threads // (2 * across) >= rows:
        across *= 2
    row, column = divide(thread_index() & (threads - 1), across)
    return (row, column * width), (threads // across, across * width)


def _pieces(
    window: Window, shape: tuple[int, int], own: tuple[Index, Index], steps: tuple[int, int]
) -> Iterator[_Piece]:
    """Lists a thread's pieces. Each predicate compares a constant with what the thread has left."""
    (row, column), (low, high, end) = own, window.bounds
    low, high, end = (
        x if x is None else x - y for x, y in ((low, row), (high, row), (end, column))
    )
    for down in range(0, shape[0], steps[0]):
        has_row = all_of(low if low is None else low <= down, high if high is None else high > down)
        exists = row < shape[0] - down if down + steps[0] > shape[0] else None
        for across in range(0, shape[1], steps[1]):
            yield _Piece(
                down, across, all_of(has_row, end if end is None else end > across), exists
            )


def _emit(
    emit: Callable[..., None],
    window: Window,
    stages: Stages,
    size: int,
    pieces: Sequence[_Piece],
    scalars: Sequence[Index],
    *,
    is_gathered: bool,
) -> None:
    addressing, itemsize, row_axis = stages.addressing, stages.itemsize, window.row_axis
    steps = [(x.down, x.across) for x in pieces]
    arguments = [jnp.asarray(x, jnp.int32) for x in scalars], [x[2:] for x in pieces]
    types = jax.tree.map(lambda _: SCALAR, arguments)
    gmem_type = pallas.read_only_ref() if emit is _copy_in else plgpu.RefType()

    @inline(gmem_type, stages.ref_type, *types)
    def copy(gmem: Any, smem: Any, scalars: Any, conditions: Any) -> None:
        stage, row, column, *indices = map(Word.of, scalars)
        strides = [x * itemsize for x in ir.MemRefType(gmem.type).get_strides_and_offset()[0]]
        pointer, start = _pointer(gmem, indices, strides), addressing.start(smem, stage)
        if not is_gathered:
            pointer = _own(pointer, row, strides[row_axis or 0], column * itemsize, addressing.rows)
        for (down, across), predicates in zip(steps, conditions, strict=True):
            shared = addressing.address(start, (row, column * itemsize), (down, across * itemsize))
            far = (down - pieces[0].down) * strides[row_axis or 0] + across * itemsize
            base = pointer
            if far >= _MAX_IMMEDIATE:
                base, far = arith.addi(pointer, utils.c(far, pointer.type)), 0
            is_inside, exists = (_predicate(x) for x in predicates)
            emit(size, shared, (base, far), is_inside, exists)

    copy(window.gmem, stages.smem, *arguments)


def _pointer(gmem: Any, indices: Sequence[Word], strides: Sequence[int]) -> Any:
    terms = (_wide_product(*pair) for pair in zip(indices, strides, strict=True))
    return functools.reduce(arith.addi, terms, llvm.ptrtoint(integer(64), global_pointer(gmem)))


def _wide_product(index: Word, stride: int) -> Any:
    return arith.muli(arith.extui(integer(64), index.value), utils.c(stride, integer(64)))


def _own(corner: Any, row: Word, stride: int, byte: Word, rows: int) -> Any:
    """Adds a thread's offset to the uniform `corner` in PTX. LLVM would keep the sum live."""
    if rows * stride < 2**32:
        row, stride = row * stride + byte, 1
    else:
        corner = arith.addi(corner, arith.extui(corner.type, byte.value))
    if stride >= 2**32:
        return arith.addi(corner, _wide_product(row, stride))
    return run(f"mad.wide.u32 $0, $1, {stride}, $2;", row.value, corner, gives="l")[0]


def _predicate(condition: Any) -> Any:
    return utils.c(1, integer(1)) if condition is None else condition.registers.item()


def _copy_in(size: int, shared: Any, device: Any, is_inside: Any, exists: Any) -> None:
    code = f"@$3 cp.async.cg.shared.global.L2::128B [$0+{shared[1]}], [$1+{device[1]}], {size}, $2;"
    is_outside = arith.xori(is_inside, _predicate(None))
    run(code, shared[0], device[0], is_outside, exists)


def _copy_out(size: int, shared: Any, device: Any, is_inside: Any, exists: Any) -> None:
    count = max(size // 4, 1)
    kind = f"b{8 * size}" if size <= 4 else f"v{count}.b32"
    code = f"@${count + 1} ld.shared.{kind} {listed(0, count)}, [${count}+{shared[1]}];"
    words = run(code, shared[0], exists, gives="h" if size < 4 else "r" * count)
    code = f"@$1 st.global.{kind} [$0+{device[1]}], {listed(2, count)};"
    run(code, device[0], arith.andi(is_inside, exists), *words)
