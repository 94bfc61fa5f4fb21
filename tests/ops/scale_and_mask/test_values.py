import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from support import BF16, F16, F32, assert_close, assert_matches, like, normal, wide


def plain(x, scale, keep, fill=-jnp.inf):
    return jnp.where(keep, x * scale, fill)


def with_gradients(function):
    def run(x, scale, keep, cotangent):
        result, pullback = jax.vjp(lambda x, scale: function(x, scale, keep), x, scale)
        return result, pullback(cotangent)

    return jax.jit(run)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [1, 8, 32, 129])
def test_tiny_arrays(size):
    x, keep = normal(size, dtype=F32), normal(size, seed=1) > 0
    np.testing.assert_array_equal(ck.scale_and_mask(x, 0.3, keep), plain(x, 0.3, keep), strict=True)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("shape", "mask_shape", "dtype"),
    [
        ((3, 1025), (3, 1025), F32),
        ((6, 1000), (1000,), BF16),
        ((70, 24), (70, 1), F16),
        ((2, 3, 9, 16), (2, 1, 1, 16), BF16),
        ((2, 3, 9, 5), (3, 1, 5), F32),
        ((5, 1), (2, 5, 8), F32),
        ((40,), (), BF16),
        ((), (), F32),
    ],
)
def test_array_masks_broadcast_with_gradients(shape, mask_shape, dtype):
    x, keep = normal(*shape, dtype=dtype), np.asarray(normal(*mask_shape, seed=1) > -0.5)
    cotangent = normal(*np.broadcast_shapes(shape, mask_shape), dtype=dtype, seed=2)
    args = x, np.asarray(0.375, dtype), keep, cotangent
    assert_matches(with_gradients(ck.scale_and_mask), with_gradients(plain), *args)


@pytest.mark.usefixtures("either_way")
def test_a_hidden_nan_reaches_neither_result_nor_gradient():
    x, keep = jnp.array([jnp.nan, 2.0]), jnp.array([False, True])
    np.testing.assert_array_equal(ck.scale_and_mask(x, 3, keep, fill=0), [0, 6])
    _, pullback = jax.vjp(lambda x, s: ck.scale_and_mask(x, s, keep, fill=0), x, 3.0)
    dx, dscale = pullback(jnp.array([jnp.inf, 1.0]))
    np.testing.assert_array_equal(dx, [0, 3])
    assert dscale == 2
    _, tangent = jax.jvp(lambda s: ck.scale_and_mask(x, s, keep), (3.0,), (1.0,))
    np.testing.assert_array_equal(tangent, [0, 2])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("fill", [0.0, -0.0, np.nan, np.inf, 7, jnp.finfo(BF16).min], ids=str)
def test_fills(fill):
    got = ck.scale_and_mask(jnp.ones(2, BF16), 2.0, np.array([True, False]), fill=fill)
    assert np.asarray(got)[0] == 2
    np.testing.assert_equal(float(got[1]), float(fill))  # Tells -0.0 from 0.0.


@pytest.mark.usefixtures("either_way")
def test_the_scale_is_not_rounded_to_16_bits():
    x = normal(256)
    np.testing.assert_array_equal(
        ck.scale_and_mask(x, 0.1), (x.astype(F32) * F32(0.1)).astype(BF16)
    )


@pytest.mark.kernels
def test_a_traced_scale_compiles_once_and_an_f32_one_widens():
    x, traces = normal(4, 32), []

    @jax.jit
    def scaled(scale):
        traces.append(scale)
        return ck.scale_and_mask(x, scale)

    for scale in 0.5, -3.0:
        got = scaled(F32(scale))
        assert got.dtype == F32
        assert_close(got, wide(x) * scale)
    assert len(traces) == 1


@pytest.mark.kernels
@pytest.mark.parametrize("loads", [1, 3, 8])
def test_forced_loads(loads):
    x, strategy = normal(37, 520), ck.Forced(ck.ScaleAndMaskBlueprint(loads=loads))
    got = ck.scale_and_mask(x, 2.0, ck.masks.Causal(), strategy=strategy)
    assert_close(got, np.where(np.tri(37, 520), wide(x) * 2, -np.inf))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_mapped_axes(seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice([1, 2, 3, 8, 13, 24])) for _ in range(2)]
    shapes = [shape, [], [n if random.random() < 0.6 else 1 for n in shape]]
    axes = [int(random.integers(len(s) + 1)) if random.random() < 0.6 else None for s in shapes]
    x, scale, keep = (
        normal(*(s if at is None else [*s[:at], 3, *s[at:]]), dtype=F32, seed=seed)
        for s, at in zip(shapes, axes, strict=True)
    )
    ours, theirs = (
        with_gradients(jax.vmap(f, axes, axis_size=3)) for f in (ck.scale_and_mask, plain)
    )
    assert_matches(ours, theirs, x, scale, keep > 0, normal(3, *shape, dtype=F32))


@pytest.mark.parametrize(
    ("dtype", "scale", "fill"),
    [
        (BF16, 2, 0),
        (BF16, F16(2), 0),
        (F16, 0.5, F32(-1e30)),
        ("int32", 2, -np.inf),
        ("int8", 2, 0),
    ],
)
def test_dtypes_follow_jnp(dtype, scale, fill):
    x, keep = jnp.arange(4, dtype=dtype), np.array([True, False, True, True])
    got = ck.scale_and_mask(x, scale, keep, fill=fill)
    np.testing.assert_array_equal(got, plain(x, scale, keep, fill), strict=True)


def test_an_empty_array():
    with ck.implementation("kernel"):
        assert ck.scale_and_mask(jnp.ones((0, 4)), 2.0, ck.masks.Causal()).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(scale=np.ones(4)), ValueError, r"scale must be a scalar, got shape \(4,\)"),
        (dict(mask=np.ones(3, bool)), ValueError, r"mask of shape \(3,\).*\(4,\)"),
        (dict(mask=np.zeros(4)), TypeError, "mask must be boolean"),
        (dict(mask=[True] * 4), TypeError, "mask must be an array"),
        (dict(mask=ck.masks.Causal()), ValueError, "rows and columns"),
        (dict(mask=ck.masks.Causal), TypeError, "instance"),
        (dict(fill=np.ones(4)), TypeError, "fill must be a real scalar"),
        (
            dict(strategy=ck.Inferred(ck.ScaleAndMaskHints(loads=9))),
            ck.InvalidBlueprintError,
            "9.*8",
        ),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(ck.scale_and_mask, **{"scale": 2.0} | arguments), like(4))


def test_a_traced_fill_is_refused():
    with pytest.raises(TypeError, match="fill must be a constant"):
        jax.jit(lambda fill: ck.scale_and_mask(jnp.ones(4), 2.0, fill=fill))(0.0)
