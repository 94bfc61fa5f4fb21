"""Our hooks in Flax's layers, against those layers as they come."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import cubek_jax as ck
from cubek_jax.flax import attention_fn
from ops.attention.oracle import heads
from support import F16, F32, assert_close, normal, wide

X = normal(2, 6, 16, dtype=F32)
MASK = 0.5 * linen.make_attention_mask(jnp.ones((2, 6)), jnp.arange(6) < jnp.array([[6], [3]]))


def run_nnx(hooks, dtype, *, dropout=0.0, sow=False, **fields):
    layer = nnx.MultiHeadAttention(
        4,
        16,
        num_kv_heads=2,
        decode=False,
        dropout_rate=dropout,
        dtype=dtype,
        rngs=nnx.Rngs(0),
        **hooks,
        **fields,
    )
    out = layer(
        X, mask=MASK, is_causal=True, deterministic=False, rngs=nnx.Rngs(1), sow_weights=sow
    )
    return out, jax.tree.leaves(nnx.state(layer, nnx.Intermediate))


def run_linen(hooks, dtype, *, dropout=0.0, sow=False, **fields):
    fields |= {"num_heads": 4, "dropout_rate": dropout, "deterministic": False, "dtype": dtype}
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    weights = linen.MultiHeadDotProductAttention(**fields).init(keys, X)
    out, sown = linen.MultiHeadDotProductAttention(**fields, **hooks).apply(
        weights, X, mask=MASK, rngs=keys, sow_weights=sow, mutable="intermediates"
    )
    return out, jax.tree.leaves(sown)


@pytest.mark.kernels
@pytest.mark.parametrize("run", [run_nnx, run_linen])
@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.4, "sow": True}, {"dropout": 0.4, "broadcast_dropout": False}]
)
def test_attention_layers(run, options):
    hooks = {"attention_fn": attention_fn}
    if not options:
        hooks |= {"qkv_dot_general": ck.dot_general, "out_dot_general": ck.dot_general}
    got, want = run(hooks, F16, **options), run({}, F32, **options)
    assert len(got[1]) == ("sow" in options)
    for x, truth in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == F16
        assert_close(x, wide(truth), roundings=16)


@pytest.mark.parametrize("deterministic", [True, False])
def test_it_is_fused_with_dropout_too(deterministic):
    options = {
        "dropout_rate": 0.1,
        "dropout_rng": jax.random.key(0),
        "deterministic": deterministic,
    }
    (plan,) = ck.explain(lambda *x: attention_fn(*x, **options), *heads(1, 8, 8, 2, 2, 8)).plans
    assert (plan.op, plan.problem.has("kept")) == ("attention", not deterministic)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_axes(batch):
    q, k = normal(*batch, 5, 2, 8, dtype=F32), normal(*batch, 7, 2, 8, dtype=F32)
    bias, mask = normal(*[1] * len(batch), 2, 5, 7, dtype=F32), normal(*batch[1:], 1, 1, 7) > -1
    with jax.default_matmul_precision("highest"):
        got, want = (f(q, k, k, bias, mask) for f in (attention_fn, linen.dot_product_attention))
    assert_close(got, wide(want))


@pytest.mark.parametrize("force", [False, True])
def test_force_fp32_for_softmax_sows_flaxs_dtype(force):
    options = {"sow": True, "force_fp32_for_softmax": force}
    out, (got,) = run_linen({"attention_fn": attention_fn}, F16, **options)
    _, (want,) = run_linen({}, F16, **options)
    assert (out.dtype, got.dtype) == (F16, want.dtype)
    assert want.dtype == (F32 if force else F16)
    assert_close(got.astype(F16), wide(run_linen({}, F32, sow=True)[1][0]), roundings=16)


def test_promote_dtype_casts_the_inputs():
    def promote(arrays, dtype):
        assert dtype == F32
        return tuple(jnp.round(x).astype(F16) for x in arrays)

    arrays = [normal(1, 8, 2, 8, dtype=F32, seed=seed) for seed in range(3)]
    got = attention_fn(*arrays, dtype=F32, promote_dtype=promote)
    assert got.dtype == F16
    want = linen.dot_product_attention(*map(np.round, arrays), precision="highest")
    assert_close(got, wide(want), roundings=4)


def test_the_einsum_hook():
    ours, theirs = (
        nnx.Einsum(
            "btc,chd->bthd", (16, 2, 4), (2, 4), rngs=nnx.Rngs(0), precision="highest", **hook
        )
        for hook in ({"einsum_op": ck.einsum}, {})
    )
    assert len(ck.explain(ours, X).plans) == 1
    assert_close(ours(X), wide(theirs(X)))


def test_what_it_cannot_honour_is_refused():
    arrays = heads(1, 8, 8, 2, 2, 8)
    with pytest.raises(ValueError, match="needs a dropout_rng"):
        attention_fn(*arrays, dropout_rate=0.1)
    with pytest.raises(ValueError, match="einsum_cls"):
        attention_fn(*arrays, qk_attn_weights_einsum=jnp.einsum)
    with pytest.raises(ValueError, match=r"mask of shape \(4, 1, 1, 8, 8\)"):
        attention_fn(*(np.stack([x, x]) for x in arrays), mask=np.ones((4, 1, 1, 8, 8)))


def test_importing_us_does_not_import_flax():
    program = "import sys, cubek_jax.flax; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
