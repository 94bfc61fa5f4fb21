"""A loss and its gradients in three matmuls: which programs get them, and what they compute."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import cubek_jax as ck
from cubek_jax._arch import H100, device_named
from cubek_jax._ops.cross_entropy.step import schedule
from cubek_jax._rewrite.absorb.calls import Site
from cubek_jax._rewrite.absorb.fusion import Fusion
from cubek_jax._runtime.compiler import absent_gpu
from cubek_jax._runtime.target import Target
from integration.sharding_cases import AUTO, EXPLICIT
from ops.cross_entropy.test_values import RECOMPUTE, arrays, formula, ours
from properties.subjects import SUBJECTS
from properties.test_hard_values import assert_within_the_bound
from support import (
    BF16,
    F16,
    F32,
    MMA,
    assert_close,
    compiled,
    emulated_on,
    forced_matmul,
    in_float64,
    like,
    wide,
)
from tools.tuning_support import prefers_splits, tuned

STEP, APART = ["cross_entropy_step"], ["cross_entropy", "cross_entropy_gradient"]
ROOM = 0.04 * H100.memory_bytes
axis_types = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])


@pytest.fixture
def short_chunks(monkeypatch):
    """Chunks have 128 tokens, and their kernels add to dw in place however small it is."""
    monkeypatch.setattr(schedule, "_even_chunk", lambda rows, most: schedule.ROW_GRANULE)
    monkeypatch.setattr(schedule, "_SMALL_SHARE", 0)
    schedule.schedule_of.cache_clear()
    yield
    schedule.schedule_of.cache_clear()


def plans(function, *args, device=None):
    return [x for x in ck.explain(function, *args, device=device).plans if "cross" in x.op]


def ops(function, *args, **options):
    return [x.op for x in plans(function, *args, **options)]


def training(head, objective, wrt=(0, 1), is_tied=False, **options):
    """`objective` takes each token's loss, logsumexp and label."""

    def loss(x, weight, labels):
        return objective(*head(x, weight.T if is_tied else weight, labels, **options), labels)

    return jax.value_and_grad(loss, wrt)


def mean(loss, lse, labels):
    return loss.mean()


def with_z_loss(loss, lse, labels):
    """Each token's cotangents differ, and depend on its own results."""
    counted = labels >= 0
    return jnp.where(counted, loss * (labels % 3) + 0.05 * lse**2, 0).sum() / counted.sum()


def assert_right(make, x, weight, labels):
    """`make` turns a head into a function, which must take three matmuls."""
    assert ops(make(ours), x, weight, labels) == STEP
    got = jax.jit(make(ours))(x, weight, labels)
    want = in_float64(lambda *xs: make(formula)(*xs, labels), x, weight)
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        is_tf32 = x.dtype == F32  # It has the digits of f16.
        assert_close(pair[0].astype(F16 if is_tf32 else pair[0].dtype), pair[1], roundings=8)


# Values.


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


# Which programs take three matmuls.

HEAD = like(4, 2048, 4096), like(4096, 128256), like(4, 2048, dtype="int32")


def head_loss(x, weight, labels):
    return with_z_loss(*ours(x, weight, labels), labels)


def accumulated(x, weight, labels):
    def add(total, batch):
        return total + jax.grad(head_loss, 1)(batch[0], weight, batch[1]), None

    return lax.scan(add, jnp.zeros_like(weight), (x, labels))[0]


def with_cotangents_given(x, weight, labels):
    losses, pullback = jax.vjp(lambda *xs: ck.linear_cross_entropy(*xs, labels), x, weight)
    return losses, pullback(labels.astype(F32))


def clipped_ratio(loss, lse, labels):
    """Reinforcement learning's objective, with a number for each sequence."""
    ratio, advantage = jnp.exp(labels / 7 - loss), labels[:, :1] - 3.0
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()


JOINED = {
    "mean": training(ours, mean),
    "masked mean": training(ours, lambda loss, _, labels: loss.mean(where=labels > 0)),
    "weighted": training(ours, lambda loss, _, labels: jnp.average(loss, weights=labels)),
    "loss scale": training(ours, lambda loss, _, labels: loss.mean() * 2.0 ** labels[0, 0]),
    "mean of sequences": training(ours, lambda loss, _, y: (loss.sum(1) / (y > 0).sum(1)).mean()),
    "our mean": training(ours, lambda loss, *_: ck.mean(loss)),
    "z-loss": training(ours, with_z_loss),
    "logsumexp alone": training(ours, lambda _, lse, labels: (lse**2).mean()),
    "focal": training(ours, lambda loss, *_: ((1 - jnp.exp(-loss)) ** 2.5 * loss).mean()),
    "clipped ratio": training(ours, clipped_ratio),
    "frozen head": training(ours, mean, wrt=0),
    "tied": lambda x, weight, labels: training(ours, mean, is_tied=True)(x, weight.T, labels),
    "forced": training(ours, mean, strategy=forced_matmul(128)),
    "vjp": with_cotangents_given,
    "nested jits": jax.value_and_grad(jax.jit(lambda *xs: 2 * jax.jit(head_loss)(*xs)), (0, 1)),
    "accumulated in a scan": accumulated,
    "per example": jax.vmap(lambda *xs: jax.grad(head_loss)(*xs), (0, None, 0)),
    "vmap inside": jax.grad(lambda *xs: jax.vmap(head_loss, (0, None, 0))(*xs).sum(), (0, 1)),
}


@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize("name", JOINED)
def test_these_take_three_matmuls(name, device):
    assert ops(JOINED[name], *HEAD, device=device) == STEP


def test_an_inlined_jit_keeps_its_scopes():
    @jax.jit
    def loss(*arrays):
        with jax.named_scope("my_head"):
            return head_loss(*arrays)

    with ck.implementation("kernel"):
        jaxpr = Fusion(Site(Target(H100), 1))(jax.make_jaxpr(jax.grad(loss))(*HEAD))
    (step,) = (x for x in jaxpr.eqns if x.primitive.name == "cubek_cross_entropy_step")
    assert "my_head" in str(step.source_info.name_stack)


def test_an_unchanged_model_takes_three_matmuls():
    def loss(x, weight, labels):
        z = (x @ weight).astype(F32)
        lse = jax.nn.logsumexp(z, -1, keepdims=True)
        return (1e-4 * lse**2 - jnp.take_along_axis(z - lse, labels[..., None], -1)).mean()

    assert ops(jax.grad(ck.with_kernels(loss), (0, 1)), *HEAD, device="h100") == STEP


def test_remat_adds_only_its_own_forward_pass():
    step = jax.value_and_grad(jax.checkpoint(head_loss), (0, 1))
    assert ops(step, *HEAD, device="h100") == ["cross_entropy", *STEP]


def scanned(x, weight, labels):
    return lax.map(lambda batch: head_loss(batch[0], weight, batch[1]), (x, labels)).sum()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (training(ours, mean, strategy=RECOMPUTE), "a hint"),
        (training(ours, lambda loss, *_: jnp.log(loss.mean())), "other tokens"),
        (training(ours, lambda loss, *_: jax.nn.softplus(loss.sum(1)).sum()), "other tokens"),
        (training(ours, lambda loss, *_: (loss * loss[:, ::-1]).sum()), "other tokens"),
        (training(ours, lambda loss, *_: (loss * loss.T.reshape(4, -1)).sum()), "other tokens"),
        (training(ours, mean, strategy=forced_matmul(192, (2, 1, 4))), "its strategy"),
        (jax.grad(scanned, (0, 1)), "not beside it"),
    ],
)
def test_explain_says_why_these_take_four(step, reason):
    *_, forward, gradient = plans(step, *HEAD, device="h100")
    assert [forward.op, gradient.op] == APART
    assert re.search(f"computes the logits again, as .*{reason}", gradient.reason)


def test_the_hint_keeps_the_others_and_the_tuning_key():
    def plan(**hints):
        strategy = ck.Inferred(ck.CrossEntropyHints(recompute=True, **hints))
        return plans(training(ours, mean, strategy=strategy), *HEAD, device="h100")[0]

    assert plan().reason == "inferred"
    assert plan(tile_matmul=MMA).blueprint.tile_matmul is MMA
    with pytest.raises(ck.InvalidBlueprintError, match="recompute='yes'"):
        ck.CrossEntropyHints(recompute="yes")


# Work and memory at real sizes.


@pytest.mark.parametrize("tokens", [8192, 8 * 4095, 2**20])
@pytest.mark.parametrize("weight", [(4096, 128256), (2304, 262144)])
@pytest.mark.parametrize("device", ["h100", "a100", "h200"])
def test_chunks_repeat_few_tokens_and_fit(tokens, weight, device):
    given = like(tokens, weight[0]), like(*weight), like(tokens, dtype="int32")
    (plan,), gpu = plans(training(ours, mean), *given, device=device), device_named(device)
    found = schedule.schedule_of(plan.problem, gpu, None)
    products = found.logits, found.to_x.problem, found.to_weight.problem
    work = found.count * sum(math.prod(x.layout.size) for x in products)
    assert 3 <= work / (tokens * math.prod(weight)) < 3.1
    assert sum(found.held_bytes) <= 0.04 * gpu.memory_bytes


@pytest.mark.parametrize(
    ("tokens", "hinted", "held"),
    [(8192, 2**31, 2**31), (8192, 2**30, None), (8192, 1, None), (2**20, 1, 2**20 * 32768)],
)
def test_a_limit_is_kept_or_else_the_routine_that_holds_less_runs(tokens, hinted, held):
    """Four matmuls hold 32 KiB for each token. With several chunks, three hold 1 GiB of dw."""
    step = training(ours, mean, strategy=ck.Inferred(ck.CrossEntropyHints(memory_bytes=hinted)))
    plan = plans(step, like(tokens, 4096), HEAD[1], like(tokens, dtype="int32"), device="h100")[-1]
    if held:
        assert sum(schedule.schedule_of(plan.problem, H100, None).held_bytes) <= held
    else:
        assert "three matmuls would hold more than" in plan.reason


def test_a_small_gpu_computes_the_logits_again():
    assert ops(training(ours, mean), *HEAD, device="l4") == APART


def test_a_tuning_reaches_the_step_and_an_older_one_keeps_its_calls():
    given = like(256, 64), like(64, 512), like(256, dtype="int32")
    step, apart = (training(ours, mean, strategy=x) for x in (None, RECOMPUTE))
    tuning = tuned(apart, *given, seconds=prefers_splits)
    for each, wanted in (
        (tuning, APART),
        (tuning | tuned(step, *given, seconds=prefers_splits), STEP),
    ):
        with each:
            assert [(x.op, x.reason) for x in plans(step, *given)] == [(x, "tuned") for x in wanted]


def kernel_calls(hlo):
    assert not re.search(r" dot\(|cublas", hlo)
    return hlo.count('custom_call_target="mosaic_gpu')


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("tokens", "weight", "dtype", "device", "options"),
    [
        (8192, (4096, 128256), BF16, "h100", {}),
        (2**20, (128256, 4096), BF16, "h100", {"is_tied": True}),
        (8 * 4095, (262144, 2304), BF16, "h100", {"is_tied": True, "logits_soft_cap": 30.0}),
        (65536, (768, 50257), BF16, "h100", {}),
        (16384, (4096, 128256), F16, "h100", {}),
        (16384, (50257, 768), F32, "h100", {"is_tied": True}),
        (32768, (4096, 128256), BF16, "a100", {}),
        (4096, (50257, 1024), F32, "a100", {"is_tied": True, "logits_soft_cap": 30.0}),
        (8192, (262144, 2304), BF16, "a100", {"is_tied": True, "logits_soft_cap": 30.0}),
    ],
)
def test_three_matmuls_and_one_pass_hold_4_percent(tokens, weight, dtype, device, options):
    features = weight[options.get("is_tied", False)]
    given = like(tokens, features, dtype=dtype), like(*weight, dtype=dtype)
    with ck.implementation("kernel", device=device):
        report = compiled(
            training(ours, with_z_loss, **options), *given, like(tokens, dtype="int32")
        )
    assert report.temporary_bytes <= ROOM
    assert kernel_calls(report.hlo) == 4
    # A copy of the logits' gradient, or of dw's totals, would cost a pass for every chunk.
    copies = re.findall(r"\[([\d,]+)\]\S* copy\(", report.hlo)
    assert all(math.prod(map(int, x.split(","))) < 2**24 for x in copies)
    (rescale,) = (x for x in report.kernels if x.name.endswith("rescale"))
    assert all(re.search(rf"\b{x}G?\.E\.128", rescale.machine_code) for x in ("LD", "ST"))


@pytest.mark.compiles
@axis_types
@pytest.mark.parametrize(
    "specs", [(P("x"), P(), P("x")), (P(), P("x"), P())], ids=["data", "words"]
)
def test_each_gpu_of_a_mesh_holds_4_percent(axis_type, specs):
    mesh = jax.sharding.Mesh(absent_gpu.devices("h100", 2), "x", (axis_type,))
    given = like(16, 4096, 4096), like(128256, 4096), like(16, 4096, dtype="int32")
    pairs = zip(given, specs, strict=True)
    given = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in pairs]
    with jax.set_mesh(mesh):
        program = jax.jit(training(ours, with_z_loss, is_tied=True)).lower(*given).compile()
    assert program.memory_analysis().temp_size_in_bytes <= ROOM
    assert kernel_calls(program.as_text()) == 4
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@pytest.mark.kernels
def test_padded_tokens_make_no_nan_of_a_word_whose_logit_is_minus_infinity():
    x, weight, labels = arrays((100,), 16, 30)
    x[:, 0], weight[0, 7], labels[labels == 7] = 1, -np.inf, 8
    step = training(ours, mean, wrt=1)
    assert ops(step, x, weight, labels) == STEP
    got, weight[0, 7] = jax.block_until_ready(jax.jit(step)(x, weight, labels)), -1e4
    want = in_float64(lambda *xs: training(formula, mean, wrt=1)(*xs, labels), x, weight)
    jax.tree.map(functools.partial(assert_close, roundings=8), got, want)
