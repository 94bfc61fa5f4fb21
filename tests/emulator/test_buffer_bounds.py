"""An access that leaves its shared buffer is reported in our kernels, though it races with none."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import cubek_jax as ck
from cubek_jax._arch import H100, Buffer
from cubek_jax._backends.sm90 import tma
from cubek_jax._compat import pallas
from cubek_jax._emulator.kernel import Kernel
from cubek_jax._emulator.language import ptx
from cubek_jax._runtime.execution import emulation
from cubek_jax._runtime.execution.executors import Emulate
from emulator.test_pallas_kernels import kernel
from support import F16, F32, assert_close, like, normal, wide

pytestmark = pytest.mark.compiles

ACCESSES = "cp.async.bulk", "ld.shared|ldmatrix", "st.shared|stmatrix", "wgmma", "cp.async.bulk"


def staged(stages, x, out, copy, first, second, barrier):
    """Each of `ACCESSES` takes its stage of `first` from `stages`. `second` lies right after it."""

    def multiply(accumulator):
        plgpu.wgmma(accumulator, first.at[stages[3]], second)
        return accumulator[...]

    for buffer in second, first.at[stages[0]]:
        plgpu.copy_gmem_to_smem(x, buffer, barrier)
        plgpu.barrier_wait(barrier)
    tile = plgpu.load(first.at[stages[1]], layout=plgpu.Layout.WGMMA)
    plgpu.commit_smem()
    first[stages[2]] = tile
    plgpu.commit_smem()
    pallas.store(out, pl.run_scoped(multiply, plgpu.ACC((64, 64), F32)))
    plgpu.copy_smem_to_gmem(first.at[stages[4]], copy)
    plgpu.wait_smem_to_gmem(0)


@pytest.fixture(scope="module")
def run():
    buffers = (tma.allocate(Buffer((*stages, 64, 64), "float16", 128)) for stages in ([2], []))
    results = like(64, 64, dtype=F32), like(64, 64, dtype=F16)
    call = jax.jit(kernel(staged, results, *buffers, plgpu.Barrier()))

    def as_ours(*arrays):
        with Emulate().emulating(H100, is_strict=True), emulation.plain_faults():
            return jax.block_until_ready(call(*arrays))

    return as_ours


def test_the_last_stage_is_in_bounds(run):
    x = normal(64, 64, dtype=F16)
    product, copy = run(np.ones(5, np.int32), x)
    assert_close(product, wide(x) @ wide(x))
    np.testing.assert_array_equal(copy, x)


@pytest.mark.parametrize("number", range(len(ACCESSES)))
def test_one_stage_too_far(run, number):
    report = f"(?s)out-of-bounds.* outside the buffer at bytes 0 to 16383.*({ACCESSES[number]})"
    with pytest.raises(jax.errors.JaxRuntimeError, match=report):
        run(1 + np.int32(np.arange(5) == number), normal(64, 64, dtype=F16))


@pytest.mark.parametrize("device", ["h100", "a100"])
def test_every_shared_access_of_our_kernels_has_bounds(device, monkeypatch):
    """One that lost them, as a new JAX might cause, would pass unchecked."""
    instructions = []

    def spy(text, *arguments):
        instructions.extend(ptx.parse(text).instructions)
        return Kernel(text, *arguments)

    monkeypatch.setattr(emulation, "_kernels", {})
    monkeypatch.setattr(emulation.kernel, "Kernel", spy)
    attend = functools.partial(ck.dot_product_attention, is_causal=True)
    with ck.implementation("emulate", device=device):
        jax.jit(lambda x: jnp.sum(attend(x, x, x))).lower(like(1, 128, 1, 64))
    pattern = r"(ld|st)(matrix|\.shared)|cp\..*shared|wgmma\.mma"
    accesses = [x for x in instructions if re.match(pattern, x.opcode)]
    assert accesses
    assert all(x.buffers for x in accesses)
