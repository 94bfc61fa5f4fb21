"""Instructions that Pallas has no function for."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from cubek_jax._compat import pallas
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.replaceable import replaceable

CONSTRAINTS = {16: "h", 32: "r", 64: "l"}  # By a register's bits.
_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA  # A truth table for `lop3`.


def store_where(
    gmem: Ref, values: jax.Array, offsets: jax.Array, keep: jax.Array, layout: Any
) -> None:
    """Stores each kept value so many elements after the first of `gmem`.

    A predicate on each store stands in for TMA's clipping. The elements that `layout` has in one
    register go as their first does, and need only the alignment of that register.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout))
    def store(_: Any, gmem: Any, values: Any, offsets: Any, keep: Any) -> None:
        places = _places(gmem, offsets, keep)
        for value, (pointer, is_kept) in zip(values.registers.flat, places, strict=True):
            bits = utils.bitwidth(value.type)
            word = utils.bitcast(value, ir.IntegerType.get_signless(bits))
            code = f"@$2 st.global.b{bits} [$0], $1;"
            run(code, f"l,{CONSTRAINTS[bits]},b", pointer, word, is_kept)

    store(gmem, values, offsets, keep)


def load_where(gmem: Ref, offsets: jax.Array, keep: jax.Array, layout: Any) -> jax.Array:
    """The reverse of `store_where`, for 32 or 64 bits a register. What is not kept is zero."""

    @plgpu.inline_mgpu(
        arg_types=(pallas.read_only_ref(), layout, layout),
        return_type=plgpu.ShapeDtypeStruct(offsets.shape, gmem.dtype, layout=layout),
    )
    def load(_: Any, gmem: Any, offsets: Any, keep: Any) -> Any:
        element = ir.MemRefType(gmem.type).element_type
        kind = ir.VectorType.get([offsets.layout.vector_length], element)
        bits = utils.bitwidth(kind)
        registers = offsets.registers.copy()
        for at, place in enumerate(_places(gmem, offsets, keep)):
            code = f"mov.b{bits} $0, 0; @$2 ld.global.b{bits} $0, [$1];"
            word = run(code, f"=&{CONSTRAINTS[bits]},l,b", *place, result_bits=bits)
            registers.flat[at] = utils.bitcast(word, kind)
        return mgpu.FragmentedArray(_registers=registers, _layout=offsets.layout, _is_signed=None)

    return load(gmem, offsets, keep)


def _places(gmem: Any, offsets: Any, keep: Any) -> Iterator[tuple[Any, Any]]:
    """For each register, a pointer and a predicate."""
    base, element = global_pointer(gmem), ir.MemRefType(gmem.type).element_type
    word = ir.IntegerType.get_signless(utils.bitwidth(element))
    for registers in zip(offsets.registers.flat, keep.registers.flat, strict=True):
        offset, is_kept = (vector.extract(x, [], [0]) for x in registers)
        yield utils.getelementptr(base, [offset], word), is_kept


def draw_ticket(counter: Ref, smem: Ref) -> None:
    """One thread adds one to a semaphore, and writes what it held before to `smem`.

    Whoever draws later sees all that this thread has seen.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: Any, smem: Any) -> None:
        with utils.single_thread(utils.ThreadSubset.WARPGROUP):
            code = "atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;"
            ticket = run(code, "=r,l", global_pointer(counter), result_bits=32)
            memref.store(ticket, smem, [])

    draw(counter, smem)


def uniform(x: jax.Array) -> jax.Array:
    """An int32 that all lanes agree on. ptxas then keeps what follows from it out of theirs."""
    splat = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(splat,),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=splat),
    )
    def from_first_lane(_: Any, x: Any) -> Any:
        code = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        word = run(code, "=r,r", x.registers.item(), result_bits=32)
        return mgpu.FragmentedArray.splat(word, (), is_signed=True)

    return from_first_lane(x)


@replaceable
def bit_field(words: jax.Array, shift: int, mask: int, flip: int, layout: Any) -> jax.Array:
    """`(words >> shift) & mask ^ flip` for uint16s, two to an instruction."""

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=layout),
    )
    def field(_: Any, words: Any) -> Any:
        registers, word = words.registers.copy(), ir.IntegerType.get_signless(32)
        code = f"lop3.b32 $0, $1, {mask * 0x10001}, {flip * 0x10001}, {_AND_THEN_XOR};"
        for at, pair in enumerate(words.registers.flat):
            shifted = arith.shrui(utils.bitcast(pair, word), utils.c(shift, word))
            registers.flat[at] = utils.bitcast(
                llvm.inline_asm(word, [shifted], code, "=r,r"), pair.type
            )
        return mgpu.FragmentedArray(_registers=registers, _layout=words.layout, _is_signed=False)

    assert mask << shift < 2**16, "the field would reach into the next word"
    return field(words)


def fence_global_proxies() -> None:
    """Orders this thread's accesses to device memory with its TMA copies, either way round."""
    plgpu.inline_mgpu()(lambda _: run("fence.proxy.async.global;", ""))()


def run(code: str, constraints: str, *operands: Any, result_bits: int = 0) -> Any:
    kind = ir.IntegerType.get_signless(result_bits) if result_bits else ir.Type.parse("!llvm.void")
    result = llvm.inline_asm(kind, list(operands), code, constraints, has_side_effects=True)
    return result if result_bits else None


def global_pointer(gmem: Any) -> Any:
    return llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), utils.memref_ptr(gmem))
