"""Tests what only a real GPU can judge."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._cli.cases.case import OURS, XLA, BenchCase
from cubek_jax._cli.timed import timing
from support import BF16, F32, assert_close, like, normal, wide

pytestmark = pytest.mark.gpu


def test_past_two_to_the_31_elements():
    x = jax.jit(lambda: jnp.zeros((16385, 131072), BF16).at[-1, 7].set(1))()
    np.testing.assert_array_equal(np.flatnonzero(ck.sum(x, 1)), [16384])
    np.testing.assert_array_equal(np.flatnonzero(ck.max(x, 0)), [7])
    assert ck.argmax(x, 1)[-1] == ck.argmax(ck.softmax(x, scale=9.0)[-1]) == 7
    assert ck.sum(ck.scale_and_mask(x, 3.0, ck.masks.Causal(), fill=0)) == 3


def test_a_batch_of_70000():
    a, b = normal(70_000, 8, 16), normal(70_000, 16, 8)
    assert_close(ck.matmul(a, b), wide(a) @ wide(b))


def test_twenty_gradients_have_the_same_bits():
    def loss(a, b, scale):
        scores = ck.scale_and_mask(ck.matmul(a, b), scale, ck.masks.Causal())
        return ck.sum(ck.max(ck.softmax(scores), 1))

    gradient = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    args = normal(4096, 1024), normal(1024, 4096), F32(0.1)
    chex.assert_trees_all_equal(*(gradient(*args) for _ in range(20)))


def test_bench_takes_device_time():
    case = BenchCase("sum", (like(1024, 1024),), {OURS: [ck.sum], XLA: [jnp.sum]})
    assert timing.Contest(case).measure()["timer"] == timing.DEVICE_TIME


@pytest.mark.filterwarnings("error:ck.autotune.*(other values|not run|left untuned|CUPTI)")
def test_autotune():
    a, b = normal(512, 1024), normal(1024, 256)
    with ck.autotune(ck.matmul, a, b, budget_seconds=20):
        assert ck.explain(ck.matmul, a, b).plans[0].reason == "tuned"
        assert_close(ck.matmul(a, b), wide(a) @ wide(b))
