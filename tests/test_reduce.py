import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.reduce import selector
from cubek_jax._plan.device import H100
from support import BF16, F16, F32, assert_close, assert_matches, like, normal, only_plan, wide

OPS = "sum", "mean", "max"
ROUTINES = "unit", "plane", "cube"


def check(op, x, axis, **options):
    got = getattr(ck, op)(x, axis, **options)
    assert got.dtype == jax.eval_shape(lambda: getattr(jnp, op)(x, axis)).dtype
    want = getattr(np, op)(wide(x), axis)
    if jnp.issubdtype(got.dtype, jnp.floating) and op != "max":
        assert_close(got, want)
    else:
        np.testing.assert_array_equal(wide(got), want, strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [1, 8, 32, 129])
def test_tiny_arrays(size):
    check("sum", normal(size, dtype=F32), None)


@pytest.mark.kernels
@pytest.mark.parametrize("routine", ROUTINES)
@pytest.mark.parametrize(
    ("op", "shape", "axis", "dtype"),
    [
        ("sum", (6, 1000), 1, F32),
        ("max", (130, 7), -1, BF16),
        ("mean", (2, 70, 136), 1, F16),
        ("max", (45, 3), 0, F32),
        ("sum", (3, 5, 12), (0, 2), BF16),
    ],
)
def test_every_routine(routine, op, shape, axis, dtype):
    x = normal(*shape, dtype=dtype) - dtype(5)  # All negative, so a stray zero would win a max.
    check(op, np.asarray(x), axis, strategy=ck.Inferred(ck.ReduceHints(routine=routine)))


@pytest.mark.kernels
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("length", "dtype"), [(1043, BF16), (4097, F16), (523, F32), (2085, "int8")]
)
def test_misaligned_rows_count_each_element_once(length, dtype, splits):
    x = np.random.default_rng(0).integers(1, 100, (9, length)).astype(dtype)
    strategy = ck.Forced(ck.ReduceBlueprint(routine="cube", splits=splits))
    got = ck.sum(x, 1, dtype=F32, strategy=strategy)
    np.testing.assert_array_equal(wide(got), wide(x).sum(1))


@pytest.mark.kernels
def test_a_vocabulary():
    check("max", normal(3, 50257), 1)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(24))
def test_random_problems_and_blueprints(seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice([1, 2, 3, 8, 13, 36])) for _ in range(random.integers(4))]
    axis = tuple(i for i in range(len(shape)) if random.random() < 0.6)
    op, dtype = (
        OPS[seed % 3],
        random.choice(["bfloat16", "float32", "int8", "uint16", "int32", "bool"]),
    )
    x = np.asarray(random.integers(0, 100, shape) - 50 * (dtype[0] != "u")).astype(dtype)
    if "float" in dtype and seed % 2:
        x.flat[random.integers(x.size)] = random.choice([np.nan, np.inf, -np.inf])
    blueprint = ck.ReduceBlueprint(
        routine=str(random.choice(ROUTINES)),
        loads=random.integers(1, 9),
        splits=random.integers(1, 4),
    )
    check(op, x, axis, strategy=ck.Forced(blueprint))


@pytest.mark.usefixtures("either_way")
def test_accumulation_is_wide():
    means = ck.mean(jnp.arange(1024, dtype=F16).reshape(2, 512), 1)
    np.testing.assert_array_equal(means, np.array([255.5, 767.5], F16), strict=True)
    assert ck.sum(jnp.ones(4096, BF16)) == 4096
    np.testing.assert_array_equal(ck.sum(jnp.ones(300, "int8")), np.int32(300), strict=True)
    assert ck.mean(jnp.full(4, 2**30)) == 2**30


@pytest.mark.kernels
def test_partial_results_are_wide():
    x = jnp.full((2, 3, 2048), 60000, F16).at[1].set(-60000)
    np.testing.assert_array_equal(ck.sum(x, (0, 2)), np.zeros(3))


@pytest.mark.usefixtures("either_way")
def test_max_of_nan_and_infinities():
    x = jnp.array([[3, jnp.nan, 1, 5], [-jnp.inf] * 4, [1, jnp.inf, 2, 3]])
    np.testing.assert_array_equal(ck.max(x, 1), [np.nan, -np.inf, np.inf])


@pytest.mark.usefixtures("either_way")
def test_ties_share_the_gradient_of_max():
    np.testing.assert_array_equal(jax.grad(ck.max)(jnp.array([1.0, 3, 3])), [0, 0.5, 0.5])
    assert (jax.grad(ck.max)(jnp.ones(512, BF16)) == 1 / 512).all()
    assert jnp.isnan(jax.grad(ck.max)(jnp.array([1.0, jnp.nan]))).all()


@pytest.mark.usefixtures("either_way")
def test_a_losers_infinite_tangent_does_not_reach_max():
    assert jax.jvp(ck.max, (jnp.array([0.0, 2]),), (jnp.array([jnp.inf, 0.25]),)) == (2, 0.25)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("op", OPS)
def test_derivatives(op):
    def derivatives(module):
        def run(x, tangent, cotangent):
            reduce = functools.partial(getattr(module, op), axis=(0, 2), keepdims=True)
            return jax.jvp(reduce, (x,), (tangent,)), jax.vjp(reduce, x)[1](cotangent)

        return run

    args = normal(3, 4, 10).round(), normal(3, 4, 10, seed=1), normal(1, 4, 1)
    assert_matches(derivatives(ck), derivatives(jnp), *args)


KEEP = np.array([[True, False, True], [False, False, False]])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("sum", BF16, dict(axis=1, where=KEEP, initial=2.5, keepdims=True)),
        ("sum", BF16, dict(axis=[0], dtype=F32)),
        ("sum", F32, dict(axis=np.int64(1), dtype="int8")),
        ("sum", "int8", dict(axis=0, dtype="int8")),
        ("sum", "int32", dict(axis=1, dtype=bool)),
        ("sum", bool, dict(initial=3)),
        ("sum", "uint8", dict(axis=())),
        ("mean", F32, dict(axis=1, where=KEEP)),
        ("mean", F16, dict(axis=0, where=KEEP[0], keepdims=True)),
        ("mean", "int32", dict(axis=0, dtype="int32")),
        ("mean", bool, dict(axis=0)),
        ("max", F32, dict(axis=1, where=KEEP, initial=-7.0)),
        ("max", "int8", dict(axis=1, where=KEEP, initial=0)),
        ("max", bool, dict(axis=1, where=KEEP, initial=False)),
    ],
)
def test_arguments_follow_jnp(op, dtype, options):
    x = np.array([[101.5, 4, 0], [90, 7, 3]]).astype(dtype)
    got, want = getattr(ck, op)(x, **options), getattr(jnp, op)(x, **options)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(wide(got), wide(want), strict=True)


@pytest.mark.usefixtures("either_way")
def test_where_hides_a_nan_from_the_gradient():
    x, keep = jnp.array([jnp.nan, 2.0, 4.0]), jnp.array([False, True, True])
    value, gradient = jax.value_and_grad(lambda x: ck.mean(x, where=keep))(x)
    assert value == 3
    np.testing.assert_array_equal(gradient, [0, 0.5, 0.5])


@pytest.mark.parametrize("name", ["auto", "kernel", "interpret", "xla"])
def test_an_empty_axis(name):
    x = jnp.ones((2, 0))
    with ck.implementation(name):
        np.testing.assert_array_equal(ck.sum(x, 1), [0, 0])
        np.testing.assert_array_equal(ck.mean(x, 1), [np.nan, np.nan])
        np.testing.assert_array_equal(ck.max(x, 1, initial=4), [4, 4])
        assert ck.max(x, 0).shape == (0,)
        with pytest.raises(ValueError, match="zero-size"):
            ck.max(x, 1)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "options", [dict(axis=2), dict(axis=(0, 0)), dict(axis=0.5), dict(where=np.ones(4, bool))]
)
def test_mistakes_raise_what_jnp_raises(op, options):
    x = jnp.ones((2, 3))
    with pytest.raises((TypeError, ValueError, IndexError)) as expected:
        getattr(jnp, op)(x, **options)
    with pytest.raises(expected.type):
        getattr(ck, op)(x, **options)


@pytest.mark.parametrize(
    ("fields", "message"), [(dict(loads=9), "loads=9.*8"), (dict(splits=9000), "9000.*8192")]
)
def test_illegal_blueprints(fields, message):
    strategy = ck.Forced(ck.ReduceBlueprint(routine="plane", **fields))
    with pytest.raises(ck.InvalidBlueprintError, match=message):
        jax.eval_shape(functools.partial(ck.sum, strategy=strategy), like(64))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2**27,), 0), ((32768, 4096), 0), ((32768, 4096), 1), ((4, 2**24), 1), ((2**21, 64), 1)],
)
def test_large_inputs_fill_the_device(shape, axis):
    plan = only_plan(functools.partial(ck.sum, axis=axis), like(*shape), device="h100")
    first, *later = selector.passes(plan.problem, H100, plan.blueprint)
    assert np.prod(first.grid) >= 4 * H100.sm_count
    assert len(later) <= 1
