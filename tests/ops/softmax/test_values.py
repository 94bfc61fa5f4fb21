import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._kernels.rows.geometry import Pass
from cubek_jax._ops.softmax.selector import holds_rows
from support import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_matches,
    like,
    normal,
    only_plan,
    wide,
    with_gradients,
)

EITHER = pytest.mark.parametrize("op", ["softmax", "log_softmax"])


def plain(op, x, axis=-1, where=None, scale=1):
    return getattr(jax.nn, op)(x * scale, axis, where)


def in_numpy(op, x, cotangent, axis, keep, scale):
    """The result and the gradient, with our meaning for rows that have nothing in them."""
    with np.errstate(all="ignore"):
        logits = np.where(keep, wide(x) * scale, -np.inf)
        top = logits.max(axis, keepdims=True)
        shifted = logits - np.where(top == -np.inf, 0, top)
        total = np.where(top == -np.inf, np.inf, np.exp(shifted).sum(axis, keepdims=True))
        p, g = np.exp(shifted) / total, np.where(logits == -np.inf, 0, wide(cotangent))
        if op == "softmax":
            result, gradient = np.where(keep, p, 0), p * (g - (p * g).sum(axis, keepdims=True))
        else:
            result = np.where(keep, shifted - np.log(total), -np.inf)
            gradient = g - p * g.sum(axis, keepdims=True)
        return result, scale * np.where(logits == -np.inf, 0, gradient)


def check(op, x, axis=-1, where=None, keep=None, scale=0.75, strategy=None):
    cotangent = normal(*x.shape, dtype=x.dtype, seed=1)
    softmax = functools.partial(
        getattr(ck, op), axis=axis, where=where, scale=scale, strategy=strategy
    )
    result, (gradient,) = with_gradients(softmax)(x, cotangent)
    keep = next(each for each in (keep, where, True) if each is not None)
    for got, want in zip(
        (result, gradient), in_numpy(op, x, cotangent, axis, keep, scale), strict=True
    ):
        assert got.dtype == x.dtype
        assert_close(got, want)


def blueprint(routine, **fields):
    return ck.Forced(ck.ReduceBlueprint(routine=routine, **fields))


@pytest.mark.kernels
@EITHER
@pytest.mark.parametrize("entry", ck.reduce_strategies(), ids=lambda entry: entry.id)
def test_every_catalog_entry(op, entry):
    for shape, axis, dtype in ((1,), 0, F32), ((6, 150), 1, BF16), ((2, 19, 12), 1, F32):
        check(op, normal(*shape, dtype=dtype), axis, strategy=entry.strategy)


@pytest.mark.kernels
@EITHER
@pytest.mark.parametrize(
    ("shape", "dtype", "strategy"),
    [
        ((5, 1043), BF16, blueprint("cube")),  # Misaligned rows, on chip.
        ((3, 16411), F32, blueprint("cube", loads=8)),  # The same, online.
        ((3, 2603), F32, blueprint("cube", loads=1, splits=3)),
        ((3, 523), F32, blueprint("cube", splits=4)),  # More splits than tiles.
        ((2, 1000), F32, blueprint("plane", loads=1, splits=7)),  # The last two tiles overlap.
    ],
)
def test_long_rows_under_a_mask_object(op, shape, dtype, strategy):
    window = ck.masks.Window(1, shape[1] - 3)
    keep = np.triu(np.tril(np.ones(shape, bool), window.right), -window.left)
    check(op, 3 * normal(*shape, dtype=dtype), where=window, keep=keep, strategy=strategy)


@pytest.mark.kernels
def test_a_row_past_262144():
    check("log_softmax", normal(1, 2**18 + 5), strategy=blueprint("cube", loads=8, splits=2))


@pytest.mark.usefixtures("either_way")
@EITHER
def test_a_hidden_row(op):
    softmax = functools.partial(getattr(ck, op), where=np.zeros(2, bool))
    result, (gradient,) = with_gradients(softmax)(jnp.array([1.0, 2]), jnp.array([1.0, 3]))
    np.testing.assert_array_equal(result, [0 if op == "softmax" else -np.inf] * 2)
    np.testing.assert_array_equal(gradient, [0, 0])


@pytest.mark.usefixtures("either_way")
@EITHER
@pytest.mark.parametrize("strategy", [None, blueprint("unit", loads=1, splits=2)])
def test_nan_and_infinities(op, strategy):
    inf, nan = np.inf, np.nan
    x = F32([[-inf] * 3, [nan, 1, 2], [1, nan, -inf], [inf, 1, 2], [1, inf, inf], [0, -inf, 1]])
    keep = np.ones(x.shape, bool)
    keep[1:4, 0] = False
    check(op, x, where=keep, strategy=strategy)


@pytest.mark.usefixtures("either_way")
@EITHER
def test_a_hidden_nan_reaches_no_gradient(op):
    def softmax(module):
        return lambda x, scale: module(x, where=np.array([False, True, True]), scale=scale)

    arguments = F32([np.nan, 1, 2]), F32(0.5), F32([np.nan, 3, -1])
    got = with_gradients(softmax(getattr(ck, op)))(*arguments)
    want = with_gradients(softmax(functools.partial(plain, op)))(*map(np.nan_to_num, arguments))
    jax.tree.map(lambda x, y: assert_close(x, wide(y)), got, want)


@pytest.mark.usefixtures("either_way")
def test_scaled_logits_far_from_zero():
    x = np.tile(F32([[np.finfo(F32).min], [1e30]]), (1, 4))
    np.testing.assert_allclose(ck.softmax(x, scale=0.3), 0.25, rtol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(16))
def test_random_problems_and_blueprints(seed):
    random = np.random.default_rng(seed)
    shape = [int(random.choice([1, 2, 3, 8, 13, 36])) for _ in range(random.integers(1, 4))]
    x = np.round(4 * normal(*shape, dtype=F32)).astype(random.choice([BF16, F32]))
    x.flat[random.integers(x.size, size=seed % 3)] = random.choice(
        [np.nan, np.inf, -np.inf], seed % 3
    )
    keep = random.random([random.choice([n, 1]) for n in shape]) < 0.7 if seed % 4 else None
    strategy = blueprint(
        str(random.choice(["unit", "plane", "cube"])),
        loads=random.integers(1, 9),
        splits=random.integers(1, 3),
        parallel_output_vectorization=bool(random.integers(2)),
    )
    op, axis = ["softmax", "log_softmax"][seed % 2], int(random.integers(len(shape)))
    check(op, x, axis, keep, scale=0.125, strategy=strategy)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("axis", [None, (0, 2), (1, 2), (), [-2]])
def test_several_axes(axis):
    x, causal = normal(3, 4, 5, dtype=F16), np.tri(4, 5, dtype=bool)
    want, _ = in_numpy("softmax", x, x, axis and tuple(axis), causal, 1)
    assert_close(ck.softmax(x, axis, ck.masks.Causal()), want)


@pytest.mark.usefixtures("either_way")
@EITHER
def test_derivatives_of_any_order_in_x_and_the_scale(op):
    keep = np.array([True, False, True, True])

    def derivatives(softmax):
        def loss(x, scale):
            return (jnp.where(keep, softmax(x, where=keep, scale=scale), 0) ** 3).sum()

        @jax.jit
        def run(x, scale):
            forward = jax.jvp(
                lambda x, s: softmax(x, where=keep, scale=s), (x, scale), (x * x, scale)
            )
            twice = jax.grad(lambda *args: jax.grad(loss, 1)(*args), (0, 1))(x, scale)
            return forward, jax.hessian(loss, (0, 1))(x, scale), twice

        return run

    ours, theirs = derivatives(getattr(ck, op)), derivatives(functools.partial(plain, op))
    assert_matches(ours, theirs, F32([0.5, 9, -1, 2]), F32(0.75), roundings=2)


@pytest.mark.kernels
@pytest.mark.parametrize("in_axes", [(1, None, None), (None, 0, None), (None, None, 1), (2, 0, 0)])
def test_vmap_over_any_arguments_with_gradients(in_axes):
    x, scale, keep = (
        a if axis is None else np.stack([a, a[::-1] if a.ndim else -a, a], axis)
        for a, axis in zip(
            (normal(4, 6, dtype=F32), np.asarray(F32(0.5)), normal(6) > -0.5), in_axes, strict=True
        )
    )

    def mapped(softmax):
        each = jax.vmap(lambda x, scale, keep: softmax(x, where=keep, scale=scale), in_axes)
        return with_gradients(lambda x, scale: each(x, scale, keep))

    theirs = mapped(functools.partial(plain, "softmax"))
    assert_matches(mapped(ck.softmax), theirs, x, scale, normal(3, 4, 6, dtype=F32))


@pytest.mark.usefixtures("either_way")
def test_an_f32_scale_widens_the_result_and_not_the_gradient():
    x, cotangent = normal(4, 24), normal(4, 24, dtype=F32)
    result, (gradient,) = with_gradients(lambda x: ck.softmax(x, scale=F32(0.5)))(x, cotangent)
    assert (result.dtype, gradient.dtype) == (F32, BF16)
    jax.tree.map(assert_close, (result, gradient), in_numpy("softmax", x, cotangent, -1, True, 0.5))


@pytest.mark.parametrize("name", ["kernel", "xla"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_array(shape, name):
    with ck.implementation(name):
        assert jax.grad(lambda x: ck.log_softmax(x).sum())(jnp.ones(shape)).shape == shape


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_every_row_up_to_16384_is_read_once(dtype):
    for length in range(64, 16385, 192):
        plan = only_plan(ck.softmax, like(32768, length, dtype=dtype), device="h100")
        assert holds_rows(plan.problem, Pass(plan.problem.rows, plan.blueprint)), length


@pytest.mark.kernels
@pytest.mark.parametrize("splits", [1, 2])
def test_misaligned_rows_that_share_a_mask(splits):
    x, keep = normal(10, 2083), normal(2083) > 0
    strategy = blueprint("cube", loads=1, splits=splits)
    check("softmax", x, where=keep, strategy=strategy)
    assert_close(ck.sum(x, 1, where=keep, strategy=strategy), wide(x).sum(1, where=keep))


def test_the_backward_pass_infers_its_own_blueprint():
    softmax = functools.partial(ck.softmax, strategy=blueprint("unit"))
    plans = ck.explain(with_gradients(softmax), like(64, 512), like(64, 512)).plans
    assert [(plan.op, plan.reason) for plan in plans] == [
        ("softmax", "forced"),
        ("softmax_derivative", "inferred"),
    ]


@EITHER
@pytest.mark.parametrize(
    "options",
    [
        dict(axis=2),
        dict(axis=(0, 0)),
        dict(axis=0.5),
        dict(where=np.ones(4, bool)),
        dict(where=np.ones(3)),
    ],
)
def test_mistakes_raise_what_jax_raises(op, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        getattr(jax.nn, op)(jnp.ones((2, 3)), **options)
    with pytest.raises(expected.type):
        getattr(ck, op)(jnp.ones((2, 3)), **options)


def test_the_scale_is_a_scalar():
    with pytest.raises(ValueError, match=r"scale must be a scalar, got shape \(3,\)"):
        ck.softmax(jnp.ones(3), scale=jnp.ones(3))
