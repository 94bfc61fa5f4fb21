"""Promotion, weak types and unusual dtypes follow the namesakes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from support import BF16, F32, wide

KEEP = np.array([True, False])
OPS = "sum", "prod", "mean", "max", "min", "argmax", "argmin", "any", "all"
DTYPES = [bool, "int8", "uint32", BF16, "float16", F32, "complex64"]


def operands():
    values = np.array([[3, 1], [2, 4]])
    return [jnp.full((2, 2), 2.0), jnp.full((2, 2), 2), *(jnp.asarray(values, d) for d in DTYPES)]


def products(numpy, lax):
    numbers = (((0,), (0,)), ((), ()))
    return (
        numpy.matmul,
        functools.partial(numpy.einsum, "ij,kj"),
        functools.partial(lax.dot_general, dimension_numbers=numbers),
    )


def assert_same(got, want):
    assert jax.typeof(got) == jax.typeof(want)
    np.testing.assert_array_equal(got, want)


@pytest.mark.sampled
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("first", range(2 + len(DTYPES)))
def test_every_pair_of_types(x64, first):
    def pairs(every):
        a = every[first]
        for b in every:
            for ours, theirs in zip(products(ck, ck), products(jnp, lax), strict=True):
                try:
                    product = theirs(a, b)
                except TypeError:  # It refuses a weak integer beside a narrower one.
                    with pytest.raises(TypeError):
                        ours(a, b)
                else:
                    yield ours(a, b), product
            scale = b[0, 0]
            yield ck.scale_and_mask(a, scale, KEEP), jnp.where(KEEP, a * scale, -jnp.inf)
        for op in OPS:
            if not (op.startswith("arg") and a.dtype == "complex64"):
                yield getattr(ck, op)(a, 0), getattr(jnp, op)(a, 0)
        for op in "logsumexp", "softmax", "log_softmax":
            if a.dtype != bool:
                got, want = getattr(ck, op)(a, 0), getattr(jax.nn, op)(a, 0)
                assert jax.typeof(got) == jax.typeof(want)

    with jax.enable_x64(x64), ck.implementation("xla"):
        for got, want in jax.jit(lambda every: list(pairs(every)))(operands()):
            assert_same(got, want)


@pytest.mark.kernels
def test_python_scalars_keep_their_kernel_under_x64():
    with jax.enable_x64(True):
        got = ck.scale_and_mask(jnp.ones((2, 2), BF16), 0.125, ck.masks.Causal(), fill=0)
    np.testing.assert_array_equal(got, np.array([[0.125, 0], [0.125, 0.125]], BF16), strict=True)


def test_casts_happen_where_jnps_do():
    integers, halves = jnp.array([257, 1]), jnp.array([1, 0], BF16)
    assert ck.matmul(integers, halves, preferred_element_type=F32) == 257
    assert ck.matmul(jnp.int8([2, 2]), jnp.array([1.5, 1.5]), preferred_element_type="int32") == 4
    assert ck.sum(jnp.full(3, 257), dtype=BF16) == 768
    np.testing.assert_array_equal(ck.scale_and_mask(jnp.int8([100, 2]), 2, KEEP), [-56, -np.inf])


def test_a_complex_scale_of_a_real_array():
    gradient = jax.grad(lambda x: ck.scale_and_mask(x, 1j, KEEP, fill=0).sum().imag)(jnp.ones(2))
    np.testing.assert_array_equal(gradient, [1, 0])


def test_max_of_a_float_with_no_infinity():
    assert wide(ck.max(jnp.array([1, 2], jnp.float8_e4m3fn), where=KEEP, initial=0)) == 1
