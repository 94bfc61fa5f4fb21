"""No rewrite moves work across a rounding, or into an overflow."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import BF16, F16, F32, assert_close, normal, only_plan, wide

pytestmark = pytest.mark.emulator
X, W = normal(64, 128), normal(128, 128)
matmul = functools.partial(ck.matmul, preferred_element_type=F32)


def emulated(function, *inputs):
    with ck.implementation("emulate"):
        return jax.jit(function)(*inputs)


@pytest.mark.parametrize(("size", "scale"), [(1e-9, 2.0**23), (1e5, 1e-5)])
def test_a_scale_stays_before_the_cast_that_it_keeps_in_range(size, scale):
    x, weight = normal(8, 64, 256, dtype=F16), normal(256, 128, dtype=F32) * np.float32(size)

    def function(x, weight):
        return ck.matmul(x, jnp.broadcast_to((weight * scale).astype(F16), (8, 256, 128)))

    got = emulated(function, x, weight)
    assert_close(got, wide(x) @ wide((weight * np.float32(scale)).astype(F16)))


def test_a_scale_stays_before_the_rounding_of_a_dot_algorithm():
    def function(x, eye):
        return ck.matmul(x * 2**-20, eye, precision="F16_F16_F32")

    x = normal(64, 128, dtype=F16).astype(F32)
    assert_close(emulated(function, x * F32(2**20), np.eye(128, dtype=F32)), wide(x))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(("size", "scale"), [(2.0**66, 2.0**-20), (2.0**-80, 2.0**24)])
def test_a_scale_that_keeps_the_sums_in_range_stays_on_its_operand(size, scale, is_traced):
    def function(x, w, traced):
        factor = traced if is_traced else scale
        return matmul(x * factor, w * factor)

    got = emulated(function, X * BF16(size), W * BF16(size), BF16(scale))
    assert_close(got, wide(X) @ wide(W) * (size * scale) ** 2, roundings=4)


def test_a_scale_that_keeps_the_scores_in_range_stays_on_the_queries():
    def function(q, k, v):
        return ck.dot_product_attention(q * 2.0**-66, k, v, scale=1.0)

    q, k, v = (normal(1, 64, 1, 64, seed=seed) for seed in range(3))
    best = (wide(q)[0, :, 0] @ wide(k)[0, :, 0].T).argmax(-1)
    got = emulated(function, q * BF16(2.0**66), k * BF16(2.0**66), v)
    assert_close(got, wide(v)[:, best])


def test_a_divisor_whose_reciprocal_may_underflow_is_left_to_xla():
    def product(x, by):
        return matmul(x, W) / by

    divisor = np.float32(2.0**127)
    unfused = only_plan(product, X, divisor).problem
    assert only_plan(lambda x: product(x, divisor), X).problem == unfused
    assert only_plan(lambda x: product(x, divisor / 2), X).problem != unfused
    # XLA's own division is the reference, because it underflows too in JAX 0.11.2.
    x = X.astype(F32) * F32(2.0**125)
    got = emulated(lambda x, by: ck.softmax(x / by), x, divisor)
    assert_close(got, wide(jax.nn.softmax(jax.jit(jnp.divide)(x, divisor))))


def test_an_integer_bias_is_added_before_the_sums_are_rounded():
    def function(x, bias):
        return ck.linear(x, x.T, bias, preferred_element_type=jnp.int32).astype(F32) / 2

    x = np.full((64, 2048), 127, np.int8)
    x[:, 0] = 2
    bias = np.full(64, 1 - (127**2 * 2047 + 4), np.int32)
    np.testing.assert_array_equal(emulated(function, x, bias), 0.5)


@pytest.mark.parametrize("terms", [128, 8192], ids=["in the kernel", "after a split"])
@pytest.mark.parametrize("scale", [2.0**-30, 1.0, 2.0**12])
def test_a_cast_to_f16_in_an_epilogue_has_its_range(scale, terms):
    def function(x, w):
        return (matmul(x, w) * scale).astype(F16).astype(F32) / scale

    x, w = (np.round(normal(*shape, dtype=F32) * 4) for shape in ((64, terms), (terms, 64)))
    with np.errstate(over="ignore"):
        want = wide((x @ w * F32(scale)).astype(F16)) / scale
    x, w = x.astype(BF16), w.astype(BF16)
    plan = only_plan(function, x, w)
    assert "float16" in plan.problem.epilogue.name
    assert (plan.blueprint.splits > 1) == (terms > 128)
    np.testing.assert_array_equal(emulated(function, x, w), want)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_cast_between_a_masked_scale_and_a_softmax_still_rounds(dtype):
    def function(x):
        return ck.softmax(ck.scale_and_mask(x.astype(F32), 3.0, keep).astype(BF16))

    x, keep = (normal(40, 72, dtype=F32) + 100).astype(dtype), normal(40, 72, seed=1) > -0.5
    logits = (x.astype(F32) * 3).astype(BF16).astype(F32)
    assert_close(emulated(function, x), wide(jax.nn.softmax(logits, where=keep)))
