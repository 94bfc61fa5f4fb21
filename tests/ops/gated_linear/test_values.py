"""`gated_linear`, against its formula in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import BF16, F16, F32, assert_matches, like, normal, with_gradients


def formula(x, gate, up, activation="silu", **_):
    return (getattr(jax.nn, activation)(x @ gate) if activation else x @ gate) * (x @ up)


def arrays(rows, depth, columns, dtype=BF16):
    gate, up = ((normal(depth, columns, seed=n) / depth**0.5).astype(dtype) for n in (0, 1))
    return normal(*rows, depth, dtype=dtype), gate, up


def assert_right(given, **options):
    """Both products are rounded for the backward pass, and so are their gradients."""
    pair = (functools.partial(f, **options) for f in (ck.gated_linear, formula))
    cotangent = normal(*given[0].shape[:-1], given[1].shape[1], dtype=given[0].dtype, seed=2)
    assert_matches(*map(with_gradients, pair), *given, cotangent, roundings=8)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "options"),
    [
        ((2, 70), 136, 200, BF16, {}),
        ((9,), 32, 1, F16, {"activation": None}),
        ((20,), 24, 50, F32, {"precision": "highest", "activation": "relu"}),
    ],
)
def test_values_and_gradients(rows, depth, columns, dtype, options, either_way):
    assert_right(arrays(rows, depth, columns, dtype), **options)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2))
def test_random_shapes_are_rounded_once(seed):
    rows, depth, columns = np.random.default_rng(seed).integers(2, 400, 3)
    pair = (
        functools.partial(f, activation=("gelu", "relu")[seed]) for f in (ck.gated_linear, formula)
    )
    assert_matches(*pair, *arrays((rows,), depth, columns, (BF16, F16)[seed]))


@pytest.mark.kernels
@pytest.mark.parametrize("activation", ["silu", "gelu", "relu"])
def test_the_gates_gradient_is_the_epilogue_of_the_matmul_before_it(activation):
    def run(gated, matmul):
        def block(x, gate, up, down):
            return matmul(gated(x, gate, up, activation=activation), down)

        return with_gradients(block)

    given = (
        *arrays((72,), 64, 128, F16),
        normal(128, 64, dtype=F16) / F16(8),
        normal(72, 64, dtype=F16),
    )
    ours = run(ck.gated_linear, ck.matmul)
    ops = [plan.op for plan in ck.explain(ours, *given).plans]
    assert "matmul_gate_gradient" in ops
    assert "gate_gradient" not in ops
    assert_matches(ours, run(formula, jnp.matmul), *given, roundings=8)


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, 0), (None, None, 2)])
def test_vmap_inside_and_outside_a_gradient(axes):
    given = (
        a if at is None else np.stack([a, a[::-1]], at)
        for a, at in zip(arrays((5,), 8, 11, F32), axes, strict=True)
    )

    def both(function):
        def loss(*xs):
            return jnp.sin(function(*xs)).sum()

        each = jax.vmap(jax.grad(loss, (0, 1, 2)), axes)
        whole = jax.grad(lambda *xs: jax.vmap(loss, axes)(*xs).sum(), (0, 1, 2))
        return jax.jit(lambda *xs: (each(*xs), whole(*xs)))

    assert_matches(both(ck.gated_linear), both(formula), *given, roundings=4)


def test_tangents_second_derivatives_and_remat():
    def derivatives(function):
        loss = jax.checkpoint(lambda *xs: jnp.sin(function(*xs)).sum())
        return jax.jit(lambda *xs: (jax.jvp(function, xs, xs), jax.hessian(loss, (1, 2))(*xs)))

    assert_matches(
        derivatives(ck.gated_linear), derivatives(formula), *arrays((3,), 2, 3, F32), roundings=8
    )


def test_it_saves_its_products_only_under_a_derivative_and_reads_transposes_in_place():
    def transposed(x, gate, up):
        return ck.gated_linear(x, gate.T, up.T)

    given = like(512, 256), like(1024, 256), like(1024, 256)
    (plan,) = ck.explain(transposed, *given).plans
    assert repr(plan.problem.signature) == "ak,nk,nk->an"
    assert (
        len(ck.explain(lambda *xs: jax.vjp(transposed, *xs), *given).plans[0].problem.results) == 3
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((like(4, 8), like(8, 9), like(8, 9)), {"activation": "tanh"}, "activation must be"),
        ((like(4, 8), like(8, 9), like(8, 7)), {}, "up_weight must have the shape"),
        ((like(4, 8), like(9, 8), like(9, 8)), {}, "gate_weight must be"),
        (
            (like(4, 256), *[like(256, 9)] * 2),
            {"strategy": ck.Inferred(ck.MatmulHints(splits=2))},
            "splits",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(ck.gated_linear, **options), *arguments)
