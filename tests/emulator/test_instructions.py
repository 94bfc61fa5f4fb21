"""Single instructions, against values worked out from the PTX manual."""

import numpy as np
import pytest

from cubek_jax._emulator.faults import KernelFaultError, UnknownInstructionError
from cubek_jax._emulator.storage.tensor_map import TensorMap
from emulator.ptx_support import OUT, X, run

ONE, MINUS_ZERO, NAN, INF = "0f3F800000", "0f80000000", "0f7FFFFFFF", "0f7F800000"
TINY = "0f30800000"  # 2^-30
LANE = np.arange(128) % 32


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("add.s32 %r1, 2147483647, 1", 0x80000000),
        ("mul.hi.u32 %r1, -1, -1", 0xFFFFFFFE),
        ("mul.hi.s32 %r1, -2, 3", 0xFFFFFFFF),
        ("mul.hi.u64 %d1, -1, 6; cvt.u32.u64 %r1, %d1", 5),
        ("mul.wide.s16 %r1, -300, 300", 2**32 - 90_000),
        ("add.cc.u32 %r1, -1, 2; addc.u32 %r1, %r1, 10", 12),
        ("sub.cc.u32 %r1, 1, 2; subc.u32 %r1, 10, 3", 6),
        ("div.s32 %r1, -7, 2", 2**32 - 3),
        ("rem.s32 %r1, -7, 2", 2**32 - 1),
        ("max.u32 %r1, -1, 1", 0xFFFFFFFF),
        ("max.s32 %r1, -1, 1", 1),
        ("min.relu.s32 %r1, -5, 3", 0),
        ("shr.s32 %r1, -8, 40", 0xFFFFFFFF),
        ("shr.u32 %r1, -8, 32", 0),
        ("shl.b16 %h1, 1, 65536; cvt.u32.u16 %r1, %h1", 0),
        ("shf.l.wrap.b32 %r1, 0x80000001, 1, 33", 3),
        ("shf.r.clamp.b32 %r1, 5, 9, 40", 9),
        ("bfe.u32 %r1, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r1, 0xABCD, 4, 8", 0xFFFFFFBC),
        ("bfe.s32 %r1, 0x80000000, 30, 8", 0xFFFFFFFE),
        ("bfe.s32 %r1, -1, 3, 0", 0),
        ("bfi.b32 %r1, 0xFF5, 0x1234, 4, 4", 0x1254),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x8741", 0xFF774411),
        ("lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
        ("lop3.b32 %r1, 0xF0, 0xCC, 0xAA, (0xf0 & 0xcc) ^ 0xaa", 0x6A),
        ("mov.b64 %d1, 0x3FF0000000000001; fma.rn.f64 %d1, %d1, %d1, 0dBFF0000000000002;"
         "mov.b64 {_, %r1}, %d1", (1023 - 104) << 20),
        ("T: .branchtargets A, B, A, C; shr.u32 %r2, %t, 5; mov.b32 %r1, 0; brx.idx %r2, T;"
         "A: add.u32 %r1, %r1, 1; B: add.u32 %r1, %r1, 2; C: add.u32 %r1, %r1, 4", [7, 6, 7, 4]),
        ("popc.b32 %r1, 0xF01", 5),
        ("clz.b32 %r1, 0x100", 23),
        ("brev.b32 %r1, 0x103", 0xC0800000),
        ("mov.b32 {%h1, %h2}, 0x12345678; mov.b32 %r1, {%h2, %h1}", 0x56781234),
        ("cvt.s32.s8 %r1, 0x80", 0xFFFFFF80),
        ("cvt.sat.u8.s32 %r1, 300", 255),
        ("cvt.rzi.s32.f32 %r1, -2.75", 2**32 - 2),
        ("cvt.rni.s32.f32 %r1, 2.5", 2),
        (f"cvt.rzi.s32.f32 %r1, {INF}", 0x7FFFFFFF),
        (f"cvt.rzi.s32.f32 %r1, {NAN}", 0),
        ("cvt.rz.f32.s32 %r1, 16777219", 0x4B800001),
        (f"cvt.sat.f32.f32 %r1, {NAN}", 0),
        ("cvt.rn.bf16x2.f32 %r1, 1.0, 0f40018000", 0x3F804002),
        ("cvt.rn.satfinite.e4m3x2.f32 %h1, 1e9, -1.0; cvt.u32.u16 %r1, %h1", 0x7EB8),
        ("cvt.rn.f16x2.e5m2x2 %r1, 0x3CC0", 0x3C00C000),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000),
        ("cvt.rn.tf32.f32 %r1, 0f3F801000", 0x3F800000),
        (f"add.rp.f32 %r1, {ONE}, 0f00000001", 0x3F800001),
        (f"fma.rm.f32 %r1, {TINY}, 0fB0800000, {ONE}", 0x3F7FFFFF),
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),  # 2^-46
        ("mul.f32 %r1, 0f00800000, 0.5", 0x00400000),
        ("mul.ftz.f32 %r1, 0f00800000, 0.5", 0),
        ("ex2.approx.ftz.f32 %r1, -127.0", 0),
        ("add.bf16x2 %r1, 0x3F804000, 0x3F803F80", 0x40004040),
        (f"sub.f32 %r1, {INF}, {INF}", 0x7FFFFFFF),
        ("selp.f32 %r1, 0fFFC00001, 0fFFC00001, %first", 0xFFC00001),
        (f"max.f32 %r1, {NAN}, {ONE}", 0x3F800000),
        (f"max.NaN.f32 %r1, {NAN}, {ONE}", 0x7FFFFFFF),
        (f"max.f32 %r1, {MINUS_ZERO}, 0.0", 0),
        (f"max.f32 %r1, 0.0, {MINUS_ZERO}", 0),
        (f"min.f32 %r1, 0.0, {MINUS_ZERO}", 0x80000000),
        (f"setp.ne.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1", 0),
        (f"setp.ltu.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1", 1),
        ("setp.lt.f16x2 %p1|%p2, 0x40003C00, 0x3C004000; selp.b32 %r1, 7, 8, %p2", 8),
        ("shfl.sync.bfly.b32 %r1, %t, 5, 31, -1", np.arange(128) ^ 5),
        ("shfl.sync.idx.b32 %r1, %t, 1, 0x181F, -1", np.arange(128) & ~7 | 1),
        ("shfl.sync.up.b32 %r1, %t, 2, 0, -1", np.arange(128) - 2 * (LANE >= 2)),
        ("shfl.sync.down.b32 %r1, %t, 2, 31, -1", np.arange(128) + 2 * (LANE < 30)),
        ("redux.sync.add.s32 %r1, %t, -1", np.arange(128).reshape(4, 32).sum(1).repeat(32)),
        ("setp.lt.u32 %p1, %t, 35; vote.sync.ballot.b32 %r1, %p1, -1", [-1, 7, 0, 0]),
        ("elect.sync _|%p1, -1; selp.b32 %r1, 1, 0, %p1", LANE == 0),
        ("bar.red.popc.u32 %r1, 1, 128, !%first", 127),
        ("mov.b32 %r1, 5; @%first mov.b32 %r1, 6", 5 + (np.arange(128) == 0)),
        (
            "mov.b32 %r1, 0; L: add.u32 %r1, %r1, 3; setp.lt.u32 %p1, %r1, %t; @%p1 bra L;"
            "shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1",
            np.maximum(-(-(np.arange(128) ^ 1) // 3) * 3, 3),
        ),
        ("@%first st.shared.b32 [%smem], 0; bar.sync 0; atom.shared.add.u32 _, [%smem], %t;"
         "bar.sync 0; ld.shared.b32 %r1, [%smem]", 127 * 64),
        ("st.shared.b8 [%own_smem], 200; ld.shared.s8 %r1, [%own_smem]", 2**32 - 56),
        ("ld.shared.b32 %r1, [%own_smem]", 0xFFFFFFFF),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)  # fmt: skip
def test_an_instruction(text, want):
    want = np.asarray(want).astype(np.uint32)
    got = run(f"{text}; st.global.b32 [%own_out], %r1;")
    np.testing.assert_array_equal(got[:128], want.repeat(128 // want.size))


@pytest.mark.parametrize(
    ("text", "want"),
    [
        (f"add.f32.f16 %r1, %h1, {ONE}", 2 + 2**-10),
        (f"add.rp.f32.bf16 %r1, %h2, {TINY}", 1 + 2**-7 + 2**-23),
        (f"sub.rn.f32.bf16 %r1, %h2, {ONE}", 2**-7),
        (f"fma.rn.f32.f16 %r1, %h1, %h1, {ONE}", 2 + 2**-9 + 2**-20),
        (f"fma.rn.f32.bf16 %r1, %h2, %h2, {ONE}", 2 + 2**-6 + 2**-14),
    ],
)
def test_mixed_precision(text, want):
    just_over_one = "mov.b16 %h1, 0x3C01; mov.b16 %h2, 0x3F81;"
    got = run(f"{just_over_one} {text}; st.global.b32 [%own_out], %r1;", version=(10, 0))
    np.testing.assert_array_equal(got[:128].view(np.float32), want)


def test_loads_and_stores_of_32_bytes():
    copy = """
    mad.wide.u32 %d1, %t, 32, %x; ld.global.v4.b64 {%d2, %d3, %d4, %d5}, [%d1];
    mad.wide.u32 %d1, %t, 32, %out; st.global.v4.b64 [%d1], {%d5, %d4, %d3, %d2};
    """
    want = np.arange(1024).reshape(128, 4, 2)[:, ::-1].ravel()
    np.testing.assert_array_equal(run(copy, version=(10, 0)), want)
    skipping = run(copy.replace("%d5, %d4", "%d5, _"), version=(10, 0))
    np.testing.assert_array_equal(
        skipping, np.where(np.arange(1024) % 8 // 2 == 1, 2**32 - 1, want)
    )
    with pytest.raises(KernelFaultError, match="misaligned access: 32 bytes"):
        run(copy.replace("[%d1];", "[%d1+16];"), version=(10, 0))
    second_half = "ld.global.b32 %r1, [%out+16]; st.shared.b32 [%own_smem], %r1;"
    with pytest.raises(KernelFaultError, match="race"):
        run(copy + second_half, version=(10, 0))


@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_ldmatrix_and_stmatrix(modifier):
    fill = "ld.global.b32 %r1, [%own_x]; st.shared.b32 [%own_smem], %r1; bar.sync 0;"
    point = "shr.u32 %r2, %t, 5; and.b32 %r3, %t, 7; mad.lo.u32 %r2, %r2, 8, %r3;"
    point += "mad.lo.u32 %r2, %r2, 16, %smem;"
    shape, store = f"sync.aligned.m8n8.x1{modifier}.shared.b16", "st.global.b32 [%own_out], %r4;"
    x = np.arange(2048, dtype=np.uint16)
    matrices = x[:256].reshape(4, 8, 8)
    want = (matrices.swapaxes(1, 2) if modifier else matrices).ravel()
    loaded = run(f"{fill} {point} ldmatrix.{shape} {{%r4}}, [%r2]; {store}", x.view(np.uint32))
    stored = run(
        f"ld.global.b32 %r1, [%own_x]; {point} stmatrix.{shape} [%r2], {{%r1}}; bar.sync 0;"
        f"ld.shared.b32 %r4, [%own_smem]; {store}",
        x.view(np.uint32),
    )
    for got in loaded, stored:
        np.testing.assert_array_equal(got[:128].view(np.uint16), want)


def loading(corner, nbytes):
    return f"""
    @%first mbarrier.init.shared.b64 [%bar], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [%bar], {nbytes};
    @%first cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
        [%smem], [%map, {corner}], [%bar];
    W: mbarrier.try_wait.parity.shared.b64 %p1, [%bar], 0; @!%p1 bra W;
    ld.shared.b32 %r1, [%own_smem]; st.global.b32 [%own_out], %r1;
    """


def test_tma_reads_zeros_outside_the_array():
    tensor = TensorMap.encode(X, 3, [6, 12], [16, 1], [8, 16], 16)
    want = np.pad(np.arange(96).reshape(6, 16)[:, :12], [(1, 1), (4, 0)])
    got = run(loading("{-4, -1}", 512), tensor=tensor)
    np.testing.assert_array_equal(got[:128].reshape(8, 16), want)


def test_a_swizzle_of_64_bytes_swaps_chunks_in_every_second_pair_of_rows():
    got = run(loading("{0, 0}", 512), tensor=TensorMap.encode(X, 3, [8, 16], [16, 1], [8, 16], 64))
    chunks = [[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]]
    np.testing.assert_array_equal(got[:128:4].reshape(8, 4) % 16 // 4, np.repeat(chunks, 2, 0))


def test_a_tma_store_is_clipped_to_its_array():
    body = """
    st.shared.b32 [%own_smem], %t; fence.proxy.async; bar.sync 0;
    @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {8, 2}], [%smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    """
    got = run(body, tensor=TensorMap.encode(OUT, 3, [5, 12], [16, 1], [8, 16], 16))
    want = np.full((64, 16), 0xFFFFFFFF)
    want[2:5, 8:12] = np.arange(128).reshape(8, 16)[:3, :4]
    np.testing.assert_array_equal(got.reshape(64, 16), want)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("sad.u32 %r1, %t, %t, %t", "its opcode"),
        ("add.sat.s32 %r1, %t, %t", r"the modifier \.sat"),
        ("call.uni vprintf", "pl.debug_print"),
        ("mov.u32 %r1, %clock", "the operand %clock"),
    ],
)
def test_what_it_does_not_know_is_an_error_even_if_it_never_runs(text, what):
    with pytest.raises(UnknownInstructionError, match=f"planted.*`{text}`.*{what}"):
        run(f"ret; {text};")
