"""`ck.implementation("interpret")` gives right values for every operation and kernel family.

The other value tests run in the emulator. `pytest --interpret` runs any of them here instead.
"""

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._cli import check
from cubek_jax._cli.cases.catalog import check_cases
from support import assert_close, normal, wide

pytestmark = pytest.mark.interpreter

# Each entry names a case of `cubek-jax check`, which compares the result and the gradients.
ON_HOPPER = [
    "matmul f16[77,130] f16[130,5]",
    "matmul bf16[264,256] bf16[256,320] multicast right",
    "einsum f32[72,160] f32[96,160] mk,nk->mn",
    "einsum int8[72,160] int8[96,160] mk,nk->mn",
    "einsum f8_e4m3fn[72,160] f8_e5m2[96,160] mk,nk->mn",
    "einsum bf16[640,72] bf16[640,96] km,kn->mn_splits_3",
    "linear bf16[72,48] bf16[48,200] bf16[200] gelu",
    "gated_linear bf16 136x64x200, then a matmul",
    "linear_cross_entropy bf16 72x64x4200",
    "ragged_dot bf16 200x72x136, 3 groups",
    "mixture_of_experts bf16 136x64x200, 3 experts and a shared one",
    "quantised int4 5x256x264",
    "quantised f8_e4m3fn 5x256x264",
    "attention bf16 1x200x2x64, causal",
    "attention f16 2x130x2x80, 1 key heads, bias and padding",
    "attention bf16 1x264x2x64, causal, table bias",
    "attention bf16 2x1x4x128, 2 key heads, cache of 640, fp8 pages",
]
ON_AMPERE = [
    "matmul f16[77,130] f16[130,5]",
    "einsum f32[72,160] f32[96,160] mk,nk->mn",
    "einsum f8_e4m3fn[72,160] f8_e5m2[96,160] mk,nk->mn",
    "einsum f32[72,160] f32[160,96] mk,kn->mn highest",
    "linear bf16[72,48] bf16[48,200] bf16[200] gelu",
    "gated_linear bf16 136x64x200, then a matmul",
    "linear_cross_entropy bf16 72x64x4200",
    "ragged_dot bf16 200x72x136, 3 groups",
    "quantised int4 5x256x264",
    "quantised f8_e4m3fn 5x256x264",
    "attention bf16 1x200x2x64, causal",
    "attention bf16 1x264x2x64, causal, table bias",
    "attention bf16 2x1x4x128, 2 key heads, cache of 640, fp8 pages",
]
WITHOUT_TENSOR_CORES = [
    "einsum f32[72,160] f32[160,96] mk,kn->mn highest",
    "einsum f32[125,4,4] f32[125,4,4] bmk,bkn->bmn highest",
    "scale_and_mask bf16[3,72,128] Window(left=17, right=2)",
    "logsumexp f32[90,40] axis=0 unit",
    "sum bf16[10,1000] axis=1 plane",
    "argmax bf16[9,1043] axis=1 cube",
    "softmax bf16[3,37,37] axis=2 causal",
    "log_softmax f32[3,2051] axis=1",
    "layer_norm bf16 75x576",
    "rms_norm f32 3x17001",
]


def worst_error(name, device):
    return max(check._check(check_cases, name, "interpret", device)["errors"])


@pytest.mark.parametrize("name", ON_HOPPER)
def test_the_wgmma_kernels_are_right(name):
    assert worst_error(name, "h100") <= 1


@pytest.mark.parametrize("name", ON_AMPERE)
def test_the_kernels_for_an_a100_are_right(name):
    assert worst_error(name, "a100") <= 1


@pytest.mark.parametrize("name", WITHOUT_TENSOR_CORES)
def test_the_fma_matmuls_and_the_row_kernels_are_right(name):
    assert worst_error(name, "h100") <= 1


def test_it_runs_under_shard_map_vmap_and_remat():
    """JAX's interpreter has ordered effects, which these transforms refuse unless we hide them."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    layer = jax.checkpoint(jax.vmap(ck.matmul, (0, None)))
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    x, w = normal(4, 8, 16), normal(16, 8)
    gradient = jax.jit(jax.grad(lambda x: sharded(x, w).sum()))
    assert "callback" in gradient.lower(x).as_text()
    assert_close(gradient(x), np.ones((4, 8, 8)) @ wide(w).T)
