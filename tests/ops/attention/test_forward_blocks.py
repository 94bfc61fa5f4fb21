"""The Hopper forward pass's large blocks, and its two ways of summing the rounded weights."""

import functools

import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._backends.sm90.attention import kernel
from ops.attention.oracle import assert_right, blocks, heads
from ops.attention.test_schedules import on_two_sms
from support import BF16, F16, F32, like, normal, only_plan

PACKED = np.repeat([[1, 2, 3]], [40, 400, 80], 1)
TALL = functools.partial(blocks, 256, 128, tile_matmul=ck.TileMatmulKind.WGMMA)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sizes", "strategy", "options"),
    [
        ((1, 300, 600, 1, 1, 64), TALL(), {}),
        ((1, 520, 520, 1, 1, 32, 32, F16), TALL(persistent=True), {"is_causal": True}),
        ((1, 520, 520, 1, 1, 32), TALL(), {"segment_ids": PACKED, "local_window_size": (300, 9)}),
        ((1, 200, 400, 1, 1, 32), TALL(pipeline_depth=1), {"bias": normal(1, 1, 200, 400)}),
        ((2, 200, 400, 1, 1, 32), TALL(splits=2), {"key_value_seq_lengths": [300, 0]}),
        ((1, 21, 400, 10, 1, 32), TALL(), {"is_causal": True, "query_offset": 300}),
        ((1, 200, 300, 1, 1, 16, 16, F32), TALL(), {"precision": "highest"}),
        ((1, 200, 800, 1, 1, 64), blocks(128, 256), {"is_causal": True, "query_offset": 590}),
    ],
)
def test_large_blocks(sizes, strategy, options):
    with ck.implementation("emulate"), on_two_sms():
        assert_right(*heads(*sizes), strategy=strategy, **options)


@pytest.mark.emulator
@pytest.mark.parametrize(("depth", "has_shares"), [(2, True), (3, False)])
def test_the_rounded_weights_are_summed_with_or_without_room_for_the_shares(
    depth, has_shares, monkeypatch
):
    (q, k, v), built, usual = heads(1, 72, 400, 1, 1, 128), [], kernel.run
    monkeypatch.setattr(kernel, "run", lambda *x: built.append(x[0]) or usual(*x))
    with ck.implementation("emulate", device="h100"):
        assert_right(q, k, v + BF16(8), strategy=blocks(128, 128, pipeline_depth=depth))
    assert ("shares" in built[0].buffers) == has_shares


@pytest.mark.parametrize(
    ("length", "dim", "options", "want"),
    [
        (4096, 64, {}, (256, 128)),
        (512, 64, {}, (256, 128)),
        (1024, 64, {"is_causal": True}, (128, 128)),
        (8192, 64, {"is_causal": True}, (128, 256)),
        (8192, 64, {"local_window_size": (127, 0)}, (128, 128)),
        (8192, 64, {"is_causal": True, "segment_ids": np.ones(8192, np.int32)}, (128, 128)),
        (2048, 128, {"is_causal": True}, (128, 128)),
        (4096, 128, {}, (128, 128)),
    ],
)
def test_the_selector_takes_large_blocks_for_long_loops_at_dim_64(length, dim, options, want):
    x, attend = like(16384 // length, length, 32, dim), ck.dot_product_attention
    blueprint = only_plan(functools.partial(attend, **options), x, x, x, device="h100").blueprint
    assert (blueprint.block_queries, blueprint.block_keys) == want
