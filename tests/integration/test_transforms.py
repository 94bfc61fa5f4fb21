"""The primitives under JAX's transforms, in any order."""

import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from support import F16, assert_close, assert_matches, like, normal, wide

PLAIN = types.SimpleNamespace(
    matmul=jnp.matmul,
    scale_and_mask=lambda x, scale, mask, fill: jnp.where(
        jnp.tri(*x.shape, dtype=bool), x * scale, fill
    ),
    sum=jnp.sum,
    mean=jnp.mean,
    max=jnp.max,
)
W, X, XS = normal(8, 8, dtype=F16), normal(4, 8, dtype=F16), normal(2, 3, 4, 8, dtype=F16)
ROUNDINGS = 8  # The layer rounds to f16 at each operation, and again on the way back.


def layer(ops):
    def loss(w, x):
        scores = ops.scale_and_mask(ops.matmul(x, w), w[0, 0], ck.masks.Causal(), fill=-1)
        return ops.mean(ops.max(scores, 1) * ops.sum(scores, 1))

    return loss


def scanned(f):
    return lambda w, xs: lax.scan(lambda total, x: (total + f(w, x), None), w[0, 1], xs)[0]


TRANSFORMS = {
    "eager": (lambda f: f, X),
    "eager grad": (lambda f: jax.grad(f, (0, 1)), X),
    "jvp": (lambda f: lambda w, x: jax.jvp(f, (w, x), (w.T, x[::-1])), X),
    "nested vmap": (lambda f: jax.vmap(jax.vmap(f, (None, 0)), (None, 1)), XS),
    "vmap of grad": (lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 0))), XS[0]),
    "grad of vmap": (
        lambda f: jax.grad(lambda w, x: jax.vmap(jax.jit(f), (None, 1))(w, x).sum()),
        XS[:, 0],
    ),
    "grad of scan of remat": (lambda f: jax.jit(jax.grad(scanned(jax.checkpoint(f)))), XS[0]),
    "vmap of remat of scan": (lambda f: jax.vmap(jax.checkpoint(scanned(f)), (None, 0)), XS),
    "hessian": (lambda f: jax.jit(jax.hessian(lambda w, x: f(w.at[0].set(x[0]), x), 1)), X[:2]),
    "grad of grad": (lambda f: jax.jit(jax.grad(lambda w, x: jax.grad(f, 1)(w, x)[1, 2])), X),
    "vmap of cond": (
        lambda f: jax.vmap(
            lambda w, x: lax.cond(x[0, 0] > 0, f, lambda w, x: -f(w, x), w, x), (None, 0)
        ),
        XS[0],
    ),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name):
    transform, x = TRANSFORMS[name]
    assert_matches(transform(layer(ck)), transform(layer(PLAIN)), W, x, roundings=ROUNDINGS)


@pytest.mark.kernels
def test_only_the_cotangent_mapped():
    _, pullback = jax.vjp(ck.matmul, X, W)
    dx, dw = jax.vmap(pullback)(XS[0])
    assert_close(dx, wide(XS[0]) @ wide(W).T)
    assert_close(dw, wide(X).T @ wide(XS[0]))


@pytest.mark.kernels
def test_vmap_over_none_of_the_operands():
    got = jax.vmap(lambda shift: ck.sum(X, 1) + shift, axis_name="batch")(jnp.zeros(2, F16))
    assert_close(got, np.tile(wide(X).sum(1), (2, 1)))


def test_an_unmapped_operand_keeps_its_shape():
    plans = ck.explain(jax.vmap(jax.vmap(ck.matmul, (0, None)), (1, None)), XS, W).plans
    assert [x.shape for x in plans[0].problem.operands] == [XS.shape, W.shape]


def test_gradients_are_our_primitives():
    with ck.implementation("kernel"):
        jaxpr = str(jax.make_jaxpr(jax.grad(layer(ck), (0, 1)))(W, X))
    assert "dot_general" not in jaxpr
    assert (jaxpr.count("cubek_matmul"), jaxpr.count("cubek_scale_and_mask")) == (3, 3)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("setting", ["x64", "strict promotion"])
def test_global_settings(setting):
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    first, second = (jax.enable_x64(True), jax.debug_nans(True)) if setting == "x64" else strict
    with first, second:
        got = jax.jit(jax.grad(layer(ck)))(W, X)
    chex.assert_trees_all_equal(got, jax.jit(jax.grad(layer(ck)))(W, X))


def test_symbolic_shapes_go_to_xla():
    rows = jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(layer(ck)))(W, like(*rows, 8, dtype=F16))
    assert_matches(exported.call, layer(PLAIN), W, X, roundings=ROUNDINGS)


def two_cpus(axis_type):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.emulator
def test_shard_map_sums_a_replicated_weights_gradient_once():
    mesh = two_cpus(jax.sharding.AxisType.Auto)
    matmul = jax.shard_map(
        ck.matmul, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    with ck.implementation("emulate"):
        dx, dw = jax.jit(jax.grad(lambda x, w: matmul(x, w).sum(), (0, 1)))(X, W)
    assert_close(dx, np.ones((4, 8)) @ wide(W).T)
    assert_close(dw, wide(X).T @ np.ones((4, 8)), roundings=3)
