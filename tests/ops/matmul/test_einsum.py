"""`einsum` and `dot_general`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from support import (
    F32,
    assert_matches,
    compiled,
    forced_matmul,
    like,
    normal,
    with_gradients,
    xla_copies,
)

SIZES = dict(b=2, h=3, t=24, s=40, d=32, m=20, n=33, k=18)


def operands_of(subscripts, dtype=jnp.bfloat16):
    inputs = subscripts.split("->")[0].split(",")
    return [normal(*map(SIZES.get, axes), dtype=dtype, seed=i) for i, axes in enumerate(inputs)]


def assert_matches_with_gradients(ours, theirs, *args, roundings=1):
    result = jax.eval_shape(theirs, *args)
    cotangent = normal(*result.shape, dtype=result.dtype, seed=9)
    assert_matches(
        with_gradients(ours), with_gradients(theirs), *args, cotangent, roundings=roundings
    )


@pytest.mark.kernels
@pytest.mark.parametrize(
    "subscripts",
    [
        "mk,nk->mn",
        "km,kn->nm",
        "bthd,bshd->bhts",
        "bhts,bshd->bthd",
        "bthd,hdm->btm",
        "mkb,knb->mnb",
        "bk,bk->b",
        "m,n->mn",
        "mn,mn->mn",
        ",mn->nm",
    ],
)
def test_pairs_with_gradients(subscripts):
    ours, theirs = (functools.partial(einsum, subscripts) for einsum in (ck.einsum, jnp.einsum))
    assert_matches_with_gradients(ours, theirs, *operands_of(subscripts))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("subscripts", "shapes", "optimize"),
    [
        ("ij,jk,kl->il", [(5, 6), (6, 7), (7, 2)], "auto"),
        ("ij,jk,kl", [(5, 6), (6, 7), (7, 2)], False),
        ("ij,jk,kl->li", [(5, 6), (6, 7), (7, 2)], [(0, 2), (0, 1)]),
        ("...ij,...jk", [(3, 1, 4, 5), (2, 5, 6)], "auto"),
        ("ij,jk->ik", [(4, 1), (5, 3)], "auto"),
        ("iij,jk->k", [(3, 3, 4), (4, 5)], "auto"),
        (" ba , aC ", [(3, 4), (4, 5)], "auto"),
        ("ii->i", [(4, 4)], "auto"),
    ],
)
def test_everything_else_that_jnp_takes(subscripts, shapes, optimize):
    args = [normal(*shape, dtype=F32, seed=i) for i, shape in enumerate(shapes)]
    ours, theirs = (
        functools.partial(einsum, subscripts, optimize=optimize, precision="highest")
        for einsum in (ck.einsum, jnp.einsum)
    )
    assert_matches_with_gradients(ours, theirs, *args)


@pytest.mark.parametrize("output", [[], [[2, 0]]])
def test_axes_as_lists(output):
    a, b = jnp.arange(6).reshape(2, 3), jnp.arange(12).reshape(3, 4)
    ours, theirs = (einsum(a, [0, 1], b, [1, 2], *output) for einsum in (ck.einsum, jnp.einsum))
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_dimension_numbers(seed):
    random = np.random.default_rng(seed)
    batch, summed, left, right = (
        list(random.choice([1, 2, 5, 9], random.integers(3))) for _ in range(4)
    )
    shapes, places = [], []
    for sizes in summed + batch + left, summed + batch + right:
        order = random.permutation(len(sizes))
        shapes.append([int(sizes[i]) for i in order])
        places.append(np.argsort(order))
    numbers = [
        [at[part].tolist() for at in places]
        for part in (slice(len(summed)), slice(len(summed), len(summed + batch)))
    ]
    ours, theirs = (
        functools.partial(f, dimension_numbers=numbers) for f in (ck.dot_general, lax.dot_general)
    )
    assert_matches_with_gradients(ours, theirs, normal(*shapes[0]), normal(*shapes[1], seed=1))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("mk,nk->mn", (2048, 1024), (4096, 1024)),
        ("km,kn->mn", (1024, 2048), (1024, 4096)),
        ("mk,kn->nm", (2048, 1024), (1024, 4096)),
        ("bthd,bshd->bhts", (8, 1024, 12, 64), (8, 1024, 12, 64)),
        ("bhts,bshd->bthd", (8, 12, 1024, 1024), (8, 1024, 12, 64)),
    ],
)
def test_no_transposed_copy_forward_or_backward(subscripts, a, b):
    einsum, args = functools.partial(ck.einsum, subscripts), (like(*a), like(*b))
    report = compiled(with_gradients(einsum), *args, jax.eval_shape(einsum, *args))
    assert (report.temporary_bytes, xla_copies(report)) == (0, [])


def test_each_contraction_takes_the_strategy():
    x, strategy = like(128, 128), forced_matmul(32)
    chain = functools.partial(ck.einsum, "ij,jk,kl->il", strategy=strategy)
    assert [plan.blueprint for plan in ck.explain(chain, x, x, x).plans] == [strategy.blueprint] * 2


def test_symbolic_shapes_export_as_xla():
    (rows,) = jax.export.symbolic_shape("rows")
    layer = jax.jit(
        lambda x, w: ck.linear(ck.einsum("mk,nk->mn", x, w), w, w[0], activation="relu")
    )
    exported = jax.export.export(layer, platforms=["cpu"])(like(rows, 4), like(4, 4))
    with jax.default_device(jax.devices("cpu")[0]):
        got = exported.call(jnp.ones((3, 4), jnp.bfloat16), jnp.ones((4, 4), jnp.bfloat16))
    np.testing.assert_array_equal(got, np.full((3, 4), 17))


@pytest.mark.parametrize("spec", [jax.P(), jax.P("x"), jax.P(None, "x")])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ck.matmul, jnp.matmul),
        (functools.partial(ck.einsum, "mk,kn->mn"), functools.partial(jnp.einsum, "mk,kn->mn")),
        tuple(
            functools.partial(f, dimension_numbers=(((1,), (0,)), ((), ())))
            for f in (ck.dot_general, lax.dot_general)
        ),
    ],
)
def test_out_sharding_settles_a_split_contraction(ours, theirs, spec):
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), explicit, devices=jax.devices("cpu")[:2])):
        a = jax.device_put(np.arange(24.0).reshape(4, 6), jax.P(None, "x"))
        b = jax.device_put(np.arange(12.0).reshape(6, 2), jax.P("x"))
        cotangent = jax.device_put(np.arange(8.0).reshape(4, 2), spec)
        got, want = (
            jax.tree.leaves(
                with_gradients(functools.partial(f, out_sharding=spec))(a, b, cotangent)
            )
            for f in (ours, theirs)
        )
    for x, y in zip(got, want, strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.einsum("ij,jk->il", x, x.T),
        lambda m, x: m.einsum("ij,jk->ik", x, x),
        lambda m, x: m.einsum("ij,jk->ik", x),
        lambda m, x: m.einsum("ij,jk->ik", x, [[1.0]] * 3),
        lambda m, x: m.einsum("ij->i", x, out=x),
        lambda m, x: (lax if m is jnp else m).dot_general(x, x, (((0,), (1,)), ((), ()))),
        lambda m, x: (lax if m is jnp else m).dot_general(x, x, (((0,), (0,)), ((0,), (0,)))),
        lambda m, x: (lax if m is jnp else m).dot_general(x, x, (((5,), (0,)), ((), ()))),
    ],
)
def test_mistakes_raise_what_jax_raises(call):
    with pytest.raises((TypeError, ValueError, NotImplementedError)) as expected:
        call(jnp, jnp.ones((2, 3)))
    with pytest.raises(expected.type):
        call(ck, jnp.ones((2, 3)))
