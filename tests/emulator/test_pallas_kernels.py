"""Small Pallas kernels through the real compiler: each planted fault beside its clean twin."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import cubek_jax as ck
from cubek_jax._arch import Buffer
from cubek_jax._backends.sm90 import tma
from cubek_jax._compat import pallas
from support import F16, F32, assert_close, like, normal, wide

pytestmark = pytest.mark.compiles

ROW = plgpu.SMEM((128,), F32)
TILE = tma.allocate(Buffer((64, 64), "float16", 128))
VECTOR = plgpu.Layout.WG_STRIDED((128,), 1)


def kernel(body, out, *scratch, **mesh):
    params = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
    )
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        compiler_params=params,
        kernel_name="mine",
        **mesh,
    )


def doubled(fault):
    def body(x, out, smem, barrier):
        plgpu.copy_gmem_to_smem(x, smem, barrier)
        if fault != "no wait for the load":
            plgpu.barrier_wait(barrier)
        if fault == "a second wait":
            plgpu.barrier_wait(barrier)
        smem[...] *= 2
        if fault != "no commit_smem":
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out)
        if fault == "a write during the store":
            smem[...] = jnp.zeros(128, F32)
        plgpu.wait_smem_to_gmem(0)

    x = normal(128, dtype=F32)
    return kernel(body, like(128, dtype=F32), ROW, plgpu.Barrier()), (x,), 2 * wide(x)


def squared(fault):
    def body(x, out, smem, barrier):
        def multiply(accumulator):
            plgpu.wgmma(accumulator, smem, smem)
            if fault == "a refill during the wgmma":
                plgpu.copy_gmem_to_smem(x, smem, barrier)
                plgpu.barrier_wait(barrier)
            is_early = fault == "no wait for the wgmma"
            return plgpu.wgmma_accumulator_load(accumulator, wait_n=None if is_early else 0)

        plgpu.copy_gmem_to_smem(x, smem, barrier)
        plgpu.barrier_wait(barrier)
        pallas.store(out, pl.run_scoped(multiply, plgpu.ACC((64, 64), F32)))

    x = normal(64, 64, dtype=F16)
    return kernel(body, like(64, 64, dtype=F32), TILE, plgpu.Barrier()), (x,), wide(x) @ wide(x)


def sliced(fault):
    def body(x, start, out):
        window = x.at[:, pl.ds(start[0], 8)]
        pallas.store(out, plgpu.load(window, layout=plgpu.Layout.WGMMA, optimized=False))

    x, start = normal(64, 16, dtype=F32), {"an odd start": 1, "a late start": 10}.get(fault, 8)
    return kernel(body, like(64, 8, dtype=F32)), (x, np.int32([start])), wide(x[:, 8:])


def handed_over(fault):
    def body(x, out, smem, barrier):
        def producer():
            plgpu.set_max_registers(40, action="decrease")
            smem[...] = plgpu.load(x, layout=VECTOR, optimized=False)
            plgpu.barrier_arrive(barrier)

        def consumer():
            plgpu.set_max_registers(
                240 if fault == "too many registers" else 232, action="increase"
            )
            if fault != "no wait for the producer":
                plgpu.barrier_wait(barrier)
            out[...] = smem[...]

        lax.cond(lax.axis_index("group") == 2, producer, consumer)

    x = normal(128, dtype=F32)
    call = kernel(
        body, like(128, dtype=F32), ROW, plgpu.Barrier(), num_threads=3, thread_name="group"
    )
    return call, (x,), wide(x)


def counted(fault):
    def body(x, out):
        out[0] = lax.while_loop(lambda n: n != 100, lambda n: n + 2, x[0])

    return kernel(body, like(1, dtype=F32)), (F32([0.5 if fault else 0]),), [100.0]


def summed_in_order(fault, blocks=3):
    """The first block stores its row, and each other adds its own once the one before it has."""

    def body(x, out, smem):
        block, turn = lax.axis_index("block"), pl.get_global(plgpu.SemaphoreType.REGULAR)
        smem[...] = plgpu.load(x.at[block], layout=VECTOR, optimized=False)
        plgpu.commit_smem()
        if fault != "no wait for the turn":
            place = blocks - 1 - block if fault == "the last block first" else block
            pl.semaphore_wait(turn, place, decrement=False)
        pl.when(block == 0)(lambda: plgpu.copy_smem_to_gmem(smem, out))
        pl.when(block > 0)(lambda: plgpu.copy_smem_to_gmem(smem, out, reduction_op="add"))
        plgpu.wait_smem_to_gmem(0, wait_read_only=fault == "no wait for the write")
        pl.semaphore_signal(turn)

    def padded(x, out, smem, _):  # With so much shared memory, an SM holds one block.
        body(x, out, smem)

    x, ballast = normal(blocks, 128, dtype=F32), plgpu.SMEM((30_000,), F32)
    call = kernel(padded, like(128, dtype=F32), ROW, ballast, grid=(blocks,), grid_names=("block",))
    return call, (x,), wide(x).sum(0)


FAULTS = [
    (doubled, "no wait for the load", "race with work in flight: .*cp.async.bulk"),
    (doubled, "a second wait", "deadlock.*wait for phase 1 of the mbarrier"),
    (doubled, "no commit_smem", "missing proxy fence"),
    (doubled, "a write during the store", "race with work in flight: .*cp.async.bulk"),
    (squared, "a refill during the wgmma", "race with work in flight: `wgmma"),
    (squared, "no wait for the wgmma", "register in flight"),
    (sliced, "an odd start", r"misaligned access: 8 bytes at byte 4 of operand 0 \(float32"),
    (sliced, "a late start", "out-of-bounds access.*thread 127"),
    (handed_over, "no wait for the producer", "race: warp"),
    (handed_over, "too many registers", "registers that the block lacks"),
    (counted, "a count that is never reached", "never ends"),
    (summed_in_order, "no wait for the turn", "race"),
    (summed_in_order, "no wait for the write", "race with work in flight"),
    (
        functools.partial(summed_in_order, blocks=133),
        "the last block first",
        "1 clusters cannot start",
    ),
]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("make", dict.fromkeys(make for make, *_ in FAULTS[:-1]))
def test_a_clean_kernel(make, seed):
    call, operands, want = make(None)
    assert_close(ck.testing.emulate(call, *operands, seed=seed), want)


@pytest.mark.parametrize(("make", "fault", "report"), FAULTS, ids=[each[1] for each in FAULTS])
def test_a_planted_fault(make, fault, report):
    call, operands, _ = make(fault)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s)^kernel mine: .*{report}"):
        ck.testing.emulate(call, *operands, max_instructions=50_000)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_of_a_cluster_read_each_others_shared_memory(seed):
    def body(x, out, smem, barrier):
        rank = lax.axis_index("pair")
        smem[...] = x[rank]
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        out[rank] = plgpu.cluster_ref(smem, {"pair": 1 - rank})[...]
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    x, scratch = normal(2, 128, dtype=F32), [ROW, plgpu.ClusterBarrier(collective_axes=("pair",))]
    swap = plgpu.kernel(
        body,
        out_type=like(2, 128, dtype=F32),
        scratch_types=scratch,
        cluster=(2,),
        cluster_names=("pair",),
    )
    np.testing.assert_array_equal(ck.testing.emulate(swap, x, seed=seed), x[::-1])


def test_int4_is_packed_as_xla_packs_it():
    def body(x, out):
        layout = plgpu.Layout.WG_STRIDED((1024,), 8)
        out[...] = plgpu.load(x, layout=layout, optimized=False).astype(out.dtype)

    x = np.random.default_rng(0).integers(-8, 8, 1024).astype(jnp.int4)
    np.testing.assert_array_equal(wide(ck.testing.emulate(kernel(body, like(1024)), x)), wide(x))


def test_what_a_kernel_leaves_unwritten_is_nan():
    def body(out, smem):
        out[0] = smem[...]

    assert np.isnan(ck.testing.emulate(kernel(body, like(2, 128, dtype=F32), ROW))).all()


def test_tf32_drops_its_low_bits():
    def body(a, b, out, a_smem, b_smem, barrier):
        def multiply(accumulator):
            plgpu.wgmma(accumulator, a_smem, b_smem.T)
            return accumulator[...]

        plgpu.copy_gmem_to_smem(a, a_smem, barrier)
        plgpu.copy_gmem_to_smem(b, b_smem, barrier)
        plgpu.barrier_wait(barrier)
        pallas.store(out, pl.run_scoped(multiply, plgpu.ACC((64, 64), F32)))

    tile = tma.allocate(Buffer((64, 64), "float32", 128))
    call = kernel(body, like(64, 64, dtype=F32), tile, tile, plgpu.Barrier(num_arrivals=2))
    a = np.full((64, 64), 1 + 2**-10 + 2**-11 + 2**-12, np.float32)
    got = ck.testing.emulate(call, a, np.eye(64, dtype=np.float32))
    np.testing.assert_array_equal(got, 1 + 2**-10)


def test_subnormals_are_kept_although_xla_flushes_them_on_its_threads():
    x = np.full(128, 2**-126, np.float32)
    got = ck.testing.emulate(jax.jit(lambda x: ck.scale_and_mask(x, 0.25)), x)
    np.testing.assert_array_equal(np.asarray(got).view(np.uint32), 2**21)


FUNCTIONS = {
    "float32": [
        lambda np, x: np.exp(x),
        lambda np, x: np.log(abs(x)),
        lambda np, x: np.tanh(x),
        lambda np, x: np.sin(x * 64),
        lambda np, x: np.sqrt(abs(x)) / x,
        lambda np, x: (x * 4).astype("int32").astype(x.dtype),
    ],
    "int32": [
        lambda np, x: x // 7 + x % 5,
        lambda np, x: (x >> 3) ^ (x << 9),
        lambda np, x: x.astype("int8").astype(x.dtype) * np.clip(x, -9, 9),
    ],
}


@pytest.mark.parametrize("dtype", FUNCTIONS)
def test_the_math_library_and_integer_arithmetic(dtype):
    """Their expansions use rounding modes and bit tricks, and are right only if those are."""

    def body(x, out):
        values = plgpu.load(x, layout=VECTOR, optimized=False)
        for row, function in enumerate(FUNCTIONS[dtype]):
            out[row] = function(jnp, values)

    x = (normal(128, dtype=F32) * (3 if dtype == "float32" else 1e6)).astype(dtype)
    got = ck.testing.emulate(kernel(body, like(len(FUNCTIONS[dtype]), 128, dtype=dtype)), x)
    exact = wide(x) if dtype == "float32" else x
    want = [function(np, exact) for function in FUNCTIONS[dtype]]
    np.testing.assert_allclose(got, want, rtol=4e-7 if dtype == "float32" else 0)
