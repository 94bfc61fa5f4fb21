"""The queries' derivatives where the keys have large offsets that they do not all share.

Each may err by twice as much as plain JAX's, plus one rounding.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.attention.derivatives import one_pass
from cubek_jax._ops.attention.fused import mean_keys
from ops.attention.oracle import dense_mask, heads
from support import BF16, F16, F32, in_float64, normal, wide

LENGTH = 136
PLACE = np.arange(LENGTH)
DOCUMENTS = (PLACE // 40)[None]
OFFSETS = {
    "shared": np.full(LENGTH, 100),
    "one key opposite": np.where(PLACE == 5, -100, 100),
    "one key near zero": np.where(PLACE == 0, 0, 100),
    "drifting": np.linspace(-100, 100, LENGTH),
    "two clusters": np.random.default_rng(0).choice([-100, 100], LENGTH),
    "for each document": np.where(DOCUMENTS[0] % 2, 100, -100),
    "for each document, small": np.where(DOCUMENTS[0] % 2, 12, -12),
}


def plain(q, k, v, *, sinks=None, scale=None, logits_soft_cap=None, **masks):
    dtype, group = jnp.promote_types(q.dtype, F32), q.shape[2] // k.shape[2]
    logits = jnp.einsum("bthd,bshd->bhts", q.astype(dtype), k.astype(dtype).repeat(group, 2))
    logits *= q.shape[3] ** -0.5 if scale is None else scale
    if logits_soft_cap:
        logits = logits_soft_cap * jnp.tanh(logits / logits_soft_cap)
    logits = jnp.where(dense_mask(logits.shape, **masks), logits, -jnp.inf)
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, column], 3)
    weights = jax.nn.softmax(logits)[..., : k.shape[1]].astype(v.dtype)
    out = jnp.einsum("bhts,bshd->bthd", weights, v.repeat(group, 2))
    return out, jax.nn.logsumexp(logits, 3).mT


def ours(q, k, v, **options):
    return ck.dot_product_attention(q, k, v, return_residual=True, **options)


def arrays(offsets, dim=64, dtype=BF16):
    """Along the offset, a query is just long enough to choose one cluster of keys."""
    q, k, v = heads(1, LENGTH, LENGTH, 2, 1, dim, dtype=dtype)
    along = wide(q).mean(-1, keepdims=True)
    q = wide(q) - along + np.sign(along) * 0.25 / dim**0.5
    return q.astype(dtype), (wide(k) + OFFSETS[offsets][:, None, None]).astype(dtype), v


def assert_within_bound(got, usual, want, name):
    error, usual_error = (np.abs(wide(x) - want).max() for x in (got, usual))
    share = error / (2 * usual_error + abs(want).max() * float(jnp.finfo(got.dtype).eps) / 2)
    assert share <= 1, f"{name}: the error is {share:.2f} of what is allowed"


def check(run, reference, dim=64, dtype=BF16, kinds=OFFSETS):
    """`run` and `reference` take the queries, the keys and the values."""
    for name in kinds:
        given = arrays(name, dim, dtype)
        results = run(*given), reference(*given), in_float64(reference, *given)
        assert_within_bound(*results, name)


def dq_of(function, lse_weight=0.0):
    def gradient(q, k, v):
        def loss(*given):
            out, lse = function(*given)
            total = (out * normal(*out.shape, dtype=BF16, seed=7).astype(out.dtype)).sum()
            return total + lse_weight * lse.sum() if lse_weight else total

        # Taking all three lets them be one kernel.
        return jax.grad(loss, (0, 1, 2))(q, k, v)

    run = jax.jit(gradient)
    return lambda *given: run(*given)[0]


OPTIONS = {
    "plain": {},
    "packed": {"is_causal": True, "segment_ids": DOCUMENTS},
    "window, sinks": {"local_window_size": (20, 0), "sinks": np.array([2, -1], F32)},
    "traced scale, lengths": {"scale": jnp.float32(-0.1), "key_value_seq_lengths": [100]},
    "cap": {"is_causal": True, "logits_soft_cap": 50.0},
}


@pytest.mark.kernels
@pytest.mark.parametrize(("dim", "is_one_kernel"), [(64, True), (128, True), (32, False)])
@pytest.mark.parametrize("options", OPTIONS)
def test_gradients(options, dim, is_one_kernel, monkeypatch):
    if is_one_kernel and (options, dim) != ("cap", 64):
        usual = one_pass.is_better  # At these sizes it would find no gain.
        monkeypatch.setattr(
            one_pass, "is_better", lambda *x: x[3].device.arch.has_wgmma or usual(*x)
        )
    check(*(dq_of(functools.partial(f, **OPTIONS[options])) for f in (ours, plain)), dim)


@pytest.mark.kernels
@pytest.mark.parametrize("options", ["packed", "window, sinks"])
def test_the_logsumexp_is_differentiated_too(options):
    both = (dq_of(functools.partial(f, **OPTIONS[options]), 1e-3) for f in (ours, plain))
    check(*both, 32, F16)


@pytest.mark.emulator
def test_an_a100():
    with ck.implementation("emulate", device="a100"):
        check(*(dq_of(functools.partial(f, **OPTIONS["packed"])) for f in (ours, plain)), 32)


@pytest.mark.kernels
@pytest.mark.parametrize("options", ["plain", "packed", "window, sinks"])
def test_tangents(options):
    def tangent_of(function):
        @jax.jit
        def tangent(q, k, v):
            change = normal(*q.shape, dtype=BF16, seed=7).astype(q.dtype)
            return jax.jvp(lambda q: function(q, k, v, **OPTIONS[options])[0], [q], [change])[1]

        return tangent

    check(tangent_of(ours), tangent_of(plain), 32)


@pytest.mark.kernels
def test_examples_that_share_their_queries():
    def mapped(function):
        each = jax.vmap(functools.partial(function, is_causal=True), (None, 0, None))
        return lambda q, k, v: each(q, jnp.stack([k, -k]), v)

    check(dq_of(mapped(ours)), dq_of(mapped(plain)), 32, kinds=["shared", "two clusters"])


@pytest.mark.emulator
def test_keys_on_two_devices():
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)), jax.P(None, "x"))

    def attend(q, k, v):
        return ours(q, *jax.lax.with_sharding_constraint((k, v), split))

    with ck.implementation("emulate"):
        check(dq_of(attend), dq_of(plain), 32, kinds=["one key opposite", "two clusters"])


@pytest.mark.kernels
def test_a_huge_key_of_another_document_costs_no_accuracy():
    (q, k, v), options = arrays("shared", 32), OPTIONS["packed"]
    k[:, -1] = 1e30
    ours_dq, plain_dq = (dq_of(functools.partial(f, **options)) for f in (ours, plain))
    results = ours_dq(q, k, v), plain_dq(q, k, v), in_float64(plain_dq, q, k, v)
    assert_within_bound(*(x[:, :120] for x in results), "the other documents")


@pytest.mark.kernels
def test_the_forward_kernel_runs_again_only_if_the_offsets_differ(monkeypatch):
    """The mean keys are spoilt here, so a gradient is finite only if it does not use them."""
    corrected = mean_keys.corrected

    def spoilt(*arguments):
        *others, attend = arguments
        return corrected(*others, lambda *x: attend(*x) * jnp.nan)

    monkeypatch.setattr(mean_keys, "corrected", spoilt)
    run = dq_of(functools.partial(ours, is_causal=True))
    assert np.isfinite(wide(run(*heads(1, LENGTH, LENGTH, 2, 1, 32)))).all()
    assert np.isfinite(wide(run(*arrays("shared", 32)))).all()
    assert np.isnan(wide(run(*arrays("two clusters", 32)))).all()
