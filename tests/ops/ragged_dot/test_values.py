"""`ragged_dot`, against a matmul for each row in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from cubek_jax._arch import H100
from support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_matches,
    emulated_on,
    in_float64,
    like,
    normal,
    tf32_normal,
    with_gradients,
)


def formula(lhs, rhs, group_sizes):
    stops = jnp.cumsum(jnp.clip(group_sizes, 0, len(lhs)))
    groups = (jnp.arange(len(lhs))[:, None] >= stops).sum(1)
    chosen = jax.nn.one_hot(groups, len(rhs), dtype=lhs.dtype)
    return jnp.einsum("mg,mk,gkn->mn", chosen, lhs, rhs)


def arrays(rows, depth, columns, groups, dtype=BF16):
    """lhs, rhs and a cotangent."""
    draw = tf32_normal if dtype == F32 else functools.partial(normal, dtype=dtype)
    return draw(rows, depth), draw(groups, depth, columns), draw(rows, columns, seed=1)


def both(sizes):
    pair = ck.ragged_dot, formula
    return [with_gradients(functools.partial(f, group_sizes=np.int32(sizes))) for f in pair]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "sizes", "dtype"),
    [
        (300, 72, 136, [0, 131, 1, 0, 100], BF16),
        (70, 40, 24, [33, 37], F32),
        (5, 1, 3, [-4, 2, 2**31 - 1, 2**31 - 1], F16),
    ],
)
def test_values_and_gradients(rows, depth, columns, sizes, dtype, either_way):
    assert_matches(*both(sizes), *arrays(rows, depth, columns, len(sizes), dtype))


@pytest.mark.kernels
@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(2))
def test_random_groups_on_few_sms(seed):
    draw = np.random.default_rng(seed)
    sizes = draw.integers(1, 200, 5) * (draw.random(5) < 0.7)
    given = arrays(sizes.sum() + draw.integers(150), *(64 * draw.integers(2, 9, 2)), len(sizes))
    ours, theirs = both(sizes)
    device = dataclasses.replace(H100, sm_count=(2, 3)[seed])
    assert_matches(
        functools.partial(emulated_on, device, ours.__wrapped__, seed=seed), theirs, *given
    )


@pytest.mark.kernels
def test_transposes_on_every_side():
    def run(function):
        return with_gradients(lambda a, b: function(a.T, b.mT, np.int32([50, 70])).T)

    lhs, rhs, cotangent = arrays(128, 64, 192, 2)
    assert_matches(run(ck.ragged_dot), run(formula), lhs.T, rhs.mT, cotangent.T)


@pytest.mark.kernels
def test_a_nan_stays_in_its_group_and_unused_rows_may_hold_anything():
    (lhs, rhs, cotangent), (ours, theirs) = arrays(40, 16, 16, 2), both([10, 20])
    want, (d_lhs, d_rhs) = in_float64(theirs, lhs, rhs, cotangent)
    for x in lhs, cotangent:
        x[:10] = x[30:] = np.nan
    rhs[0] = np.nan
    got, gradients = ours(lhs, rhs, cotangent)
    for x, truth, first in zip((got, *gradients), (want, d_lhs, d_rhs), (10, 10, 1), strict=True):
        assert_close(x[first:], truth[first:])


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, 0), (None, None, 0)])
def test_vmap_inside_and_outside_a_gradient(axes):
    lhs, rhs, sizes = (
        a if at is None else np.stack([a, a[::-1]], at)
        for a, at in zip((*arrays(7, 4, 3, 2, F32)[:2], np.int32([2, 4])), axes, strict=True)
    )

    def run(function):
        def loss(*xs):
            return jnp.sin(function(*xs)).sum()

        each = jax.vmap(jax.grad(loss, (0, 1)), axes)
        whole = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1))
        return jax.jit(lambda *xs: (each(*xs, sizes), whole(*xs, sizes)))

    assert_matches(run(ck.ragged_dot), run(formula), lhs, rhs, roundings=4)


def test_tangents_second_derivatives_and_remat():
    def derivatives(function):
        product = functools.partial(function, group_sizes=np.int32([1, 2]))
        loss = jax.checkpoint(lambda *xs: jnp.sin(product(*xs)).sum())
        return jax.jit(lambda *xs: (jax.jvp(product, xs, xs), jax.hessian(loss, (0, 1))(*xs)))

    assert_matches(
        derivatives(ck.ragged_dot), derivatives(formula), *arrays(4, 2, 3, 2, F32)[:2], roundings=8
    )


@pytest.mark.parametrize("is_outside", [False, True])
def test_with_kernels_takes_it_over_with_its_gradients(is_outside):
    product = functools.partial(lax.ragged_dot, group_sizes=np.int32([3, 9]))
    ours = (
        ck.with_kernels(with_gradients(product))
        if is_outside
        else with_gradients(ck.with_kernels(product))
    )
    given = arrays(16, 8, 24, 2, F32)
    assert [plan.op for plan in ck.explain(ours, *given).plans] == ["ragged_dot"] * 3
    assert_matches(ours, both([3, 9])[1], *given)


@pytest.mark.parametrize("dtypes", [(BF16, None), (BF16, F32), ("int8", "int32")])
def test_types_follow_jaxs(dtypes):
    given = jnp.ones((4, 3), dtypes[0]), jnp.ones((2, 3, 5), dtypes[0]), jnp.int32([1, 2])
    got, want = (
        f(*given, preferred_element_type=dtypes[1]) for f in (ck.ragged_dot, lax.ragged_dot)
    )
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((like(4, 8), like(2, 9, 8), like(2, dtype="int32")), "lhs must be"),
        ((like(4, 8), like(2, 8, 9), like(3, dtype="int32")), "group_sizes must be"),
        ((like(4, 8), like(2, 8, 9), like(2, dtype=F32)), "group_sizes must be integers"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(ck.ragged_dot, *arguments)
