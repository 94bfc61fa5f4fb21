"""Masks and biases as models write them: `with_kernels` keeps their meaning, in linear memory."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.extend import core

import cubek_jax as ck
from cubek_jax._rewrite.recognise.replacement import Replacement
from support import BF16, F16, F32, assert_close, like, normal, wide

LOWEST = float(jnp.finfo(BF16).min)


def causal(x):
    return jnp.tri(x.shape[-1], dtype=bool)


def by_hand(change):
    """`change` takes the logits, `[batch, heads, queries, keys]`, and the padding of the keys."""

    def attend(q, k, v, is_token):
        logits = change(jnp.einsum("bthd,bshd->bhts", q, k) / 8, is_token[:, None, None])
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits).astype(v.dtype), v)

    return attend


def flax_gpt2(q, k, v, is_token):
    """A long causal mask is cut to the length, joined with integers, and made a bias."""
    length = q.shape[1]
    mask = nn.make_causal_mask(jnp.ones((1, 2 * length)), dtype=bool)[:, :, :length, :length]
    padding = jnp.broadcast_to(is_token.astype(int)[:, None, None], (len(q), *mask.shape[1:]))
    mask = nn.combine_masks(padding, mask)
    bias = jax.lax.select(mask > 0, *(jnp.full(mask.shape, x).astype(q.dtype) for x in (0, LOWEST)))
    return nn.dot_product_attention(q, k, v, bias)


def equinox(q, k, v, _):
    attend = functools.partial(eqx.nn._attention.dot_product_attention, mask=causal(q[..., 0, 0]))
    return jax.vmap(jax.vmap(attend, 1, 1))(q, k, v)


def first_gpt2(x, _):
    keep = causal(x).astype(x.dtype)
    return x * keep - 1e10 * (1 - keep)


def alibi(x):
    return 2.0 ** -jnp.arange(1, x.shape[1] + 1)[:, None, None] * jnp.arange(x.shape[-1])


# These are shown to be right before they run, so they have one call of attention.
PROVEN = {
    "jax.nn": lambda q, k, v, is_token: jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=5, key_value_seq_lengths=is_token.sum(1)
    ),
    "linen": lambda q, k, v, is_token: nn.dot_product_attention(
        q,
        k,
        v,
        mask=nn.combine_masks(
            nn.make_causal_mask(is_token), nn.make_attention_mask(is_token, is_token)
        ),
    ),
    "equinox": equinox,
    "-inf": by_hand(lambda x, _: jnp.where(causal(x), x, -jnp.inf)),
    "Llama": by_hand(lambda x, _: x + jnp.triu(jnp.full(x.shape[2:], -jnp.inf, x.dtype), 1)),
    "a logarithm": by_hand(lambda x, _: x + jnp.log(causal(x).astype(x.dtype))),
    "the lowest number": by_hand(lambda x, keys: jnp.where(causal(x) & keys, x, LOWEST)),
    "a cap": by_hand(lambda x, keys: jnp.where(causal(x) & keys, 2 * jnp.tanh(x / 2), -1e9)),
    "a formula": by_hand(
        lambda x, _: jnp.where(
            (jnp.arange(x.shape[2])[:, None] - jnp.arange(x.shape[3])) % 3 < 2, x, -jnp.inf
        )
    ),
}
CHECKED = {
    "-1e9": by_hand(lambda x, keys: jnp.where(causal(x) & keys, x, -1e9)),
    "-1e9, added": by_hand(lambda x, _: x + jnp.where(causal(x), 0, -1e9)),
    "-1e9, times": by_hand(lambda x, _: x + (1 - jnp.tril(jnp.ones(x.shape[2:]))) * -1e9),
    "two masks, summed": by_hand(
        lambda x, keys: x + (jnp.where(causal(x), 0, -1e9) + jnp.where(keys, 0, -1e9))
    ),
    "BERT": by_hand(lambda x, keys: x + (1 - keys.astype(x.dtype)) * -1e4),
    "GPT-2": by_hand(first_gpt2),
    "GPT-2 in Flax": flax_gpt2,
    "ALiBi, summed with the mask": by_hand(
        lambda x, _: x + (alibi(x) + jnp.where(causal(x), 0, LOWEST))
    ),
    "segments": by_hand(
        lambda x, keys: jnp.where((ids := keys.astype(int)).mT == ids, x, -1e9),
    ),
}
MODELS = PROVEN | CHECKED


def with_gradients(function):
    def run(q, k, v, is_token):
        out, pullback = jax.vjp(lambda *heads: function(*heads, is_token), q, k, v)
        return out, *pullback(q)

    return run


def largest_array(jaxpr):
    inner = (largest_array(x) for each in jaxpr.eqns for x in core.jaxprs_in_params(each.params))
    return max([*(x.aval.size for each in jaxpr.eqns for x in each.outvars), *inner], default=0)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_fused_with_no_array_of_every_logit(name):
    function, length = ck.with_kernels(MODELS[name]), 4096
    inputs = *[like(2, length, 2, 64)] * 3, like(2, length, dtype=bool)
    plans = ck.explain(function, *inputs).plans
    assert [x.op for x in plans] == ["attention"] * (1 + (name in CHECKED))
    assert largest_array(jax.make_jaxpr(with_gradients(function))(*inputs)) < length**2


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_ordinary_inputs_need_no_call_that_visits_every_key(name, monkeypatch):
    monkeypatch.setattr(Replacement, "_with_every_key", lambda _, given, heads: heads[0] * np.nan)
    inputs = (
        *(normal(2, 16, 2, 8, dtype=F32, seed=n) for n in range(3)),
        np.arange(16) < [[16], [9]],
    )
    got, want = (jax.jit(f)(*inputs) for f in (ck.with_kernels(MODELS[name]), MODELS[name]))
    assert_close(got, wide(want), roundings=2**8)  # A GPU multiplies in TF32.


@pytest.mark.compiles
def test_a_long_step_with_an_added_mask_is_linear_in_memory():
    inputs = *[like(1, 16384, 1, 64)] * 3, like(1, 16384, dtype=bool)
    step = with_gradients(ck.with_kernels(MODELS["-1e9, added"]))
    assert ck.testing.compile_for(step, *inputs).temporary_bytes < 32 * 2**20


@pytest.mark.compiles
def test_a_mask_that_is_an_array_is_not_widened_for_the_second_call():
    def attend(x, keep):
        return jax.nn.softmax(jnp.where(keep, x @ x.mT, -1e9)) @ x

    x, keep = like(8, 16384, 64), like(8, 16384, 16384, dtype=bool)
    assert ck.testing.compile_for(ck.with_kernels(attend), x, keep).temporary_bytes < keep.size / 4


def weights_of(change, scores, dtype=F32):
    """The softmax of `change` of a row of scores for each query, as fused attention gives it."""

    def attend(q, k):
        return jax.nn.softmax(change(q @ k.T)).astype(dtype) @ k

    inputs = np.asarray(scores, dtype), np.eye(np.shape(scores)[1], dtype=dtype)
    assert ck.explain(ck.with_kernels(attend), *inputs).plans[0].op == "attention"
    return wide(jax.jit(ck.with_kernels(attend))(*inputs))


@pytest.mark.usefixtures("either_way")
class TestWeights:
    def test_a_term_in_f32_is_not_rounded_as_the_mask_before_it_was(self):
        def attend(q, v):
            logits = q @ q.T + jnp.where(causal(q.T), 0, -1e9)
            return jax.nn.softmax(logits.astype(F32) + 0.5 * jnp.arange(1024)) @ v

        inputs = np.zeros((1024, 8), BF16), np.eye(1024, dtype=F32)[:, -3:-1]
        got = jax.jit(ck.with_kernels(attend))(*inputs)[-1]
        np.testing.assert_allclose(got, [0.1447, 0.2387], atol=1e-4)

    def test_biases_are_added_in_their_order(self):
        def change(x):
            return x + jnp.array([2.0**30, 0]) + jnp.array([[-(2.0**30), 0], [-(2.0**30), 0]])

        np.testing.assert_allclose(weights_of(change, [[3, 0], [5, 0]]), 0.5, atol=1e-6)

    def test_a_cast_of_the_logits_rounds_them(self):
        got = weights_of(lambda x: x.astype(BF16).astype(F32), [[1024, 1026], [0, 0]])
        np.testing.assert_allclose(got, 0.5, atol=1e-6)

    @pytest.mark.parametrize(
        ("change", "scores"),
        [
            (lambda x: jnp.where(causal(x), x, -1e4) + jnp.array([0, 1e4]), [0, 0]),
            (lambda x: x + jnp.array([0, 1e4]) + jnp.where(causal(x), 0, -1e4), [0, 0]),
            (lambda x: x + jnp.where(causal(x), 0, -1e4), [0, 1e4]),
            (lambda x: jnp.where(causal(x), x, -(2.0**30)), [-(2.0**30), 0]),
        ],
        ids=["a later bias", "an earlier bias", "a high hidden score", "a low visible score"],
    )
    def test_a_finite_fill_may_leave_a_key_its_weight(self, change, scores):
        np.testing.assert_allclose(weights_of(change, [scores, [0, 0]])[0], 0.5, atol=1e-6)

    def test_the_second_call_reads_every_bit_of_a_mask(self):
        keep = normal(4, 70, dtype=F32) > 0
        got = weights_of(lambda x: jnp.where(keep, x, -1e4), np.full((4, 70), -2e4))
        np.testing.assert_allclose(got, ~keep / (~keep).sum(1, keepdims=True), atol=1e-6)

    def test_a_row_that_an_added_mask_empties_still_has_gradients(self):
        def total(q, k):
            return (jax.nn.softmax(jnp.tanh(q @ k.T) + jnp.where(False, 0, LOWEST)) @ k)[0, 0]

        inputs = np.zeros((2, 2), F32), np.eye(2, dtype=F32)
        got = jax.jit(jax.grad(ck.with_kernels(total)))(*inputs)
        np.testing.assert_allclose(got, [[0.25, -0.25], [0, 0]], atol=1e-4)

    def test_scales_whose_product_overflows_stay_apart(self):
        got = weights_of(lambda x: jnp.tanh(x * 2.0**-100) * 2.0**-100, [[3, 0], [0, 0]])
        np.testing.assert_allclose(got, 0.5, atol=1e-6)

    def test_an_added_fill_may_overflow_f16(self):
        def change(x):
            return x + jnp.where(causal(x), 0, jnp.finfo(F16).min).astype(F16) + F16(-32)

        np.testing.assert_array_equal(weights_of(change, [[-65000, 0], [0, 0]], F16)[0], [1, 0])


def test_vmap_runs_the_call_that_visits_every_key_only_if_an_example_needs_it():
    function = jax.vmap(with_gradients(ck.with_kernels(MODELS["-1e9, added"])))
    inputs = *[like(3, 2, 16, 2, 8)] * 3, like(3, 2, 16, dtype=bool)
    unconditional = [x.primitive.name for x in jax.make_jaxpr(function)(*inputs).eqns]
    assert unconditional.count("cubek_attention") == 1
    assert "cond" in unconditional


def test_shards_may_differ_in_whether_a_masked_key_has_weight():
    def attend(q, k):
        return jax.nn.softmax(jnp.where(jnp.tri(4, dtype=bool), q @ k.T, -1e4)) @ k

    q = np.concatenate([np.full((4, 4), -1e4, F32), normal(4, 4, dtype=F32)])
    with jax.set_mesh(jax.make_mesh((2,), "x")):
        split = jax.shard_map(attend, in_specs=(P("x"), P()), out_specs=P("x"))
        inputs = jax.device_put(q, P("x")), jax.device_put(np.eye(4, dtype=F32), P())
        got, want = (
            jax.jit(jax.grad(lambda q, k, f=f: jnp.sin(f(q, k)).sum(), 1))(*inputs)
            for f in (ck.with_kernels(split), split)
        )
    assert_close(np.asarray(got), wide(want), roundings=2**8)
