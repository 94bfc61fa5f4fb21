"""Tests the search with an injected timer, and what a tuning does to later calls."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._runtime.execution import interpreter
from cubek_jax._runtime.tuning_keys import bucket
from cubek_jax._tuning import api
from integration.sharding_cases import EXPLICIT, mesh_of
from support import F16, F32, assert_close, forced_matmul, like, normal, only_plan, wide
from tools.tuning_support import prefers_splits, tuned

A, B = like(200, 512), like(512, 256)
LEVEL = ck.AutotuneLevel


@pytest.fixture(scope="module")
def tuning():
    return tuned(ck.matmul, A, B, seconds=prefers_splits)


def plan_under(tuning, function, *args, device="h100"):
    with tuning:
        return only_plan(function, *args, device=device)


def test_the_order_is_forced_then_tuned_then_inferred(tuning):
    plan, inferred = plan_under(tuning, ck.matmul, A, B), only_plan(ck.matmul, A, B, device="h100")
    assert (plan.reason, inferred.reason) == ("tuned", "inferred")
    assert plan.blueprint.splits > inferred.blueprint.splits
    forced = functools.partial(ck.matmul, strategy=forced_matmul(64))
    assert plan_under(tuning, forced, A, B).reason == "forced"
    with pytest.warns(UserWarning, match="not forced"):
        assert not tuned(forced, A, B, seconds=prefers_splits)


def test_a_key_holds_the_device_dtypes_layout_hints_and_bucket():
    tuning = tuned(ck.matmul, A, B, seconds=lambda _: 1.0)
    hinted = functools.partial(ck.matmul, strategy=ck.Inferred(ck.MatmulHints(splits=1)))
    assert plan_under(tuning, ck.matmul, like(256, 512), B).reason == "tuned"
    for other in [
        plan_under(tuning, ck.matmul, A, B, device="h200"),
        plan_under(tuning, ck.matmul, like(257, 512), B),
        plan_under(tuning, ck.matmul, A.update(dtype=F16), B.update(dtype=F16)),
        plan_under(tuning, functools.partial(ck.einsum, "mk,nk->mn"), A, like(256, 512)),
        plan_under(tuning, hinted, A, B),
    ]:
        assert other.reason.startswith("inferred")


@pytest.mark.parametrize(
    ("level", "want"),
    [
        (LEVEL.FULL, [1, 3, 64, 100]),
        (LEVEL.EXTENSIVE, [1, 3, 86, 129]),
        (LEVEL.BALANCED, [1, 4, 64, 128]),
        (LEVEL.MINIMAL, [1, 6, 97, 244]),
    ],
)
def test_buckets(level, want):
    assert [bucket(size, level) for size in (1, 3, 64, 100)] == want


def test_a_reductions_hints_bring_their_level():
    exact = functools.partial(ck.sum, axis=1, strategy=ck.reduce_strategies()[0].strategy)
    tuning = tuned(exact, like(8, 4000), seconds=prefers_splits, level=LEVEL.MINIMAL)
    assert plan_under(tuning, exact, like(8, 4000)).blueprint.routine == "unit"
    assert [plan_under(tuning, exact, like(8, n)).reason[0] for n in (4000, 4001)] == ["t", "i"]


def test_a_stored_blueprint_that_is_illegal_in_its_bucket_is_inferred_afresh(tuning):
    (entry,) = tuning._table.entries
    winner = entry.winner._replace(blueprint=forced_matmul(64, splits=8).blueprint)
    stored = ck.Tuning._of([entry._replace(winner=winner)])
    assert plan_under(stored, ck.matmul, A, B).reason == "tuned"
    assert plan_under(stored, ck.matmul, like(200, 320), like(320, 256)).reason == "inferred"


def test_it_is_in_jits_cache_key_and_reaches_gradients_shards_and_with_kernels():
    gradient = jax.jit(
        jax.grad(lambda a, b: ck.with_kernels(jnp.matmul)(a, b).astype(F32).sum(), (0, 1))
    )
    with jax.set_mesh(mesh_of(jax.devices("cpu"), EXPLICIT)):
        arrays = A.update(sharding=P("x")), B.update(sharding=P())

        def reasons():
            return [plan.reason for plan in ck.explain(gradient, *arrays, device="h100").plans]

        with tuned(gradient, *arrays, seconds=prefers_splits):
            assert reasons() == ["tuned for one shard"] * 3
        assert reasons() == ["inferred for one shard"] * 3


def test_contexts_nest_and_belong_to_their_thread(tuning):
    def reason():
        return only_plan(ck.matmul, A, B, device="h100").reason

    with tuning, ThreadPoolExecutor(1) as elsewhere:
        with ck.Tuning(), tuning:
            assert reason() == "tuned"
        with ck.Tuning():
            assert reason() == "inferred"
        assert (reason(), elsewhere.submit(reason).result()) == ("tuned", "inferred")


@pytest.mark.parametrize(
    ("dtype", "timed", "used"),
    [(F32, (64, 64, 32), (36, 36, 20)), (F16, (1025, 4096, 1025), (2048, 4096, 2048))],
    ids=["tf32", "slow"],
)
def test_another_size_of_the_bucket_gets_neither_tf32_nor_a_poor_fit(dtype, timed, used):
    timed, used = ([like(m, k, dtype=dtype), like(k, n, dtype=dtype)] for m, k, n in (timed, used))
    tuning = tuned(ck.matmul, *timed, seconds=lambda _: 1.0)
    assert [plan_under(tuning, ck.matmul, *x).reason for x in (timed, used)] == [
        "tuned",
        "inferred",
    ]


def test_a_call_that_fails_does_not_lose_the_others():
    def seconds(blueprint):
        return 1 / isinstance(blueprint, ck.MatmulBlueprint)

    with pytest.warns(UserWarning, match="reduce .* left untuned"):
        assert len(tuned(lambda a, b: ck.sum(ck.matmul(a, b)), A, B, seconds=seconds)) == 1


def test_noise_does_not_displace_the_selectors_choice():
    times = itertools.chain([1.0], itertools.repeat(0.99))
    plan = plan_under(tuned(ck.matmul, A, B, seconds=lambda _: next(times)), ck.matmul, A, B)
    assert plan.blueprint == only_plan(ck.matmul, A, B, device="h100").blueprint


def test_a_fast_candidate_that_is_wrong_or_fails_is_not_accepted():
    usual = only_plan(ck.matmul, A, B, device="h100").blueprint

    def results(call, plan, operands):
        if plan.blueprint.splits < usual.splits:
            raise RuntimeError("no launch")
        right = jnp.matmul(*operands)
        return right.at[7, 7].set(jnp.nan) if plan.blueprint.splits > usual.splits else right

    with pytest.warns(UserWarning, match="other values"):
        tuning = tuned(ck.matmul, A, B, seconds=prefers_splits, results=results)
    assert plan_under(tuning, ck.matmul, A, B).blueprint.splits == usual.splits


def _in_tf32(x):
    return jax.lax.reduce_precision(x, 8, 10)


@pytest.mark.parametrize(
    ("other", "is_right"),
    [
        (lambda a, b: _in_tf32(a) @ _in_tf32(b), True),
        (lambda a, b: a[:, 100:] @ b[100:] + a[:, :100] @ b[:100], True),
        (lambda a, b: a[:, 1:] @ b[1:], False),
        (lambda a, b: a.astype("bfloat16").astype(F32) @ b, False),
        (lambda a, b: (a @ b).at[5, 9].add(0.25), False),
    ],
    ids=["tf32", "another order", "a term short", "bf16", "one element"],
)
def test_f32_candidates_may_differ_by_tf32_and_by_order_alone(other, is_right, recwarn):
    functions = itertools.chain([jnp.matmul], itertools.repeat(other))
    arrays = like(128, 256, dtype=F32), like(256, 256, dtype=F32)

    def results(call, plan, operands):
        with jax.default_matmul_precision("highest"):
            return next(functions)(*operands)

    tuning = tuned(ck.matmul, *arrays, seconds=lambda _: 1.0, results=results, keeps_losers=True)
    (entry,) = tuning._table.entries
    assert (len(entry.candidates) > 1) == is_right
    assert any("other values" in str(x.message) for x in recwarn) != is_right


def test_huge_results_do_not_make_every_candidate_agree():
    factors = itertools.chain([1e30], itertools.repeat(2e30))
    with pytest.warns(UserWarning, match="other values"):
        tuned(
            ck.matmul, A, B, seconds=prefers_splits, results=lambda *_: jnp.full(4, next(factors))
        )


@pytest.mark.sampled
@pytest.mark.parametrize("op", ["cross_entropy_step", "cross_entropy_gradient"])
def test_a_cross_entropys_gradient_is_tried_on_logits_that_do_not_overflow(op, monkeypatch):
    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    largest = {}

    def results(call, plan, operands):
        values = jax.jit(functools.partial(call.operation.reference, plan.problem))(*operands)
        largest[call.plan.op] = max(abs(wide(x)).max() for x in values)
        return values

    hint = ck.Inferred(ck.CrossEntropyHints(recompute=op.endswith("gradient")))
    loss = jax.grad(lambda x, w: ck.linear_cross_entropy(x, w, jnp.arange(8), strategy=hint).sum())
    tuned(loss, like(8, 2048), like(2048, 64), seconds=prefers_splits, results=results)
    assert largest[op] < 1e3


def test_the_budget_goes_to_the_costliest_calls_first():
    now, timed = [0.0], []

    def seconds(blueprint):
        now[0] += 1
        timed.append(type(blueprint))
        return 1.0

    def function(a, b):
        return ck.sum(a[0]), ck.matmul(a, b), ck.matmul(a, b)

    tuned(function, A, B, seconds=seconds, budget_seconds=6, clock=lambda: now[0])
    assert timed == [ck.MatmulBlueprint] * 3 + [ck.ReduceBlueprint] * 3
    with pytest.warns(UserWarning, match="1 calls untuned"):
        assert (
            len(tuned(function, A, B, seconds=seconds, budget_seconds=1, clock=lambda: now[0])) == 1
        )


def test_candidates_keep_the_hints_and_the_kind_of_tile():
    hinted = functools.partial(
        ck.matmul, strategy=ck.Inferred(ck.MatmulHints(tile=(None, 64, None), splits=2))
    )
    (entry,) = tuned(hinted, A, B, seconds=prefers_splits, keeps_losers=True)._table.entries
    assert len(entry.candidates) > 1
    assert {(x.tiling.tile.n, x.splits) for x, _ in entry.candidates} == {(64, 2)}
    vector = like(512, dtype=F32), like(512, 256, dtype=F32)
    (entry,) = tuned(ck.matmul, *vector, seconds=prefers_splits, keeps_losers=True)._table.entries
    assert {x.tile_matmul for x, _ in entry.candidates} == {ck.TileMatmulKind.REGISTER}


@pytest.mark.interpreter
@pytest.mark.filterwarnings("error:ck.autotune")
@pytest.mark.slow
def test_real_candidates_agree_and_the_winners_give_right_values(monkeypatch):
    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 3)

    def results(call, plan, operands):
        return interpreter.callback(call.operation.kernel, plan)(*operands)

    def function(q, k):
        out = ck.dot_product_attention(q, k, k, key_value_seq_lengths=jnp.array([150]))
        return ck.sum(out, (0, 1, 2), dtype=F32)[0]

    arrays, counter = (normal(1, 8, 1, 16), normal(1, 256, 1, 16)), itertools.count(1)
    with ck.implementation("interpret"):
        tuning = tuned(
            jax.grad(function), *arrays, seconds=lambda _: 1 / next(counter), results=results
        )
    assert len(tuning) == 3
    with tuning, ck.implementation("interpret"):
        got = jax.jit(jax.grad(function))(*arrays)
    with ck.implementation("xla"):
        assert_close(got, wide(jax.grad(function)(*(x.astype(F32) for x in arrays))), roundings=8)


@pytest.mark.filterwarnings("error:ck.autotune")
def test_candidates_need_not_agree_on_attentions_remainder():
    """It is rounding error, which depends on the blocks."""
    counter = itertools.count(1)

    def results(call, plan, operands):
        return [*[jnp.ones(1)] * 4, jnp.full(1, float(next(counter)))]

    def function(x):
        return jax.vjp(lambda x: ck.dot_product_attention(x, x, x), x)

    assert len(tuned(function, like(1, 256, 1, 16), seconds=prefers_splits, results=results)) == 1
    assert next(counter) > 2


def test_with_no_gpu_it_says_so_and_holds_nothing(monkeypatch):
    monkeypatch.setattr(api, "local_gpu", lambda: None)
    with pytest.warns(UserWarning, match="needs a Hopper GPU"):
        assert ck.autotune(ck.matmul, A, B) == ck.Tuning()
    with pytest.raises(ValueError, match="budget_seconds"):
        ck.autotune(ck.matmul, A, B, budget_seconds=0)
    with pytest.raises(TypeError, match="level"):
        ck.autotune(ck.matmul, A, B, level="full")
