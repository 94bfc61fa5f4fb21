"""JAX's own Hopper kernels are right on hardware, so they settle what each instruction means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.gpu import (
    attention_mgpu,
    hopper_matmul_mgpu,
    hopper_mixed_type_matmul_mgpu,
    ragged_dot_mgpu,
)

import cubek_jax as ck
from support import BF16, F16, assert_close, in_float64, normal, wide, with_gradients

pytestmark = [pytest.mark.compiles, pytest.mark.parametrize("seed", [0, 1])]


@pytest.mark.parametrize(("warpgroups", "cluster"), [("N", "M"), ("M", "N")])
def test_matmul_with_clusters(warpgroups, cluster, seed):
    config = hopper_matmul_mgpu.TuningConfig(
        tile_m=64,
        tile_n=64,
        tile_k=64,
        max_concurrent_steps=2,
        wg_dimension=hopper_matmul_mgpu.MatmulDimension[warpgroups],
        cluster_dimension=hopper_matmul_mgpu.MatmulDimension[cluster],
    )
    a, b = normal(256, 320), normal(320, 256)
    got = ck.testing.emulate(hopper_matmul_mgpu.matmul, a, b, None, config, seed=seed)
    assert_close(got, wide(a) @ wide(b))


def attention(*, causal):
    blocks = "block_q", "block_kv", "block_q_dq", "block_kv_dq", "block_q_dkv", "block_kv_dkv"
    config = attention_mgpu.TuningConfig(
        max_concurrent_steps=2, causal=causal, compute_wgs_bwd=2, **dict.fromkeys(blocks, 64)
    )

    def reference(q, k, v):
        logits = jnp.einsum("bthd,bshd->bhts", q, k)
        weights = jax.nn.softmax(logits, where=jnp.tri(256, dtype=bool) if causal else None)
        return jnp.einsum("bhts,bshd->bthd", weights, v)

    arrays = [normal(1, 256, 1, 64, dtype=F16, seed=n) / 4 for n in range(4)]
    return lambda *qkv: attention_mgpu.attention(*qkv, config), reference, arrays


def test_causal_attention(seed):
    theirs, reference, (q, k, v, _) = attention(causal=True)
    got = ck.testing.emulate(theirs, q, k, v, seed=seed)
    assert_close(got, in_float64(reference, q, k, v), roundings=4)


def test_attention_with_the_gradient_taken_outside_emulate(seed):
    theirs, reference, arrays = attention(causal=False)
    got = with_gradients(functools.partial(ck.testing.emulate, theirs, seed=seed))(*arrays)
    want = in_float64(with_gradients(reference), *arrays)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(*pair, roundings=6)


def test_ragged_dot(seed):
    a, b, sizes = normal(256, 192), normal(4, 192, 64), np.int32([70, 0, 123, 63])
    blocks = dict.fromkeys(("block_m", "block_n", "block_k"), 64)
    dot = functools.partial(
        ragged_dot_mgpu.ragged_dot,
        group_sizes=sizes,
        max_concurrent_steps=2,
        grid_block_n=1,
        **blocks,
    )
    want = np.einsum("mk,mkn->mn", wide(a), wide(b).repeat(sizes, 0))
    assert_close(ck.testing.emulate(jax.jit(dot), a, b, seed=seed), want)


def test_a_matmul_of_int8_and_bf16(seed):
    peer = hopper_mixed_type_matmul_mgpu
    config = peer.TuningConfig(tile_m=64, tile_n=64, tile_k=128, max_concurrent_steps=2)
    a, b = (normal(128, 384) * 30).astype(np.int8), normal(384, 128)
    matmul = functools.partial(peer.mixed_matmul_kernel, out_dtype=BF16, config=config)
    assert_close(ck.testing.emulate(matmul, a, b, seed=seed), wide(a) @ wide(b))
