"""`rms_norm` and `layer_norm`, against their formulas in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import BF16, F16, F32, assert_matches, like, normal, only_plan, with_gradients


def rms(x, scale=1):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def layer(x, scale=1, bias=0):
    return rms(x - x.mean(-1, keepdims=True), scale) + bias


NORMS = {"rms": (ck.rms_norm, rms), "layer": (ck.layer_norm, layer)}


def arrays(shape, dtype, weights, weight_dtype=F32):
    """x, the weights, and a cotangent."""
    vectors = (normal(shape[-1], dtype=weight_dtype, seed=n) for n in range(weights))
    return normal(*shape, dtype=dtype), *vectors, normal(*shape, dtype=dtype, seed=1)


def assert_right(ours, theirs, *given):
    assert_matches(with_gradients(ours), with_gradients(theirs), *given)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "weights"),
    [
        ("rms", (2, 37, 576), BF16, 1),
        ("layer", (150, 1001), F16, 2),
        ("layer", (3, 17000), F32, 2),
        ("rms", (5,), F32, 0),
        ("layer", (3, 4096), BF16, 2),
        ("rms", (3, 3072), F16, 1),
    ],
)
def test_values_and_gradients(name, shape, dtype, weights, either_way):
    assert_right(*NORMS[name], *arrays(shape, dtype, weights))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(3))
def test_random_shapes_and_routines(seed):
    draw = np.random.default_rng(seed)
    shape, dtype = (draw.integers(1, 700), 8 * draw.integers(1, 40)), (BF16, F16, F32)[seed]
    strategy = ck.Inferred(ck.ReduceHints(routine=("unit", "plane", "cube")[seed]))
    ours = functools.partial(ck.layer_norm, strategy=strategy)
    assert_right(ours, layer, *arrays(shape, dtype, 2, dtype))


def test_a_large_mean_costs_no_accuracy(either_way):
    x, *others = arrays((4, 1000), F32, 1)
    assert_right(ck.layer_norm, layer, x + F32(1e5), *others)


@pytest.mark.parametrize("axes", [(1, None), (None, 0)])
def test_vmap_inside_and_outside_a_gradient(axes, either_way):
    x = normal(*(9, 2, 16) if axes[0] else (9, 16), dtype=F32)
    scale = normal(*(16,) if axes[0] else (2, 16), dtype=F32)

    def both(norm):
        each = jax.vmap(jax.grad(lambda *xs: jnp.sin(norm(*xs)).sum(), (0, 1)), axes)
        whole = jax.grad(lambda *xs: jnp.sin(jax.vmap(norm, axes)(*xs)).sum(), (0, 1))
        return jax.jit(lambda *xs: (each(*xs), whole(*xs)))

    assert_matches(both(ck.rms_norm), both(rms), x, scale, roundings=2)


def test_tangents_second_derivatives_and_remat():
    def derivatives(norm):
        def loss(*xs):
            return jnp.sin(jax.checkpoint(norm)(*xs)).sum()

        return jax.jit(lambda *xs: (jax.jvp(norm, xs, xs), jax.hessian(loss, (0, 1))(*xs)))

    given = arrays((2, 5), F32, 2)[:3]
    assert_matches(derivatives(ck.layer_norm), derivatives(layer), *given, roundings=8)


def test_types_and_empty_arrays():
    assert ck.rms_norm(jnp.ones((2, 8), BF16), jnp.ones(8, F32)).dtype == BF16
    assert ck.layer_norm(jnp.ones((0, 8)), None, jnp.ones(8)).shape == (0, 8)
    assert "no norm kernel" in only_plan(ck.rms_norm, like(2, 8, dtype="float8_e5m2")).reason


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((like(2, 8, dtype="int32"),), {}, "x must be floating"),
        ((like(),), {}, "x must have an axis"),
        ((like(2, 8), like(2, 8)), {}, r"scale must have shape \(8,\)"),
        ((like(2, 8), like(8), like(4)), {}, r"bias must have shape \(8,\)"),
        ((like(2, 8),), {"epsilon": -1.0}, "epsilon must be"),
        (
            (like(2, 8),),
            {"strategy": ck.Forced(ck.ReduceBlueprint(routine="unit", splits=2))},
            "splits",
        ),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(ck.layer_norm, **options), *arguments)
