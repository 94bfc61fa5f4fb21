"""Attention's gradients where keys and values share an offset, and where rows are saturated.

Each may err by twice as much as plain JAX's, plus one rounding.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._ops.attention.fused import inputs
from cubek_jax._ops.attention.planning.geometry import Geometry
from ops.attention.oracle import dense_mask, heads
from support import BF16, F16, F32, in_float64, normal, wide, with_gradients

# Where a row's logits are all far below zero, the weights of padding overflow. None is stored.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")

NAMES = "out", "dq", "dk", "dv", "dbias", "dscale"
# The offset of the keys, that of the values, and a factor on the queries.
KINDS = (8, 8, 1), (100, 0, 1), (0, 100, 1), (100, -100, 1), (0, 0, 60), (-100, 100, 60)


def scores(q, k, bias, scale):
    dtype = jnp.promote_types(q.dtype, F32)
    k = k.repeat(q.shape[2] // k.shape[2], 2)
    return jnp.einsum("bthd,bshd->bhts", q.astype(dtype), k.astype(dtype)) * scale + bias


def weighed(weights, v):
    v = v.repeat(weights.shape[1] // v.shape[2], 2)
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def plain(keep, q, k, v, bias, scale):
    return weighed(jax.nn.softmax(scores(q, k, bias, scale), where=keep), v)


def assert_beside_plain(function, keep, arrays, kinds=KINDS):
    """`function` takes the queries, the keys, the values, a bias and a scale."""
    ours, theirs = with_gradients(function), with_gradients(functools.partial(plain, keep))
    q, k, v, *rest = arrays
    # The scale's gradient is one number, in which plain JAX's error may be small by luck.
    cotangents = [normal(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=n) for n in range(3, 7)]

    def stacked(run, *given):
        each = (jax.tree.leaves(run(*given, x)) for x in cotangents)
        return map(np.stack, zip(*each, strict=True))

    for kind in kinds:
        # Whole numbers make huge products exact. The interpreter's sums differ between passes.
        queries = q if kind[2] == 1 else np.round(wide(q) * kind[2])
        moved = [x.astype(q.dtype) for x in (queries, k + kind[0], v + kind[1])]
        runs = ours, theirs, functools.partial(in_float64, theirs)
        results = (stacked(run, *moved, *rest) for run in runs)
        for name, got, usual, want in zip(NAMES, *results, strict=True):
            error, usual_error = (np.abs(wide(x) - want).max() for x in (got, usual))
            rounding = abs(want).max() * float(jnp.finfo(got.dtype).eps) / 2
            share = error / (2 * usual_error + rounding)
            assert share <= 1, f"{name} errs by {share:.2f} of what is allowed at {kind}"


def attention(**options):
    def attend(q, k, v, bias, scale):
        return ck.dot_product_attention(q, k, v, bias, scale=scale, **options)

    return attend


def column(*values):
    return np.array(values, BF16).reshape(1, -1, 1, 1)


def one_head(q, k, v, length):
    return ck.dot_product_attention(q, k, v, key_value_seq_lengths=[length])


def test_two_keys_with_an_offset(either_way):
    q, x = column(*[1] * 24), column(16, 17)
    dq = with_gradients(one_head)(q, x, x, 2, q)[1][0]
    np.testing.assert_allclose(wide(dq), np.e / (1 + np.e) ** 2, rtol=2**-7)


def test_a_saturated_row_gives_its_value_and_no_gradient(either_way):
    q, k, v = column(384, *np.geomspace(3, 3e4, 23)), column(384, 0), column(1.75, 0)
    out, (dq, dk, *_) = with_gradients(one_head)(q, k, v, 1, np.ones_like(q))
    assert (out == 1.75).all()
    assert (one_head(q, k, v, 1) == 1.75).all()
    assert not dq.any()
    assert not dk.any()


def draw(seed):
    random = np.random.default_rng(seed)
    queries, keys = (int(random.choice(sizes)) for sizes in ((3, 24, 64), (5, 40, 130)))
    group, dim = int(random.integers(1, 3)), int(random.choice((8, 24, 64)))
    shape = 1, group, queries, keys
    every = {
        "mask": random.random(shape) < 0.7,
        "is_causal": True,
        "key_value_seq_lengths": random.integers(2, keys + 1, 1),
    }
    masks = {name: value for name, value in every.items() if random.random() < 0.5}
    bias = normal(*shape[random.choice((0, 3)) :], dtype=F32, seed=seed)
    arrays = heads(1, queries, keys, group, 1, dim, dtype=(BF16, F16)[seed % 2])
    return (
        (*arrays, bias, F32(random.choice((-1, 1)) * dim**-0.5)),
        dense_mask(shape, **masks),
        masks,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2))
def test_random_calls(seed):
    arrays, keep, masks = draw(seed)
    assert_beside_plain(attention(**masks), keep, arrays)


def constant_scale(**options):
    """With no bias either, the exponent is fused. Plain JAX supplies those two gradients."""

    def attend(q, k, v, bias, scale):
        rest = plain(True, *jax.lax.stop_gradient((q, k, v)), bias, scale)
        out = ck.dot_product_attention(q, k, v, scale=0.25, **options)
        return out + (rest - jax.lax.stop_gradient(rest))

    return attend


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "splits"), [(F16, 1), (BF16, 2)])
def test_a_loop_of_several_steps_whole_and_split(dtype, splits):
    strategy = ck.Inferred(ck.AttentionHints(block_keys=64, splits=splits))
    arrays = *heads(1, 8, 136, 1, 1, 16, dtype=dtype), F32(0), F32(0.25)
    assert_beside_plain(constant_scale(strategy=strategy), np.True_, arrays, KINDS[3:])


@pytest.mark.emulator
@pytest.mark.slow
def test_keys_on_two_devices_under_vmap():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))

    def attend(q, k, v, *rest):
        k, v = jax.lax.with_sharding_constraint((k, v), jax.NamedSharding(mesh, jax.P(None, "x")))
        each = jax.vmap(lambda q: constant_scale()(q[:, None], k, v, *rest)[:, 0], 1, 1)
        return each(q)

    arrays = *heads(1, 16, 16, 1, 1, 16), F32(0), F32(0.25)
    with ck.implementation("emulate"):
        assert_beside_plain(attend, np.True_, arrays, KINDS[3::2])


@pytest.mark.kernels
@pytest.mark.parametrize("offset", [0, 8])
def test_a_key_changes_nothing_for_the_queries_that_it_is_hidden_from(offset):
    """It has a say in the centre of keys that share an offset, and so in the last bit."""
    (q, k, v, *rest), keep, masks = draw(0)
    run, cotangent = with_gradients(attention(**masks)), normal(*q.shape)
    (key, *_) = np.flatnonzero(keep.any((0, 1, 2)) & ~keep.all((0, 1, 2)))[::-1]
    blind, results = ~keep[..., key].swapaxes(1, 2), []
    for size in 0, 1e4:
        k[:, key] = v[:, key] = size
        out, (dq, *_) = run(q, k + BF16(offset), v + BF16(8), *rest, cotangent)
        results.append(wide([out, dq]))
    for before, after in zip(*results, strict=True):
        last_bit = abs(before).max() * 2**-7 if offset else 0
        np.testing.assert_allclose(after[blind], before[blind], rtol=0, atol=last_bit)
        assert abs(after - before).max() > last_bit


@pytest.mark.kernels
@pytest.mark.parametrize("splits", [1, 2])
def test_differentiating_leaves_the_outputs_bits_alone(splits):
    strategy = ck.Inferred(ck.AttentionHints(block_keys=64, splits=splits))
    attend = functools.partial(ck.dot_product_attention, scale=0.25, strategy=strategy)
    arrays = heads(1, 8, 136, 1, 1, 16, dtype=(F16, BF16)[splits - 1])
    np.testing.assert_array_equal(wide(jax.vjp(attend, *arrays)[0]), wide(attend(*arrays)))


def test_delta_is_made_from_the_cotangent_that_the_kernels_read():
    """On a GPU, XLA fuses the cotangent's producer into this step. The interpreter hides that."""
    q, k, v = heads(1, 8, 8, 1, 1, 16)
    plan = ck.explain(jax.grad(lambda q: ck.dot_product_attention(q, k, v).sum()), q).plans[-1]
    problem = plan.problem
    given = {
        role: normal(*x.shape, dtype=x.dtype, seed=seed)
        for seed, role, x in zip(itertools.count(), problem.roles, problem.operands)
    }

    def statistics(cotangent):
        geometry = Geometry(problem, H100, plan.blueprint)
        return inputs._statistics(geometry, given | {"cotangent": cotangent})

    fused = jax.jit(lambda x: statistics(x / 0.7))(given["cotangent"])
    apart = jax.jit(statistics)(jax.jit(lambda x: x / 0.7)(given["cotangent"]))
    np.testing.assert_allclose(fused, apart, atol=1e-5)


def test_a_saturated_row_of_one_block_and_no_mask_gives_its_value(either_way):
    q, k, v = column(384, *np.geomspace(3, 3e4, 23)), column(384), column(1.75)
    assert (ck.dot_product_attention(q, k, v) == 1.75).all()
