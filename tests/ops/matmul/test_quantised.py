"""`linear` with a `weight_scale`, against its formula in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_matches,
    like,
    normal,
    only_plan,
    wide,
    with_gradients,
)


def weights(depth, columns, dtype):
    if "int" in jnp.dtype(dtype).name:
        limits = jnp.iinfo(dtype)
        return (
            np.random.default_rng(0)
            .integers(limits.min, limits.max + 1, (depth, columns))
            .astype(dtype)
        )
    return normal(depth, columns, dtype=dtype)


def pair(weight, **options):
    """Ours and the formula, as functions of x, the scale and any bias."""

    def formula(x, scale, bias=0):
        rows = jnp.repeat(scale, len(weight) // len(scale), 0) if scale.ndim == 2 else scale
        z = x @ (wide(weight) * rows) + bias
        return jax.nn.silu(z) if "activation" in options else z

    return lambda x, scale, bias=None: ck.linear(
        x, weight, bias, weight_scale=scale, **options
    ), formula


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("stored", "dtype", "tokens", "scale"),
    [
        (jnp.int8, BF16, (1,), (264,)),
        (jnp.int8, F16, (2, 5), (2, 264)),
        (jnp.int4, BF16, (3,), (8, 264)),
        (jnp.int4, F16, (), ()),
        (E4M3, BF16, (20,), (4, 264)),
        (E5M2, F16, (8,), (264,)),
    ],
)
def test_decoding_unpacks_on_chip_and_rounds_once(stored, dtype, tokens, scale):
    ours, formula = pair(weights(256, 264, stored))
    given = normal(*tokens, 256, dtype=dtype), normal(*scale, dtype=F32) / F32(16)
    assert only_plan(ours, *given).blueprint.in_place
    assert_matches(jax.jit(ours), formula, *given)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2))
def test_random_shapes_and_splits(seed):
    tokens, groups, words = np.random.default_rng(seed).integers(2, [40, 9, 200])
    strategy = ck.Inferred(ck.MatmulHints(splits=2))
    both = pair(weights(64 * groups, 4 * words, (jnp.int4, jnp.int8)[seed]), strategy=strategy)
    assert_matches(*both, normal(tokens, 64 * groups), normal(groups, 4 * words), roundings=2)


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, (3, 33)), (F16, (33,))])
def test_gradients_beside_a_bias_and_an_activation(dtype, scale, either_way):
    given = (
        normal(9, 72, dtype=dtype),
        normal(*scale, dtype=dtype) / dtype(32),
        normal(33, dtype=dtype),
    )
    both = map(with_gradients, pair(weights(72, 33, jnp.int4), activation="silu"))
    assert_matches(*both, *given, normal(9, 33, dtype=dtype), roundings=8)


def test_vmap_tangents_and_second_derivatives():
    def derivatives(function):
        def loss(x, scales):
            return jnp.sin(jax.vmap(function, (None, 0))(x, scales)).sum()

        return jax.jit(lambda *xs: (jax.jvp(loss, xs, xs), jax.hessian(loss, (0, 1))(*xs)))

    both = map(derivatives, pair(weights(4, 3, jnp.int4)))
    assert_matches(
        *both, normal(2, 4, dtype=F32), normal(2, 2, 3, dtype=F32) / F32(8), roundings=16
    )


@pytest.mark.parametrize("scale", [(32,), (2, 32)])
def test_the_scales_gradient_may_pass_f16s_range(scale):
    x, cotangent = abs(normal(2048, 8, dtype=F16)), np.full((2048, 32), 256, F16)
    both = map(with_gradients, pair(weights(8, 32, jnp.int4)))
    ours, formula = (lambda *xs, f=f: f(*xs)[1][1] for f in both)
    assert_matches(ours, formula, x, normal(*scale, dtype=F32) / F32(64), cotangent, roundings=8)


def test_many_tokens_repay_a_wide_copy():
    def function(x, weight, scale):
        return ck.linear(x, weight, weight_scale=scale)

    weight, scale = like(4096, 14336, dtype="int8"), like(14336)
    plans = (only_plan(function, like(tokens, 4096), weight, scale) for tokens in (32, 8192))
    assert [plan.blueprint.in_place for plan in plans] == [True, False]


@pytest.mark.parametrize(
    ("weight", "scale", "message"),
    [
        (like(8, 6), like(6), "weight must be"),
        (like(8, 6, dtype="int8"), like(8), "weight_scale must be a scalar"),
        (like(8, 6, dtype="int8"), like(3, 6), "3 groups, which must divide the 8"),
        (like(8, 6, dtype="int8"), like(6, dtype="int32"), "weight_scale must be floating"),
    ],
)
def test_bad_arguments_are_named(weight, scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda x, w, s: ck.linear(x, w, weight_scale=s), like(2, 8), weight, scale)
