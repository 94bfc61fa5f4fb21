"""Attention under vmap, forward mode, higher derivatives and remat."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from ops.attention.oracle import heads
from support import BF16, F16, F32, assert_close, in_float64, like, normal, wide

attend = functools.partial(ck.dot_product_attention, is_causal=True)


def plain(q, k, v, bias=0.0, scale=None, length=None):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    keep = jnp.tri(q.shape[1], k.shape[1], dtype=bool)
    keep &= True if length is None else jnp.arange(k.shape[1]) < length
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) * scale + bias, where=keep)
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def assert_agree(transform, ours, *arrays):
    """In f16, where a wrong term stands far above the roundings."""
    got, want = jax.jit(transform(ours))(*arrays), in_float64(transform(plain), *arrays)
    for x, truth in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(x.astype(F16), truth, roundings=16)


def loss(function):
    return lambda *arrays: (function(*arrays).astype(F32) ** 2).sum()


def arrays_for(in_axes, count=2):
    shapes = (1, 9, 2, 8), (1, 12, 1, 8), (1, 12, 1, 16), (2, 9, 12)
    return [
        normal(*shape if at is None else np.insert(shape, at, count), dtype=F16, seed=seed)
        for seed, (shape, at) in enumerate(zip(shapes, in_axes, strict=False))
    ]


@pytest.mark.parametrize(
    "in_axes", [(0, None, None), (1, 1, 1), (None, 4, None, None), (None, None, 2, 3)]
)
def test_the_gradient_of_vmap(either_way, in_axes):
    def transform(f):
        return jax.value_and_grad(loss(jax.vmap(f, in_axes)), range(len(in_axes)))

    assert_agree(transform, attend, *arrays_for(in_axes))


def test_a_gradient_for_each_example(either_way):
    def transform(f):
        return jax.vmap(jax.grad(loss(f), (0, 1, 2)), (2, None, None))

    assert_agree(transform, attend, *arrays_for((2, None, None)))


def test_only_the_cotangent_is_mapped(either_way):
    def transform(f):
        return lambda cotangents, *x: jax.vmap(jax.vjp(f, *x)[1])(cotangents)

    assert_agree(transform, attend, normal(3, 1, 9, 2, 16, dtype=F16), *arrays_for([None] * 3))


@pytest.mark.slow
def test_nested_vmaps_over_a_scale_and_lengths(either_way):
    def ours(q, k, v, scale, length):
        return attend(q, k, v, scale=scale, key_value_seq_lengths=length[None])

    def transform(f):
        def mapped(q, k, v, scales):
            call = f if f is ours else lambda q, k, v, *rest: f(q, k, v, 0.0, *rest)
            inner = jax.vmap(functools.partial(call, q, k, v), (0, None))
            return jax.vmap(inner, (None, 0))(scales, jnp.array([3, 7]))

        return jax.value_and_grad(loss(mapped), (0, 1, 2, 3))

    assert_agree(transform, ours, *arrays_for([None] * 3), np.array([0.0, -0.4], F32))


def test_a_tangent_of_ones_on_the_values_gives_ones(either_way):
    q, k, v = heads(1, 9, 12, 2, 1, 8)
    _, tangent = jax.jvp(lambda v: attend(q, k, v), [v], [np.ones_like(v)])
    assert_close(tangent, np.ones(q.shape))


def forward_mode(f):
    return lambda *x: jax.jvp(f, x, tuple(jnp.flip(each) for each in x))


def gradient_of_gradient(f):
    def size(*x):
        return sum((g.astype(F32) ** 2).mean() for g in jax.grad(loss(f), (0, 1, 2, 3))(*x))

    return jax.grad(size, (0, 1, 2, 3))


def hessian(f):
    return jax.hessian(
        lambda x, q, k, *rest: loss(f)(jnp.asarray(q).at[0, 5, 0, :2].set(x), k, *rest)
    )


def transposed_pullback(f):
    def run(*x):
        result, pullback = jax.vjp(f, *x)
        return jax.linear_transpose(pullback, result)(x)

    return run


def gradient_of_forward_mode(f):
    return jax.grad(loss(lambda *x: forward_mode(f)(*x)[1]), (0, 1, 2, 3))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "transform",
    [forward_mode, gradient_of_gradient, hessian, transposed_pullback, gradient_of_forward_mode],
)
def test_other_derivatives(transform):
    first = [np.array([1, 0.5], F16)] * (transform is hessian)
    assert_agree(transform, attend, *first, *arrays_for([None] * 4))


def operations(function, *args):
    return [plan.op for plan in ck.explain(function, *args).plans]


def test_a_gradient_runs_only_the_kernels_that_it_needs():
    arrays = heads(1, 128, 128, 2, 1, 64)
    for argnums, kernels in (0, 1), (2, 1), ((1, 2), 1), ((0, 1), 2), ((0, 1, 2), 1):
        got = operations(jax.grad(loss(attend), argnums), *arrays)
        assert got == ["attention", *["attention_gradient"] * kernels]


@pytest.mark.parametrize(
    ("policy", "attentions", "matmuls"),
    [
        (jax.checkpoint_policies.dots_saveable, 2, 6),
        (ck.checkpoint_policies.attention_saveable, 1, 6),
        (ck.checkpoint_policies.dots_with_no_batch_dims_saveable, 2, 5),
        (ck.checkpoint_policies.dots_saveable, 1, 4),
    ],
)
def test_what_each_policy_spares_the_backward_pass(policy, attentions, matmuls):
    def block(x):
        q = ck.matmul(x, np.ones((8, 8), BF16))
        return jnp.sin(ck.matmul(attend(q, q, q), np.ones((1, 4, 8, 8), BF16)))

    got = operations(jax.grad(loss(jax.checkpoint(block, policy=policy))), like(1, 4, 2, 8))
    assert (got.count("attention"), got.count("matmul")) == (attentions, matmuls)


@pytest.mark.kernels
def test_remat_inside_a_scan_gives_the_same_bits():
    def layers(wrap):
        def layer(x, _):
            return wrap(lambda x: attend(x, x, x))(x), None

        return jax.jit(jax.grad(loss(lambda x: jax.lax.scan(layer, x, length=2)[0])))

    x, policy = normal(1, 9, 1, 8), ck.checkpoint_policies.attention_saveable
    saving = layers(functools.partial(jax.checkpoint, policy=policy))
    np.testing.assert_array_equal(wide(saving(x)), wide(layers(lambda f: f)(x)))


def test_lengths_offsets_and_ids_are_data(caplog):
    arrays = heads(1, 1, 1024, 2, 1, 8)

    def decode(length):
        ids = np.full((1, 1), length), np.full((1, 1024), length)
        options = {"key_value_seq_lengths": np.array([length]), "segment_ids": ids}
        return attend(*arrays, query_offset=length - 1, **options)

    decode(2)
    with jax.log_compiles():
        for length in range(3, 100, 16):
            decode(length)
    assert not caplog.records


@pytest.mark.kernels
def test_strict_settings_change_nothing():
    arrays, lengths = heads(1, 9, 12, 2, 1, 8), np.array([7])

    def run():
        function = functools.partial(attend, key_value_seq_lengths=lengths, query_offset=1)
        return jax.grad(loss(function))(*arrays)

    want = run()
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        np.testing.assert_array_equal(wide(run()), wide(want))
        with ck.implementation("xla"):
            assert_close(run(), wide(want), roundings=8)
