import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.plain import JAX
from cubek_jax._ops.reduce import selector
from support import BF16, F16, F32, assert_close, like, normal, only_plan, wide

OPS = (
    "sum",
    "prod",
    "mean",
    "max",
    "min",
    "max_abs",
    "logsumexp",
    "argmax",
    "argmin",
    "any",
    "all",
)
ROUTINES = "unit", "plane", "cube"


def in_numpy(op, x, axis, **options):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if op == "logsumexp":
            return np.log(np.exp(wide(x)).sum(axis, **options))
        if op == "max_abs":
            return np.abs(wide(x)).max(axis, initial=0, **options)
        return getattr(np, op)(wide(x), axis, **options)


def check(op, x, axis, strategy=None, **options):
    got = getattr(ck, op)(x, axis, strategy=strategy, **options)
    assert got.dtype == jax.eval_shape(lambda: getattr(JAX, op)(x, axis, **options)).dtype
    want = in_numpy(op, x, axis, **options)
    if jnp.issubdtype(got.dtype, jnp.floating) and op in ("sum", "prod", "mean", "logsumexp"):
        assert_close(got, want)
    else:
        np.testing.assert_array_equal(wide(got), wide(want), strict=True)


def suited_to(op, random, shape, dtype):
    """Elements with ties, of which a few decide the result, and whose product stays small."""
    rare = random.random(shape) < 2 / max(shape, default=1)
    signs = np.where(random.random(shape) < 0.5, 1, 1 if np.dtype(dtype).kind == "u" else -1)
    if op == "prod":
        x = signs * np.where(random.random(shape) < 3 / math.prod(shape), 2, 1)
    elif op in ("any", "all"):
        x = signs * 2 * (rare == (op == "any"))
    else:
        x = signs * (random.integers(1, 6, shape) + 5 * rare)
    return np.asarray(x).astype(dtype)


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
    check(op, np.asarray(x), axis, ck.Inferred(ck.ReduceHints(routine=routine)))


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
@pytest.mark.parametrize("routine", ROUTINES)
@pytest.mark.parametrize("op", OPS)
def test_every_operation_under_every_routine(op, routine):
    """The operations alternate between the routine's serial and parallel entries in the catalog."""
    entries = [x for x in ck.reduce_strategies() if x.id.startswith(routine)]
    random, entry = np.random.default_rng(0), entries[OPS.index(op) % 2]
    for shape, axis, dtype in ((1,), 0, F32), ((6, 523), 1, F32), ((2, 19, 12), 1, BF16):
        check(op, suited_to(op, random, shape, dtype), axis, entry.strategy)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2 * len(OPS)))
def test_random_problems_and_blueprints(seed):
    random, op = np.random.default_rng(seed), OPS[seed % len(OPS)]
    shape = [int(random.choice([1, 2, 3, 8, 13, 36])) for _ in range(random.integers(4))]
    dtype = random.choice(["bfloat16", "float16", "float32", "int8", "uint16", "int32", "bool"])
    x, options = suited_to(op, random, shape, dtype), {}
    if "float" in dtype and seed % 2:
        x.flat[random.integers(x.size, size=2)] = random.choice([np.nan, np.inf, -np.inf], 2)
    if op.startswith("arg"):
        axis = random.choice([None, *range(len(shape))])
    else:
        axis = tuple(i for i in range(len(shape)) if random.random() < 0.6)
        if random.random() < 0.5:
            options["where"] = np.asarray(
                random.random([random.choice([n, 1]) for n in shape]) < 0.6
            )
            options |= {"initial": 1} if op in ("max", "min") else {}
    blueprint = ck.ReduceBlueprint(
        routine=str(random.choice(ROUTINES)),
        loads=random.integers(1, 9),
        splits=random.integers(1, 4),
        parallel_output_vectorization=bool(random.integers(2)),
    )
    check(op, x, axis, ck.Forced(blueprint), **options)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_first_nan_or_else_the_first_extreme_wins(op):
    position, sign = getattr(ck, op), 1 if op == "argmax" else -1
    assert position(jnp.array([3, jnp.nan, 1, 5, jnp.nan])) == 1
    assert position(jnp.full(5, -sign * jnp.inf)) == 0
    assert position(sign * jnp.array([-0.0, 0.0])) == 0


@pytest.mark.kernels
@pytest.mark.parametrize("splits", [1, 2, 5])
@pytest.mark.parametrize("routine", ROUTINES)
def test_ties_go_to_the_first_across_threads_tiles_and_splits(routine, splits):
    x = np.full((6, 1031), -np.inf, F32)
    for row, first in enumerate([1, 130, 515, 1030, 700]):
        x[row, first:] = 2
    x[4, 900:] = np.nan
    strategy = ck.Forced(
        ck.ReduceBlueprint(routine=routine, splits=splits, loads=8 if routine == "unit" else 1)
    )
    np.testing.assert_array_equal(ck.argmax(x, 1, strategy=strategy), [1, 130, 515, 1030, 900, 0])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32"])
def test_the_ends_of_an_integer_range(dtype):
    info, nothing = np.iinfo(dtype), np.zeros(3, bool)
    x = np.array([1, info.min, info.max], dtype)
    assert (ck.max(x), ck.min(x), ck.argmax(x), ck.argmin(x)) == (x[2], x[1], 2, 1)
    assert ck.max(x, where=nothing, initial=x[1]) == x[1]
    assert ck.min(x, where=nothing, initial=x[2]) == x[2]
    assert ck.max_abs(x[:2]) == jnp.abs(x[:2]).max() == 1


@pytest.mark.kernels
def test_vmap_of_argmax():
    x = normal(5, 3, 7)
    np.testing.assert_array_equal(jax.vmap(ck.argmax, 1)(x), jax.vmap(jnp.argmax, 1)(x))


def test_the_catalog():
    assert [(entry.id, entry.label) for entry in ck.reduce_strategies()] == [
        ("unit_serial", "Unit (serial)"),
        ("unit_parallel", "Unit (parallel)"),
        ("plane_serial", "Plane independent (serial)"),
        ("plane_parallel", "Plane independent (parallel)"),
        ("cube_serial", "Cube use_planes (serial)"),
        ("cube_parallel", "Cube use_planes (parallel)"),
    ]
    for name, _, strategy in ck.reduce_strategies():
        plan = only_plan(functools.partial(ck.sum, axis=1, strategy=strategy), like(512, 512))
        routine, kind = name.split("_")
        assert strategy.hints.autotune_level is ck.AutotuneLevel.FULL
        assert plan.blueprint.routine == routine
        assert plan.blueprint.parallel_output_vectorization == (kind == "parallel")


def test_a_mask_object_is_refused_by_name():
    for reduce in ck.sum, ck.logsumexp:
        with pytest.raises(TypeError, match=r"where=Causal\(\).*boolean array"):
            reduce(jnp.ones((2, 2)), where=ck.masks.Causal())


def test_a_level_alone_is_no_wish():
    strategy = ck.Inferred(ck.ReduceHints(autotune_level=ck.AutotuneLevel.MINIMAL))
    assert ck.sum(jnp.ones(2, "complex64"), strategy=strategy) == 2


@pytest.mark.parametrize(
    "fields", [dict(autotune_level="full"), dict(parallel_output_vectorization=1)]
)
def test_illegal_hints(fields):
    with pytest.raises(ck.InvalidBlueprintError, match=next(iter(fields))):
        ck.ReduceHints(**fields)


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
        ("min", F16, dict(axis=1, where=KEEP, initial=50.0, keepdims=True)),
        ("min", bool, dict(axis=1, where=KEEP, initial=True)),
        ("prod", BF16, dict(axis=0, where=KEEP, initial=-2.0)),
        ("prod", "int8", dict(axis=0)),
        ("prod", "int8", dict(axis=0, dtype="int8")),
        ("prod", F32, dict(axis=1, dtype=bool)),
        ("argmin", "uint8", dict(keepdims=True)),
        ("argmax", bool, dict(axis=-1, keepdims=True)),
        ("any", F32, dict(axis=1, where=KEEP)),
        ("all", "int8", dict(axis=1, where=KEEP, keepdims=True)),
    ],
)
def test_arguments_follow_jnp(op, dtype, options):
    x = np.array([[101.5, 4, 0], [90, 7, 3]]).astype(dtype)
    got, want = getattr(ck, op)(x, **options), getattr(jnp, op)(x, **options)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(wide(got), wide(want), strict=True)


@pytest.mark.parametrize("name", ["auto", "kernel", "interpret", "xla"])
def test_an_empty_axis(name):
    x = jnp.ones((2, 0))
    with ck.implementation(name):
        np.testing.assert_array_equal(ck.sum(x, 1), [0, 0])
        np.testing.assert_array_equal(ck.mean(x, 1), [np.nan, np.nan])
        np.testing.assert_array_equal(ck.max(x, 1, initial=4), [4, 4])
        assert ck.max(x, 0).shape == (0,)
        for op, value in dict(prod=1, max_abs=0, any=False, all=True, logsumexp=-np.inf).items():
            np.testing.assert_array_equal(getattr(ck, op)(x, 1), [value] * 2)
        for op in ck.max, ck.min, ck.argmax, ck.argmin:
            with pytest.raises(ValueError, match=r"zero-size|empty"):
                op(x, 1)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "options", [dict(axis=2), dict(axis=(0, 0)), dict(axis=0.5), dict(where=np.ones(4, bool))]
)
def test_mistakes_raise_what_jnp_raises(op, options):
    x = jnp.ones((2, 3))
    with pytest.raises((TypeError, ValueError, IndexError)) as expected:
        getattr(JAX, op)(x, **options)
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
