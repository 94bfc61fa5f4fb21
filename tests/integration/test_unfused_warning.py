"""On a GPU, `with_kernels` warns of large attention that it leaves unfused, and of nothing else."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._runtime.lowering import warn_once
from support import like

LARGE, SMALL = like(8, 2048, 64), like(8, 256, 64)


def unfusable(x):
    return jax.nn.softmax(jnp.sin(x @ x.mT)) @ x


def warnings_of(function, x, implementation="auto", platform="cuda"):
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught, ck.implementation(implementation):
        warnings.simplefilter("always")
        jax.jit(lambda x: function(x)).trace(x).lower(lowering_platforms=(platform,))
    messages = [str(x.message) for x in caught if x.category is ck.FallbackWarning]
    return [x for x in messages if "with_kernels" in x]


def test_it_warns_once_for_every_layer_and_both_passes():
    layers = ck.with_kernels(lambda x: unfusable(unfusable(x)).sum())
    (message,) = warnings_of(jax.grad(layers), LARGE)
    assert "its logits pass through sin" in message


def test_as_an_error_it_keeps_its_message_and_leaves_the_hook_on():
    warn_once.cache_clear()
    traced = jax.jit(ck.with_kernels(unfusable)).trace(LARGE)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(ck.FallbackWarning, match="through sin"),
    ):
        traced.lower(lowering_platforms=("cuda",))
    assert warnings_of(ck.with_kernels(unfusable), LARGE)


def test_the_size_counts_a_vmap_outside():
    assert len(warnings_of(jax.vmap(ck.with_kernels(unfusable)), LARGE)) == 1


def test_a_backward_pass_inside_gives_one_reason():
    gradient = jax.value_and_grad(lambda x: (jax.nn.softmax(x @ x.mT) @ x).sum())
    (message,) = warnings_of(ck.with_kernels(gradient), LARGE)
    assert "used elsewhere" in message


def test_a_second_matmul_inside_a_checkpoint_is_named():
    function = ck.with_kernels(lambda x: jax.checkpoint(jnp.matmul)(jax.nn.softmax(x @ x.mT), x))
    (message,) = warnings_of(function, LARGE)
    assert "inside a checkpoint" in message


def normed_elu(x):
    x = jax.nn.elu(x @ x.mT)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) @ x


def decoding(cache):
    return jax.nn.softmax(jnp.sin(cache[:, :1] @ cache.mT)) @ cache


def routed(x):
    wide = x @ x.mT
    return wide * jax.nn.softmax(x @ x[0, :64]).max(-1, keepdims=True) @ x


@pytest.mark.parametrize(
    ("function", "x", "options"),
    [
        (unfusable, SMALL, {}),
        (unfusable, LARGE, {"platform": "cpu"}),
        (unfusable, LARGE, {"implementation": "xla"}),
        (lambda x: jax.nn.softmax(x @ x.mT) @ x, LARGE, {}),
        (normed_elu, LARGE, {}),
        (routed, LARGE, {}),
        (decoding, like(64, 4096, 128), {}),
    ],
    ids=[
        "small",
        "no GPU",
        "XLA was asked for",
        "fused",
        "an exp and a norm",
        "a router",
        "decoding",
    ],
)
def test_it_is_otherwise_silent(function, x, options):
    assert not warnings_of(ck.with_kernels(function), x, **options)
