"""What a loss and its gradients in three matmuls compute."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import cubek_jax as ck
from cubek_jax._arch import device_named
from cubek_jax._ops.cross_entropy.step import schedule
from integration.sharding_cases import AUTO, EXPLICIT
from ops.cross_entropy.steps import (
    APART,
    STEP,
    axis_types,
    mean,
    ops,
    plans,
    training,
    with_z_loss,
)
from ops.cross_entropy.test_values import arrays, formula, ours
from properties.subjects import SUBJECTS
from properties.test_hard_values import assert_within_the_bound
from support import (
    BF16,
    F16,
    F32,
    MMA,
    assert_close,
    emulated_on,
    forced_matmul,
    in_float64,
    wide,
)


@pytest.fixture
def short_chunks(monkeypatch):
    """Chunks have 128 tokens, and their kernels add to dw in place however small it is."""
    monkeypatch.setattr(schedule, "_even_chunk", lambda rows, most: schedule.ROW_GRANULE)
    monkeypatch.setattr(schedule, "_SMALL_SHARE", 0)
    schedule.schedule_of.cache_clear()
    yield
    schedule.schedule_of.cache_clear()


def assert_right(make, x, weight, labels):
    """`make` turns a head into a function, which must take three matmuls."""
    assert ops(make(ours), x, weight, labels) == STEP
    got = jax.jit(make(ours))(x, weight, labels)
    want = in_float64(lambda *xs: make(formula)(*xs, labels), x, weight)
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        is_tf32 = x.dtype == F32  # It has the digits of f16.
        assert_close(pair[0].astype(F16 if is_tf32 else pair[0].dtype), pair[1], roundings=8)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("tokens", "features", "vocabulary", "dtype", "options"),
    [
        ((3, 100), 64, 320, BF16, {}),
        ((300,), 40, 261, BF16, {"is_tied": True, "logits_soft_cap": 3.0}),
        ((130,), 24, 75, BF16, {"strategy": ck.Inferred(ck.MatmulHints(tile_matmul=MMA))}),
        ((130,), 64, 70, BF16, {"is_tied": True, "strategy": forced_matmul(48)}),
        ((130,), 64, 200, BF16, {"strategy": forced_matmul(64, stage=(1, 2, 1), cluster=(1, 2))}),
        ((130,), 64, 200, BF16, {"strategy": forced_matmul(64, (2, 1, 4), ping_pong=True)}),
        ((256,), 32, 133, F16, {"logits_soft_cap": 5.0}),
        ((140,), 20, 70, F32, {}),
        ((140,), 32, 64, BF16, {"wrt": 0}),
        ((140,), 32, 64, F16, {"wrt": 1, "is_tied": True}),
    ],
)
def test_values_across_chunks(tokens, features, vocabulary, dtype, options, short_chunks):
    x, weight, labels = arrays(tokens, features, vocabulary, dtype)
    if dtype == F32:
        x, weight = (each.astype(F16).astype(F32) for each in (x, weight))
    make = functools.partial(training, objective=with_z_loss, **options)
    assert_right(make, x, weight.T if options.get("is_tied") else weight, labels)


@pytest.mark.kernels
def test_xla_adds_up_a_small_dw(short_chunks, monkeypatch):
    monkeypatch.setattr(schedule, "_SMALL_SHARE", 1)
    assert_right(functools.partial(training, objective=mean), *arrays((300,), 16, 30))


@pytest.mark.kernels
def test_a_bf16_dw_is_rounded_once_however_many_chunks_add_to_it(short_chunks):
    """The first chunk gives 64, and each later one 1/8, which alone would be rounded away."""
    x = np.zeros((5 * 128, 8), BF16)
    x[:128, 0], x[128:, 0] = 1, 2.0**-9
    step = training(ours, lambda loss, *_: loss.sum(), wrt=1)
    _, dw = jax.jit(step)(x, np.zeros((8, 2), BF16), np.zeros(len(x), np.int32))
    np.testing.assert_array_equal(wide(dw[0]), [-64.5, 64.5])


@pytest.mark.emulator
@pytest.mark.parametrize("device", ["h100", "a100"])
def test_the_bits_do_not_depend_on_the_order_of_blocks(device, short_chunks):
    given, gpu = arrays((200,), 64, 200), device_named(device).with_sms(2)
    first, second = (emulated_on(gpu, training(ours, mean), *given, seed=n) for n in (0, 1))
    jax.tree.map(np.testing.assert_array_equal, first, second)
    want = in_float64(lambda *xs: training(formula, mean)(*xs, given[2]), *given[:2])
    jax.tree.map(functools.partial(assert_close, roundings=8), first, want)


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_hard_values_across_chunks(dtype, short_chunks, monkeypatch):
    """Tokens of one hard kind fill three chunks, which the bound's own test is too small to do."""
    subject = SUBJECTS["cross-entropy"]

    def inputs(draw):
        found = subject.inputs(draw).items()
        return {k: (np.tile(x, (11, 1)), weight, np.tile(y, 11)) for k, (x, weight, y) in found}

    monkeypatch.setitem(SUBJECTS, "cross-entropy", subject._replace(inputs=inputs))
    with np.errstate(all="ignore"):
        assert_within_the_bound("cross-entropy", dtype)


@pytest.mark.kernels
def test_ignored_and_impossible_labels():
    x, weight, _ = arrays((3,), 8, 5)
    _, dx = jax.jit(training(ours, mean, wrt=0))(x, weight, np.int32([-1, 0, 5]))
    np.testing.assert_array_equal(np.isnan(wide(dx)).any(1), [False, False, True])
    np.testing.assert_array_equal(wide(dx[0]), 0)


@pytest.mark.kernels
@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, None), (2, 1, 1)])
def test_a_weight_or_a_gradient_for_each_example(axes, monkeypatch):
    monkeypatch.setattr(schedule, "_LAUNCHES", 0)
    given = (
        a if at is None else np.stack([a, a[::-1]], at)
        for a, at in zip(arrays((20,), 16, 40), axes, strict=True)
    )
    assert_right(lambda head: jax.vmap(training(head, with_z_loss), axes), *given)


@pytest.mark.kernels
def test_a_jitted_loss_that_maps_its_tokens_and_weighs_them_by_position():
    """It closes over an array, and returns an argument, a number, and one result twice."""

    def make(head):
        @jax.jit
        def loss(x, weight, labels):
            losses, lse = jax.vmap(head, (1, None, 1))(x, weight, labels)
            total = (lse**2 * np.arange(5, dtype=F32)).mean() + jnp.minimum(losses.ravel(), 4).sum()
            return total + (lse[..., None] ** 2).mean(), (total, total, weight, jnp.float32(3))

        return jax.value_and_grad(loss, (0, 1), has_aux=True)

    assert_right(make, *arrays((5, 3), 16, 40))


@pytest.mark.emulator
@axis_types
@pytest.mark.parametrize("has_room", [True, False])
def test_tokens_and_words_split_over_a_mesh(axis_type, has_room, short_chunks, monkeypatch):
    if not has_room:
        monkeypatch.setattr(schedule.Schedule, "why_not", "it has no room")
    x, weight, labels = arrays((2, 130), 32, 144)
    step = functools.partial(training, objective=with_z_loss, is_tied=True, logits_soft_cap=4.0)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "words"), (axis_type,) * 2)):
        given = jax.device_put((x, weight.T, labels), (P("data"), P("words"), P("data")))
        assert ops(step(ours), *given) == (STEP if has_room or axis_type == AUTO else APART)
        if not has_room and axis_type == EXPLICIT:
            assert "it has no room" in plans(step(ours), *given)[-1].reason
        got = jax.block_until_ready(jax.jit(step(ours))(*given))
    want = in_float64(lambda *xs: step(formula)(*xs, labels), x, weight.T)
    jax.tree.map(functools.partial(assert_close, roundings=8), got, want)


@pytest.mark.emulator
@pytest.mark.parametrize(
    "kinds", [(EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=["explicit", "both"]
)
def test_a_weight_that_is_gathered_and_sequences_that_are_split(kinds):
    x, weight, labels = arrays((2, 12), 32, 40, F16)
    step = functools.partial(training, objective=with_z_loss)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "sequence"), kinds)):
        tokens = P("data", "sequence")
        given = jax.device_put((x, weight, labels), (tokens, P("data"), tokens))
        assert ops(step(ours), *given) == STEP
        got = jax.block_until_ready(jax.jit(step(ours))(*given))
    want = in_float64(lambda *xs: step(formula)(*xs, labels), x, weight)
    jax.tree.map(functools.partial(assert_close, roundings=8), got, want)


@pytest.mark.emulator
def test_inside_a_shard_map():
    x, weight, labels = arrays((2, 9), 16, 40)

    def make(head):
        def own(x, weight, labels):
            def loss(x, weight):
                losses, lse = head(x, weight, labels)
                return lax.psum((losses + 0.1 * lse**2).sum(), "data") / lax.psum(
                    (labels >= 0).sum(), "data"
                )

            return jax.value_and_grad(loss, (0, 1))(x, weight)

        mesh, specs = jax.make_mesh((2,), "data", (AUTO,)), (P("data"), P(), P("data"))
        return jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=(P(), specs[:2]))

    assert_right(make, x, weight, labels)


@pytest.mark.kernels
def test_padded_tokens_make_no_nan_of_a_word_whose_logit_is_minus_infinity():
    x, weight, labels = arrays((100,), 16, 30)
    x[:, 0], weight[0, 7], labels[labels == 7] = 1, -np.inf, 8
    step = training(ours, mean, wrt=1)
    assert ops(step, x, weight, labels) == STEP
    got, weight[0, 7] = jax.block_until_ready(jax.jit(step)(x, weight, labels)), -1e4
    want = in_float64(lambda *xs: training(formula, mean, wrt=1)(*xs, labels), x, weight)
    jax.tree.map(functools.partial(assert_close, roundings=8), got, want)
