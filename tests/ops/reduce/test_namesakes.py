"""The reductions take what their namesakes take, in the same order."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from support import F32, assert_matches, normal

NAMESAKES = {
    **{x: getattr(jnp, x) for x in ("sum", "prod", "mean", "max", "min", "any", "all")},
    **{x: getattr(jnp, x) for x in ("argmax", "argmin", "matmul")},
    **{x: getattr(jax.nn, x) for x in ("logsumexp", "softmax", "log_softmax")},
    "dot_product_attention": jax.nn.dot_product_attention,
    "dot_general": jax.lax.dot_general,
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_signatures_agree(name):
    ours, theirs = (inspect.signature(f).parameters for f in (getattr(ck, name), NAMESAKES[name]))
    positional = [
        [n for n, x in each.items() if x.kind < x.KEYWORD_ONLY] for each in (ours, theirs)
    ]
    assert positional[0][1:] == positional[1][1:]
    assert set(theirs) - set(ours) <= {"a", "reduction_order"}


def test_a_stands_for_x():
    x = np.arange(6, dtype=np.int8).reshape(2, 3)
    assert ck.sum(a=x, axis=1).tolist() == ck.sum(x=x, axis=1).tolist() == [3, 12]
    with pytest.raises(TypeError, match="a= stands for x="):
        ck.sum(x, a=x)


def test_integers_need_not_be_promoted(either_way):
    x = np.full((2, 3), 100, np.int8)
    ours, theirs = (f(x, 1, None, None, True, 1, None, False) for f in (ck.sum, jnp.sum))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_out_sharding():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    with jax.set_mesh(mesh):
        for function in ck.sum, ck.max:
            out = function(jnp.ones((4, 4), out_sharding=P(None, "x")), 1, out_sharding=P("x"))
            assert jax.typeof(out).sharding.spec == P("x")


@pytest.mark.parametrize("return_sign", [False, True])
def test_a_weighted_logsumexp(return_sign, either_way):
    x, b = normal(5, 9, dtype=F32) * 30, normal(9, dtype=F32, seed=1)
    b, where = b if return_sign else abs(b), np.arange(9) != 4

    def with_gradients(function):
        def run(x, b):
            out, pullback = jax.vjp(
                lambda *y: function(y[0], 1, y[1], True, return_sign, where), x, b
            )
            return out, pullback(jax.tree.map(jnp.ones_like, out))

        return jax.jit(run)

    assert_matches(
        with_gradients(ck.logsumexp), with_gradients(jax.nn.logsumexp), x, b, roundings=4
    )
