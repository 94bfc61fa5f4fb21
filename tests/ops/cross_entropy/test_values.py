"""`linear_cross_entropy`, against its formula in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.cross_entropy.problem import CHUNK
from support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_matches,
    in_float64,
    like,
    normal,
    with_gradients,
)


def formula(x, weight, labels, logits_soft_cap=None, **_):
    z, cap = x @ weight, logits_soft_cap
    z = cap * jnp.tanh(z / cap) if cap else z
    lse = jax.nn.logsumexp(z, -1)
    chosen = (z * jax.nn.one_hot(labels, z.shape[-1], dtype=z.dtype)).sum(-1)
    return jnp.where(labels < 0, 0, lse - chosen), lse


ours = functools.partial(ck.linear_cross_entropy, return_logsumexp=True)
RECOMPUTE = ck.Inferred(ck.CrossEntropyHints(recompute=True))


def arrays(tokens, features, vocabulary, dtype=BF16):
    labels = np.random.default_rng(0).integers(0, vocabulary, tokens, np.int32)
    labels.flat[:3] = -100, vocabulary - 1, 0
    weight = (normal(features, vocabulary, dtype=F32) * features**-0.5).astype(dtype)
    return normal(*tokens, features, dtype=dtype), weight, labels


def assert_right(x, weight, labels, *, is_tied=False, **options):
    """The logits' gradient is rounded on the way, as in plain JAX."""

    def run(function):
        return with_gradients(lambda x, w: function(x, w.T if is_tied else w, labels, **options))

    cotangents = tuple(normal(*labels.shape, dtype=F32, seed=n) for n in (0, 1))
    given = x, weight.T if is_tied else weight, cotangents
    (values, gradients), (want, truths) = run(ours)(*given), in_float64(run(formula), *given)
    for got, truth in zip(values, want, strict=True):
        assert_close(got, truth)
    for got, truth in zip(gradients, truths, strict=True):
        assert_close(got, truth, roundings=8)


@pytest.mark.parametrize(
    ("tokens", "features", "vocabulary", "dtype", "options"),
    [
        ((2, 70), 64, 517, BF16, {"logits_soft_cap": 3.0}),
        ((2, 70), 64, 517, BF16, {"logits_soft_cap": 3.0, "strategy": RECOMPUTE}),
        ((9,), 32, 2 * CHUNK + 3, BF16, {"is_tied": True}),
        ((9,), 32, 2 * CHUNK + 3, BF16, {"is_tied": True, "strategy": RECOMPUTE}),
        ((20,), 24, 50, F32, {"precision": "highest"}),
    ],
)
def test_values_and_gradients(tokens, features, vocabulary, dtype, options, either_way):
    assert_right(*arrays(tokens, features, vocabulary, dtype), **options)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2))
def test_random_shapes(seed):
    tokens, features, vocabulary = np.random.default_rng(seed).integers(3, [300, 200, 900])
    assert_right(*arrays((tokens,), features, vocabulary, (BF16, F16)[seed]), is_tied=bool(seed))


def test_small_gradients_survive_f16():
    x, weight, labels = arrays((8,), 16, 3000, F16)

    def dx(function):
        return jax.grad(lambda x, w: function(x, w, labels)[1].sum() * 2.0**-16)

    assert_matches(dx(ours), dx(formula), x / F16(4096), weight * F16(4096), roundings=8)


def test_f16_has_room_for_many_labels_of_one_token():
    x, weight, labels = arrays((8,), 32, 64, F16)

    def gradients(function):
        mapped = jax.vmap(function, (None, None, 0))
        return jax.grad(lambda *xs: mapped(*xs, np.tile(labels, (32, 1)))[0].mean(), (0, 1))

    assert_matches(gradients(ours), gradients(formula), x, weight, roundings=8)


def test_a_label_past_the_vocabulary_shows_in_the_gradient():
    x, weight, _ = arrays((3,), 8, 5, F32)
    dx = jax.grad(lambda x: ck.linear_cross_entropy(x, weight, np.int32([-1, 0, 5])).sum())(x)
    np.testing.assert_array_equal(np.isnan(dx).any(1), [False, False, True])
    np.testing.assert_array_equal(dx[0], 0)


def test_labels_out_of_range_and_huge_logits(either_way):
    x, weight, _ = arrays((6,), 16, 70)
    labels = np.int32([-(2**31), -1, 70, 100, 2**31 - 1, 5])
    loss = ck.linear_cross_entropy(x * BF16(1e4), weight, labels)
    want = in_float64(lambda *xs: formula(*xs, labels)[0], x * BF16(1e4), weight)
    assert_close(loss, np.where(labels < 70, want, np.nan))


@pytest.mark.parametrize("axes", [(1, None, 0), (None, 0, None), (None, None, 0)])
def test_vmap_inside_and_outside_a_gradient(axes):
    x, weight, labels = (
        a if at is None else np.stack([a, a[::-1]], at)
        for a, at in zip(arrays((5,), 8, 11, F32), axes, strict=True)
    )

    def both(function):
        def loss(*xs):
            return function(*xs)[0].sum()

        each = jax.vmap(jax.grad(loss, (0, 1)), axes)
        whole = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1))
        return jax.jit(lambda *xs: (each(*xs, labels), whole(*xs, labels)))

    assert_matches(both(ours), both(formula), x, weight, roundings=4)


def test_tangents(either_way):
    x, weight, labels = arrays((5,), 16, 40)

    def tangents(function):
        capped = functools.partial(function, labels=labels, logits_soft_cap=2.0)
        return jax.jit(lambda *xs: jax.jvp(capped, xs, tuple(x[::-1] for x in xs)))

    assert_matches(tangents(ours), tangents(formula), x, weight, roundings=4)


def test_second_derivatives_and_remat():
    x, weight, labels = arrays((3,), 2, CHUNK + 1, F32)

    def hessian(function):
        loss = jax.checkpoint(lambda x, w: function(x, w, labels)[0].sum())
        return jax.jit(lambda *xs: [f(jax.grad(loss))(*xs) for f in (jax.jacfwd, jax.jacrev)])

    assert_matches(hessian(ours), hessian(formula), x, weight, roundings=16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((like(4, 8), like(8, 9), like(4, dtype=F32)), "labels must be integers"),
        ((like(4, 8), like(8, 9), like(5, dtype="int32")), r"labels must have shape \(4,\)"),
        ((like(4, 8), like(9, 8), like(4, dtype="int32")), "weight must be"),
        ((like(4, 8), like(8, 9, dtype="int8"), like(4, dtype="int32")), "weight must be floating"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(ck.linear_cross_entropy, *arguments)
