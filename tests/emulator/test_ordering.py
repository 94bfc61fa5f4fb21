"""Scopes, and the lanes of one warp. Each fault is planted in a few lines of PTX that pass."""

import numpy as np
import pytest

from cubek_jax._emulator.faults import KernelFaultError
from emulator.ptx_support import run
from emulator.test_ptx_faults import (
    CLUSTER_SYNC,
    EXPECT,
    FENCE,
    HANDOVER,
    IN,
    INIT,
    PAIR,
    PAIRED,
    READ,
    REMOTE,
    STORE,
    TMA,
    TO,
    TWO,
    WRITE,
    wait,
)

SCOPE = "at a scope that holds both blocks"
IN_CLUSTER = HANDOVER.replace(".gpu", ".cluster")
FENCED = HANDOVER.replace("@%first st.release", "@%first fence.acq_rel.gpu; @%first st.relaxed")
FENCED = FENCED.replace("ld.acquire", "ld.relaxed").replace("D:", "fence.acquire.gpu; D:")
COUNTER = "@%first red.gpu.global.add.u32 [%out+4000], 1; st.global.b32 [%own_out], %t;"
RELAXED_ARRIVAL = REMOTE.replace(
    "barrier.cluster.arrive;", "fence.acq_rel.cluster; barrier.cluster.arrive.relaxed;"
)
# Block 1 writes block 0's shared memory, and arrives on its mbarrier.
ARRIVAL = f"""
{INIT} {CLUSTER_SYNC} mov.u32 %r2, %cluster_ctarank; setp.eq.b32 %p2, %r2, 0; @%p2 bra R;
mapa.shared::cluster.u32 %r3, %own_smem, 0; mapa.shared::cluster.u32 %r4, %bar, 0;
st.shared::cluster.b32 [%r3], %t; bar.sync 0;
@%first mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r4]; ret;
R: {wait(0).replace("parity", "parity.acquire.cluster")} {READ}
"""
STRICT = PAIRED | {"is_strict": True}

SYNC = "bar.warp.sync -1;"
NEIGHBOUR = (
    "xor.b32 %r2, %own_smem, 4; ld.shared.b32 %r1, [%r2]; xor.b32 %r1, %r1, 1;"
    "st.global.b32 [%own_out], %r1;"
)
SWAP = f"{WRITE} {SYNC} {NEIGHBOUR}"
SWAP_IN_GLOBAL = (
    f"st.global.b32 [%own_out+512], %t; {SYNC} xor.b64 %d1, %own_out, 4;"
    "ld.global.b32 %r1, [%d1+512]; xor.b32 %r1, %r1, 1; st.global.b32 [%own_out], %r1;"
)
# The halves of each warp meet apart.
HALVES = SWAP.replace(
    SYNC,
    "and.b32 %r3, %t, 16; shl.b32 %r3, 65535, %r3; bar.warp.sync %r3;",
)
LEADER = "and.b32 %r3, %t, 31; setp.eq.b32 %p4, %r3, 0;"
# One lane of each of the second warpgroup's warps arrives for all of them.
FOR_THE_WARP = f"""
{INIT.replace("], 1;", "], 4;")} {LEADER} setp.ge.u32 %p2, %t, 128; @%p2 bra S;
{wait(0)} {READ} ret; S: sub.u32 %r1, %t, 128; st.shared.b32 [%own_smem+-512], %r1; {SYNC}
@%p4 mbarrier.arrive.shared.b64 _, [%bar];
"""
ONE_WAITS = f"{INIT} {EXPECT} {TMA} {LEADER} @!%p4 bra D; {wait(0)} D: {SYNC} {READ}"
COPIED = (
    f"cp.async.ca.shared.global [%own_smem], [%own_x], 4; cp.async.wait_all; {SYNC} {NEIGHBOUR}"
)
# The first warp writes a whole box, and its first lane stores that.
WARPS_BOX = STORE.replace(
    f"{WRITE} {FENCE} bar.sync 0;",
    "setp.lt.u32 %p2, %t, 32; mad.lo.u32 %r2, %t, 16, %smem; shl.b32 %r4, %t, 2;"
    "or.b32 %r5, %r4, 1; or.b32 %r6, %r4, 2; or.b32 %r7, %r4, 3;"
    f"@%p2 st.shared.v4.b32 [%r2], {{%r4, %r5, %r6, %r7}}; {FENCE} {SYNC}",
)
# Each lane reads back the row that it pointed at, and four other lanes held.
MATRICES = (
    "mad.lo.u32 %r2, %t, 16, %smem;"
    f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r2], {{0, 0, 0, 0}}; {SYNC}"
    "ld.shared.b32 %r1, [%r2]; add.u32 %r1, %r1, %t; st.global.b32 [%own_out], %r1;"
)
LANES = "no `bar.warp`"

# The clean program, its launch, what the fault replaces and with what, and the report.
FAULTS = {
    "release in a block": (HANDOVER, PAIR, "release.gpu", "release.cta", f"a .cta update.*{SCOPE}"),
    "acquire in a block": (HANDOVER, PAIR, "acquire.gpu", "acquire.cta", SCOPE),
    "release in a cluster": (HANDOVER, PAIR, "release.gpu", "release.cluster", SCOPE),
    "acquire in a cluster": (HANDOVER, PAIR, "acquire.gpu", "acquire.cluster", SCOPE),
    "release in a cluster's block": (IN_CLUSTER, PAIRED, "release.cluster", "release.cta", SCOPE),
    "acquire in a cluster's block": (IN_CLUSTER, PAIRED, "acquire.cluster", "acquire.cta", SCOPE),
    "release fence in a block": (FENCED, PAIR, "acq_rel.gpu", "acq_rel.cta", f"wrote.*{SCOPE}"),
    "acquire fence in a block": (FENCED, PAIR, "acquire.gpu", "acquire.cta", f"wrote.*{SCOPE}"),
    "fence in a cluster": (FENCED, PAIR, "acq_rel.gpu", "acq_rel.cluster", SCOPE),
    "membar in a block": (
        FENCED.replace("fence.acq_rel.gpu", "membar.gl"),
        PAIR,
        "membar.gl",
        "membar.cta",
        SCOPE,
    ),
    "another lane's fence": (FENCED, PAIR, "@%first fence", "@!%first fence", SCOPE),
    "atomics in a block": (COUNTER, PAIR, "red.gpu", "red.cta", f"a .cta update.*{SCOPE}"),
    "block's fence for a cluster": (RELAXED_ARRIVAL, PAIRED, "rel.cluster", "rel.cta", SCOPE),
    "arrival in a block": (ARRIVAL, STRICT, "release.cluster", "release.cta", SCOPE),
    "wait in a block": (ARRIVAL, STRICT, ".acquire.cluster", "", SCOPE),
    "lanes read after write": (SWAP, {}, SYNC, "", f"wrote.*{LANES}"),
    "lanes write after read": (f"{SWAP} {SYNC} {WRITE}", {}, SYNC, "", f"read.*{LANES}"),
    "lanes in global memory": (SWAP_IN_GLOBAL, {}, SYNC, "", LANES),
    "a shuffle for a barrier": (SWAP, {}, SYNC, "shfl.sync.idx.b32 %r3, %t, 0, 31, -1;", LANES),
    "a lane outside the mask": (HALVES, {}, "%own_smem, 4;", "%own_smem, 64;", LANES),
    "one lane arrives for all": (FOR_THE_WARP, TWO, SYNC, "", r"warp [4-7] .* wrote .* lane [1-9]"),
    "one lane waits for all": (ONE_WAITS, IN, SYNC, "", "in flight"),
    "another lane's cp.async": (COPIED, {}, SYNC, "", "in flight: `cp.async"),
    "one lane stores for all": (WARPS_BOX, TO, SYNC, "", LANES),
    "rows of stmatrix": (MATRICES, {}, SYNC, "", LANES),
}


def assert_passes(program, **launch):
    np.testing.assert_array_equal(run(program, **launch)[:128], np.arange(128))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported_and_its_twin_passes(name, seed):
    clean, launch, old, new, report = FAULTS[name]
    assert_passes(clean, seed=seed, **launch)
    assert old in clean
    with pytest.raises(KernelFaultError, match=f"(?s)kernel planted: race.*{report}"):
        run(new.join(clean.rsplit(old, 1)), seed=seed, **launch)


@pytest.mark.parametrize(
    "program",
    [
        f"{WRITE} {READ} {WRITE}",
        f"cp.async.ca.shared.global [%own_smem], [%own_x], 4; cp.async.wait_all; {READ}",
        COUNTER.replace("@%first red.gpu", "red.cta"),
        HANDOVER.replace(".gpu", ".cta").replace(
            "%ctaid.x;", "%t; shr.u32 %r2, %r2, 7; and.b32 %t, %t, 127; setp.eq.b32 %first, %t, 0;"
            "mad.wide.u32 %own_out, %t, 4, %out;"
        ).replace("D: bar.sync 0", "D: bar.sync 1, 128").replace("bar.sync 0", "bar.sync 2, 128"),
    ],
    ids=["own word", "own copy", "atomics", "handover"],
)  # fmt: skip
def test_a_thread_needs_no_barrier_for_itself_nor_a_block_a_wider_scope(program):
    assert_passes(program, **TWO)


def test_an_arrival_at_block_scope_frees_what_another_block_has_read():
    """A pipeline under multicast does that, with Mosaic's `ClusterBarrier`."""
    narrow = ARRIVAL.replace(".release.cluster", "").replace(".acquire.cluster", "")
    assert_passes(narrow, **PAIRED)  # Other people's kernels may pass writes that way too.
    reads = narrow.replace(READ, f"{WRITE} {READ}").replace(
        "st.shared::cluster.b32 [%r3], %t;",
        "ld.shared::cluster.b32 %r1, [%r3]; st.global.b32 [%own_out+512], %r1;",
    )
    assert_passes(reads, **STRICT)
