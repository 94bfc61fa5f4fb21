"""`cp.async`'s rules, and instructions that a GPU lacks, each planted in a few lines of PTX."""

import numpy as np
import pytest

from cubek_jax._emulator.faults import KernelFaultError
from emulator.ptx_support import run

# Each thread copies 16 bytes, and reads a word that another warp copied.
START = "mad.lo.u32 %r2, %t, 16, %smem; mad.wide.u32 %d1, %t, 16, %x;"
COPY = "cp.async.cg.shared.global [%r2], [%d1], 16;"
LATER = "cp.async.cg.shared.global [%r2+2048], [%d1+2048], 16;"
COMMIT = "cp.async.commit_group;"
READ = "ld.shared.b32 %r1, [%own_smem]; st.global.b32 [%own_out], %r1;"
TWO_GROUPS = (
    f"{START} {COPY} {COMMIT} {LATER} {COMMIT} cp.async.wait_group 1; bar.sync 0; {READ}"
    f"bar.sync 1; {COPY} cp.async.wait_all;"
)
FAULTS = {
    "a wait that leaves too many": ("wait_group 1", "wait_group 2", "race"),
    "no commit": (f"{COPY} {COMMIT}", COPY, "race"),
    "a wait with no barrier": ("bar.sync 0;", "", "race"),
    "a refill before the reads are done": ("bar.sync 1;", "", "race"),
    "a misaligned source": ("[%d1+2048]", "[%d1+8]", "misaligned"),
    "a misaligned target": ("[%r2+2048]", "[%r2+2052]", "misaligned"),
    "a source past the array": ("[%d1+2048]", "[%d1+2064]", "out-of-bounds"),
    "a copy in flight at the end": ("cp.async.wait_all;", "", "cp.async|wait"),
}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported_and_its_twin_passes(name, seed):
    old, new, report = FAULTS[name]
    np.testing.assert_array_equal(run(TWO_GROUPS, seed=seed, version=(8, 0))[:128], np.arange(128))
    with pytest.raises(KernelFaultError, match=f"kernel planted: .*({report})"):
        run(TWO_GROUPS.replace(old, new, 1), seed=seed, version=(8, 0))


def test_a_short_source_is_filled_with_zeros_and_an_ignored_one_is_not_read():
    body = f"""{START} setp.ge.u32 %p1, %t, 16; @%p1 add.s64 %d1, %d1, 99999;
    cp.async.cg.shared.global [%r2], [%d1], 16, %p1;
    @%first cp.async.ca.shared.global [%smem+4096], [%x+16], 16, 6;
    cp.async.wait_all; bar.sync 0; {READ}
    @%first ld.shared.v4.b32 {{%r4, %r5, %r6, %r7}}, [%smem+4096];
    @%first st.global.v4.b32 [%out+512], {{%r4, %r5, %r6, %r7}};"""
    x = np.arange(1024, dtype=np.uint32) + 0x70000
    want = [*x[:64], *[0] * 64, x[4], 5, 0, 0]
    np.testing.assert_array_equal(run(body, x, version=(8, 0))[:132], want)


@pytest.mark.parametrize(
    ("instruction", "having", "lacking"),
    [
        ("fence.proxy.async.shared::cta;", (9, 0), (8, 9)),
        ("elect.sync _|%p1, -1;", (12, 0), (8, 0)),
        ("cvt.rn.satfinite.e4m3x2.f32 %h1, %t, %t;", (8, 9), (8, 6)),
        ("add.rn.bf16x2 %r1, %t, %t;", (9, 0), (8, 0)),
        ("fma.rn.f32.f16 %r1, %h1, %h1, %t;", (10, 0), (9, 0)),
        ("wgmma.fence.sync.aligned;", (9, 0), (8, 0)),
        ("wgmma.fence.sync.aligned;", (9, 0), (10, 0)),
        ("wgmma.fence.sync.aligned;", (9, 0), (12, 0)),
    ],
)
def test_an_instruction_that_the_gpu_lacks(instruction, having, lacking):
    run(instruction, version=having)
    with pytest.raises(KernelFaultError, match=f"sm_{lacking[0]}{lacking[1]} lacks"):
        run(instruction, version=lacking)


def test_mma_needs_its_whole_warp():
    mma = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r1, %r2, %r3, %r4}, {%t, %t}, {%t}, "
    mma += "{%t, %t, %t, %t};"
    run(mma, version=(8, 0))
    with pytest.raises(KernelFaultError, match=r"divergence|deadlock"):
        run(f"setp.lt.u32 %p1, %t, 16; @%p1 {mma}", version=(8, 0))
