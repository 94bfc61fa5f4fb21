"""What a call costs the host: traces, transfers, and the size of a module."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.reduce import api
from support import like, only_plan


def test_an_eager_call_is_traced_once(monkeypatch):
    traces, usual = [], api.result_of
    monkeypatch.setattr(api, "result_of", lambda *x, **y: traces.append(x) or usual(*x, **y))
    for value in range(3):
        assert ck.sum(jnp.full((7, 13), value), (1,), initial=value)[0] == 14 * value
    assert len(traces) == 1


def test_equal_options_of_two_kinds_are_told_apart():
    x, hidden = jnp.ones(2), jnp.zeros(2, bool)
    fills = [ck.scale_and_mask(x, 1.0, hidden, fill=zero)[0] for zero in (0.0, -0.0)]
    assert list(np.signbit(fills)) == [False, True]


def test_a_mask_object_that_changes_is_read_again():
    @dataclasses.dataclass(eq=False)
    class From(ck.masks.Mask):
        first: int

        def should_mask(self, row, col):
            return col >= self.first

    mask = From(1)
    assert ck.softmax(jnp.zeros((1, 2)), where=mask).tolist() == [[1, 0]]
    mask.first = 2
    assert ck.softmax(jnp.zeros((1, 2)), where=mask).tolist() == [[0.5, 0.5]]


ROW_OPERATIONS = [
    "sum",
    "prod",
    "mean",
    "max",
    "min",
    "max_abs",
    "logsumexp",
    "softmax",
    "log_softmax",
]


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(ck, name) for name in ROW_OPERATIONS),
        lambda x: ck.log_softmax(x, where=ck.masks.Causal()),
        lambda x: ck.linear(x, x, activation="gelu"),
        lambda x: ck.dot_product_attention(x, x, x, is_causal=True),
    ],
)
def test_eager_calls_and_gradients_transfer_nothing(function):
    x = jnp.ones((4, 4, 4))
    cotangent = function(x)
    jax.clear_caches()
    with jax.transfer_guard("disallow"):
        function(x)
        (gradient,) = jax.vjp(function, x)[1](cotangent)
    assert gradient.shape == x.shape


def test_equal_layers_share_their_kernels():
    def model(x, weights):
        for weight in weights:
            x = ck.dot_product_attention(x, x, ck.matmul(x, weight) + x)
        return x.astype(jnp.float32).sum()

    def kernels(layers):
        with ck.implementation("kernel"):
            step = jax.jit(jax.grad(model, (0, 1)))
            arguments = like(1, 128, 2, 64), [like(64, 64)] * layers
            exported = jax.export.export(step, platforms=["cuda"])(*arguments)
        return exported.mlir_module().count("mosaic_gpu_v2")

    assert 0 < kernels(3) == kernels(12)


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (ck.softmax, [like(2**20, 2**20, 1024)]),
        (lambda x: ck.scale_and_mask(x, 0.5), [like(2**20, 2**20, 1024)]),
        (lambda x: ck.sum(x, 2), [like(2**20, 2**20, 1024)]),
        (ck.matmul, [like(2**20, 2**20, 64), like(64, 2**20)]),
        (ck.dot_product_attention, [like(2**20, 2**20, 64, 64)] * 3),
    ],
)
def test_a_call_past_the_kernels_limits_falls_back(function, operands):
    plan = only_plan(function, *operands)
    assert plan.blueprint is None
    assert re.search(r"214\d{7}", plan.reason)
    with ck.implementation("kernel"), pytest.raises(ck.KernelUnavailableError):
        jax.eval_shape(function, *operands)
