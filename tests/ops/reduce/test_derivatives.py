import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._cli.cases.plain import JAX
from support import BF16, F32, assert_matches, normal, wide, with_gradients

FLOAT_OPS = "sum", "prod", "mean", "max", "min", "max_abs", "logsumexp"


@pytest.mark.usefixtures("either_way")
def test_logsumexp_of_large_and_empty_rows():
    x = jnp.array([[1e30, 1e30], [-1e4, -1e4], [-jnp.inf, -jnp.inf], [jnp.nan, 1], [jnp.nan, 2]])
    keep = jnp.array([[1, 1], [1, 1], [1, 1], [0, 0], [0, 1]], bool)
    got, (gradient,) = with_gradients(lambda x: ck.logsumexp(x, 1, where=keep))(x, jnp.ones(5))
    np.testing.assert_allclose(got, [1e30, np.log(2) - 1e4, -np.inf, -np.inf, 2], rtol=1e-6)
    np.testing.assert_allclose(
        gradient, [[0.5, 0.5], [0.5, 0.5], [0, 0], [0, 0], [0, 1]], rtol=1e-6
    )
    np.testing.assert_array_equal(ck.logsumexp(jnp.array([jnp.inf, jnp.inf, 1])), np.inf)


@pytest.mark.usefixtures("either_way")
def test_a_temperature_on_huge_logits():
    run = jax.jit(jax.value_and_grad(lambda x: ck.logsumexp(x / 0.7)))
    value, gradient = run(F32([1e10, 0]))
    np.testing.assert_allclose([value, *gradient], [1e10 / 0.7, 1 / 0.7, 0], rtol=1e-6)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_producer_that_xla_fuses_changes_nothing(dtype):
    """XLA leaves such a product unrounded. The rows have ties, and sizes from 1 to 1e14."""
    x = normal(15, 8, dtype=F32) * 10.0 ** np.arange(15)[:, None]
    x[::2, 0], x[::2, 1] = x[::2].max(1), x[::2].min(1)
    x, ops = x.astype(dtype), ("logsumexp", "max", "min", "max_abs", "softmax", "log_softmax")

    def derivatives(y):
        pairs = (jax.vjp(functools.partial(getattr(ck, op), axis=1), y) for op in ops)
        return [(z, *pullback(normal(*z.shape, dtype=dtype))) for z, pullback in pairs]

    fused = jax.jit(lambda x: derivatives(x / 0.7))(x)
    apart = jax.jit(derivatives)(jax.jit(lambda x: x / 0.7)(x))
    for op, got, want in zip(ops, fused, apart, strict=True):
        for a, b in zip(got, want, strict=True):
            np.testing.assert_allclose(wide(a), wide(b), 1e-6, 1e-6, equal_nan=False, err_msg=op)


@pytest.mark.usefixtures("either_way")
def test_zeros_in_a_product():
    np.testing.assert_array_equal(jax.grad(ck.prod)(jnp.array([2.0, 0, 3])), [0, 6, 0])
    x = jnp.array([0.0, 0, 3])
    np.testing.assert_array_equal(jax.grad(ck.prod)(x), [0, 0, 0])
    np.testing.assert_array_equal(jax.hessian(ck.prod)(x), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("op", FLOAT_OPS)
def test_second_derivatives_under_a_mask(op):
    options = {"where": np.array([[True, False, True], [False, False, True]])} | (
        {"initial": 0.0} if op in ("max", "min") else {}
    )

    def hessian(reduce):
        return jax.jit(jax.hessian(lambda x: (reduce(x, 1, **options) ** 3).sum()))

    assert_matches(
        hessian(getattr(ck, op)), hessian(getattr(JAX, op)), F32([[1.5, 7, -2], [3, 1, -0.5]])
    )


@pytest.mark.kernels
@pytest.mark.parametrize("in_axes", [(1, None), (None, 0), (2, 0)])
@pytest.mark.parametrize("op", ["sum", "logsumexp"])
def test_vmap_over_x_or_its_mask_with_gradients(op, in_axes):
    x, keep = normal(4, 6, dtype=F32), normal(6) > -0.5
    x, keep = (
        a if axis is None else np.stack([a, np.roll(a, 1), np.roll(a, 2)], axis)
        for a, axis in zip((x, keep), in_axes, strict=True)
    )

    def mapped(reduce):
        return with_gradients(
            lambda x: jax.vmap(lambda x, keep: reduce(x, 1, where=keep), in_axes)(x, keep)
        )

    assert_matches(mapped(getattr(ck, op)), mapped(getattr(JAX, op)), x, normal(3, 4, dtype=F32))


@pytest.mark.usefixtures("either_way")
def test_ties_share_the_gradient_of_max():
    np.testing.assert_array_equal(jax.grad(ck.max)(jnp.array([1.0, 3, 3])), [0, 0.5, 0.5])
    assert (jax.grad(ck.max)(jnp.ones(512, BF16)) == 1 / 512).all()
    assert jnp.isnan(jax.grad(ck.max)(jnp.array([1.0, jnp.nan]))).all()


@pytest.mark.usefixtures("either_way")
def test_a_losers_infinite_tangent_does_not_reach_max():
    assert jax.jvp(ck.max, (jnp.array([0.0, 2]),), (jnp.array([jnp.inf, 0.25]),)) == (2, 0.25)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("op", FLOAT_OPS)
def test_derivatives(op):
    def derivatives(function):
        def run(x, tangent, cotangent):
            reduce = functools.partial(function, axis=(0, 2), keepdims=True)
            return jax.jvp(reduce, (x,), (tangent,)), jax.vjp(reduce, x)[1](cotangent)

        return run

    args = normal(3, 4, 10).round(), normal(3, 4, 10, seed=1), normal(1, 4, 1)
    assert_matches(derivatives(getattr(ck, op)), derivatives(getattr(JAX, op)), *args)


@pytest.mark.usefixtures("either_way")
def test_where_hides_a_nan_from_the_gradient():
    x, keep = jnp.array([jnp.nan, 2.0, 4.0]), jnp.array([False, True, True])
    value, gradient = jax.value_and_grad(lambda x: ck.mean(x, where=keep))(x)
    assert value == 3
    np.testing.assert_array_equal(gradient, [0, 0.5, 0.5])
