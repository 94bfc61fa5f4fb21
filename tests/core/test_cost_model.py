"""Compares the cost model with times that other people measured on an H100 SXM.

They are medians, in microseconds, from the autotuning data of tokamax 0.0.18
(https://github.com/openxla/tokamax, Apache License 2.0). Its kernels are not ours, so where their
tile differs from our choice, the estimate is for theirs.
"""

import dataclasses
import functools

import jax
import pytest

import cubek_jax as ck
from support import forced_matmul, like, only_plan

MOST_ERROR = 1.15


def assert_fits(microseconds, function, *arrays):
    ratio = microseconds / 1e6 / only_plan(function, *arrays, device="h100").estimated_seconds
    assert 1 / MOST_ERROR < ratio < MOST_ERROR
    return ratio


def test_large_matmuls_run_at_xlas_rate():
    """These times are of XLA's cross-entropy, nearly all of which is its matmul."""
    timed = {
        (4096, 4096, 151936): 7449,
        (4096, 7168, 128256): 10177,
        (2048, 5120, 151936): 4515,
        (4096, 3840, 262144): 12481,
        (1024, 4096, 128256): 1628,
    }
    ratios = [assert_fits(x, ck.matmul, like(m, k), like(k, n)) for (m, k, n), x in timed.items()]
    assert sum(ratios) / len(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("m", "k", "n", "microseconds"),
    [
        (1048576, 64, 128, 216),
        (1048576, 128, 256, 454),
        (1048576, 128, 512, 887),
        (6400, 384, 1536, 33),
        (25600, 384, 1536, 126),
    ],
)
def test_a_gated_linear_unit(m, k, n, microseconds):
    theirs = forced_matmul(64, (2, 1, 4), (1, 2, 1), cluster=(2, 1))
    function = functools.partial(ck.gated_linear, strategy=theirs)
    assert_fits(microseconds, function, like(m, k), like(k, n), like(k, n))


@pytest.mark.parametrize(
    ("m", "k", "n", "groups", "microseconds"),
    [
        (262144, 4096, 1536, 128, 6658),
        (131072, 7168, 1024, 256, 4220),
        (131072, 2048, 768, 128, 1074),
        (8, 4096, 4096, 8, 87),
    ],
)
def test_a_grouped_matmul(m, k, n, groups, microseconds):
    function = functools.partial(ck.ragged_dot, strategy=forced_matmul(128, stage=(2, 1, 1)))
    assert_fits(microseconds, function, like(m, k), like(groups, k, n), like(groups, dtype="int32"))


@pytest.mark.parametrize(
    ("m", "k", "n", "groups", "microseconds"),
    [
        (262144, 4096, 1536, 128, 4929),
        (262144, 7168, 1024, 256, 6279),
        (131072, 1536, 4096, 128, 2641),
    ],
)
def test_the_gradient_of_a_grouped_matmuls_weight(m, k, n, groups, microseconds):
    def gradient(x, sizes, cotangent):
        linear = functools.partial(ck.ragged_dot, x, group_sizes=sizes)
        return jax.linear_transpose(linear, like(groups, k, n))(cotangent)

    assert_fits(microseconds, gradient, like(m, k), like(groups, dtype="int32"), like(m, n))


@pytest.mark.parametrize(
    ("length", "dim", "whole", "causal"),
    [
        (2048, 64, 569, 399),
        (4096, 64, 1073, 666),
        (16384, 64, 4223, 2192),
        (2048, 128, 453, 280),
        (4096, 128, 843, 484),
        (16384, 128, 3302, 1728),
        (2048, 256, 420, 267),
        (4096, 256, 788, 474),
        (16384, 256, 3023, 1692),
    ],
)
def test_attention(length, dim, whole, causal):
    arrays = [like(16384 // length, length, 2048 // dim, dim)] * 3
    for is_causal, microseconds in (False, whole), (True, causal):
        attend = functools.partial(ck.dot_product_attention, is_causal=is_causal)
        ours = only_plan(attend, *arrays, device="h100").blueprint
        theirs = ck.Forced(dataclasses.replace(ours, persistent=False))
        assert_fits(microseconds, functools.partial(attend, strategy=theirs), *arrays)
