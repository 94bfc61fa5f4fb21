"""Tests what `autotune`, `tune`, `bench` and `check` do on a GPU, with a pretended one."""

import contextlib
import functools
import itertools
import json
import os
import time
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._cli import bench, check, tune
from cubek_jax._cli.cases.case import (
    CUDNN,
    MOSAIC,
    OURS,
    PLAIN,
    TOKAMAX,
    XLA,
    Adapter,
    BenchCase,
    CheckCase,
)
from cubek_jax._cli.pool import runs, worker
from cubek_jax._cli.pool.runs import Options
from cubek_jax._cli.timed import timing
from cubek_jax._tuning import timers
from support import F32, like, only_plan
from tools import pretend_gpu
from tools.pretend_gpu import CUPTI, launch, on_the_host

X = like(64, dtype=F32)
UNWATCHED = contextlib.nullcontext
A, B = like(200, 512), like(512, 256)


@pytest.fixture
def gpu():
    with jax.default_device(jax.devices("cpu")[0]), pretend_gpu.installed():
        yield


@pytest.fixture
def workers(monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "serve", pretend_gpu.serve_on_it)
    monkeypatch.chdir(tmp_path)


def in_turn(x):
    """Fails unless the program runs in a turn, in a worker that reserves no memory."""

    def require(x):
        assert pretend_gpu.is_in_turn()
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        return x

    return x + 0 * on_the_host(require, jax.lax.stop_gradient(x).astype(F32))


def hangs(x):
    return on_the_host(lambda x: time.sleep(600), x)


def taking(milliseconds, function=jnp.negative):
    return lambda *xs: launch(function(*xs), milliseconds)


@pytest.mark.parametrize("runs", [1, 3])
def test_the_timers_pass_over_every_set_of_inputs(gpu, runs):
    seen = []
    spy = functools.partial(on_the_host, lambda x: seen.append(int(x)) or x)
    compiled = jax.jit(lambda x: launch(launch(spy(x), 1.0), 0.5)).lower(0).compile()
    assert timers.device_timer(compiled, [[1], [2]], runs, UNWATCHED) == pytest.approx(
        [1.5e-3] * runs
    )
    assert timers.host_timer(compiled, [[1], [2]], runs, UNWATCHED)[0] > 0
    assert seen == [1, 2] * 2 * (1 + runs)


def test_time_is_that_for_which_the_gpu_is_busy(gpu):
    def program(x):
        x = launch(launch(launch(x, 4.0), 3.0, overlap=2), 0.25, overlap=2)  # These take 5 ms.
        x = launch(x, 1.0, overlap=-9, stat="memcpy_details")
        return launch(launch(x, 0.5, stat="Memset_details"), 7.0, stat="memalloc_details")

    compiled = jax.jit(program).lower(0).compile()
    assert timers.device_timer(compiled, [[1], [2]], 2, UNWATCHED) == pytest.approx([6.5e-3] * 2)


def test_a_profile_that_has_lost_a_kernel_gives_no_time(gpu):
    with pytest.raises(RuntimeError, match="no kernels"):
        timers.device_timer(jax.jit(jnp.negative).lower(0).compile(), [[1]], 2, UNWATCHED)
    calls = itertools.count()
    lossy = functools.partial(on_the_host, lambda x: (next(calls) == 2 or CUPTI.record(1), x)[1])
    with pytest.raises(RuntimeError, match="3 kernels in 2"):
        timers.device_timer(
            jax.jit(lambda x: launch(lossy(x), 1)).lower(0).compile(), [[1]], 2, UNWATCHED
        )


@pytest.mark.parametrize("timer", [timers.device_timer, timers.host_timer])
def test_many_long_calls_in_a_row_get_a_longer_deadline(gpu, monkeypatch, timer):
    """Each takes 0.9 s, as a step of the largest model may."""
    now, watched = [0.0], []

    def step(x):
        now[0] += 0.9
        return x

    @contextlib.contextmanager
    def watch(expected):
        start = now[0]
        yield
        watched.append((expected, now[0] - start))

    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    compiled = jax.jit(lambda x: launch(on_the_host(step, x), 900)).lower(0).compile()
    assert timer(compiled, [[1], [2]], 8, watch)[0] == pytest.approx(0.9)
    np.testing.assert_allclose(watched, [(0, 0.9), (0, 0.9), (14.4, 14.4)])


@pytest.mark.filterwarnings("error:ck.autotune")
def test_autotune_times_xla_too_and_takes_it_where_it_wins(gpu, monkeypatch):
    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    monkeypatch.setattr("tools.pretend_gpu.XLA_MILLISECONDS", 0.125)
    with ck.autotune(ck.matmul, A, B, progress=False):
        plan = only_plan(ck.matmul, A, B, device="h100")
    assert plan.blueprint is None
    assert plan.reason.startswith("tuned, as it took 125.0 us")


@pytest.mark.filterwarnings("error:ck.autotune")
def test_autotune_picks_what_cupti_times_fastest(gpu):
    usual = only_plan(ck.matmul, A, B, device="h100").blueprint
    tuning = ck.autotune(ck.matmul, A, B)
    ((blueprint, seconds),) = (entry.winner for entry in tuning._table.entries)
    assert blueprint.splits > usual.splits
    assert seconds == pytest.approx(2e-3 / blueprint.splits)
    with tuning:
        assert only_plan(ck.matmul, A, B, device="h100").blueprint == blueprint


@pytest.mark.filterwarnings("error:ck.autotune")
@pytest.mark.slow
def test_autotune_times_every_operation(gpu, monkeypatch):
    def loss(x):
        x = ck.dot_product_attention(x, x, x, is_causal=True).reshape(16, 16)
        x = ck.linear(x, x, x[0], activation="gelu")
        return ck.sum(ck.softmax(ck.scale_and_mask(x, 0.5, ck.masks.Causal(), fill=0)), dtype=F32)

    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    function, x = jax.grad(loss), like(1, 16, 1, 16)
    with ck.implementation("kernel"), ck.autotune(function, x, budget_seconds=1e9, progress=False):
        plans = ck.explain(function, x, device="h100").plans
    assert {plan.reason for plan in plans} == {"tuned"}
    assert len({plan.op for plan in plans}) == 8


def test_autotune_times_a_language_models_operations(gpu, monkeypatch, tmp_path):
    def loss(x, weight, labels):
        x = ck.linear(ck.rms_norm(x), weight, weight_scale=x[0])
        x = ck.ragged_dot(ck.gated_linear(x, x, x), x[None], labels[:1])
        return ck.linear_cross_entropy(x, x, labels).sum()

    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    arrays = like(16, 16), like(16, 16, dtype="int4"), like(16, dtype="int32")
    with ck.implementation("kernel"):
        ck.autotune(loss, *arrays, budget_seconds=1e9, progress=False).save(tmp_path / "tuning")
        with ck.Tuning.load(tmp_path / "tuning"):
            plans = ck.explain(loss, *arrays, device="h100").plans
    assert [plan.reason for plan in plans] == ["tuned"] * 5


def test_autotune_times_a_mixture_of_experts(gpu, monkeypatch):
    def loss(x, experts, matrix):
        return ck.mixture_of_experts(x, experts, x[:, :2], matrix, matrix, matrix).sum()

    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    step, arrays = jax.grad(loss), (like(8, 16), like(8, 2, dtype="int32"), like(2, 16, 16))
    with (
        ck.implementation("kernel"),
        ck.autotune(step, *arrays, budget_seconds=1e9, progress=False),
    ):
        plans = ck.explain(step, *arrays, device="h100").plans
    assert {plan.reason for plan in plans} == {"tuned"}
    assert {plan.op for plan in plans} == {"experts_gate", "experts_matmul", "experts_pair"}


def test_without_cupti_the_host_clock_is_used_and_named(gpu, monkeypatch):
    monkeypatch.setattr(CUPTI, "is_available", False)
    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    with pytest.warns(UserWarning, match="CUPTI failed.*no kernels"):
        assert len(ck.autotune(ck.sum, X, progress=False)) == 1
    row = timing.Contest(BenchCase("copy", (X,), {XLA: [taking(1)]})).measure()
    assert row["timer"] == "host clock (CUPTI failed: CUPTI recorded no kernels in 4 equal runs)"
    assert row["seconds"][XLA] > 0


@pytest.mark.sampled
def test_under_another_profile_autotune_uses_the_host_clock(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("cubek_jax._tuning.search.MAX_CANDIDATES", 1)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with (
        jax.profiler.trace(tmp_path, profiler_options=options),
        pytest.warns(UserWarning, match="CUPTI failed.*already been started"),
    ):
        assert len(ck.autotune(ck.sum, X, progress=False)) == 1


def test_a_contest_takes_each_contenders_best_median_and_leaves_out_a_peer_that_refuses(gpu):
    milliseconds = itertools.cycle([1, 3, 3, 999, 3, 3])

    def uneven(x):
        assert x.all()
        CUPTI.record(next(milliseconds))
        return x

    contenders = {
        OURS: [functools.partial(on_the_host, uneven)],
        XLA: [taking(8), taking(4)],
        MOSAIC: [lambda x: x.reshape(7)],
    }
    row = timing.Contest(BenchCase("copy", (X,), contenders, reports_memory=True)).measure()
    assert row["seconds"] == pytest.approx({OURS: 3e-3, XLA: 4e-3})
    assert row["peak_bytes"].keys() == {OURS, XLA}
    assert row["left_out"][MOSAIC].startswith("TypeError")


def test_every_contender_is_autotuned_and_only_once_the_gpu_is_needed(gpu, monkeypatch):
    levels, usual = [], jax.stages.Lowered.compile

    def spy(lowered, options):
        levels.append(options.get("xla_gpu_autotune_level"))
        return usual(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    contenders = {name: [taking(1)] for name in (OURS, XLA, MOSAIC)}
    contest = timing.Contest(BenchCase("copy", (X,), contenders))
    assert levels == [0]  # Only the function that draws the inputs is compiled so far.
    contest.measure()
    assert levels == [0, None, None, None]


@pytest.mark.sampled
def test_a_peer_with_other_values_gets_a_time_and_no_ratio(gpu, capsys):
    def in_f16_unscaled(x):
        assert x.dtype == jnp.float16
        return jnp.tanh(x)

    contenders = {
        XLA: [taking(2, lambda x: 2 * jnp.tanh(x / 8))],
        OURS: [taking(1, lambda x: 2 * jnp.tanh(x / 8))],
        MOSAIC: [taking(3, in_f16_unscaled)],
        CUDNN: [taking(4, lambda x: 2 * jnp.tanh(x))],
        TOKAMAX: [taking(4, lambda x: (2 * jnp.tanh(x / 8)).at[3].set(jnp.nan))],
        PLAIN: [taking(5)],
    }
    adapters = {MOSAIC: Adapter(lambda x: [(x / 8).astype("float16")], lambda y: 2 * y)}
    case = BenchCase("tanh", (X,), contenders, adapters=adapters, unlike=(PLAIN,))
    row = {"name": "tanh"} | timing.Contest(case).measure()
    (row,) = bench.report_all([], ["tanh"], [row], "a mock", None)["cases"]
    assert row["speedup"] == pytest.approx({XLA: 2, MOSAIC: 3, PLAIN: 5})
    text = capsys.readouterr().out
    assert "4000.0 (other values)" in text
    assert "cudnn gives other values than ours" in text


def with_scratch(words):
    """It needs so many words of temporary memory."""
    return lambda x: launch(x + 0 * launch(jnp.zeros(words) + x[0], 0)[:64], 1)


def large_cases(sm_count):
    small, large = [with_scratch(64)], [with_scratch(2**20)]
    return [
        BenchCase("inputs", (like(2**40),), {OURS: [taking(1)], XLA: [taking(1)]}),
        BenchCase("temporaries", (X,), {OURS: large, XLA: small}),
        BenchCase("peer", (X,), {OURS: small, XLA: large}),
    ]


@pytest.fixture(params=["a pool", "no pool"])
def small_card(request, gpu, monkeypatch):
    stats = {"bytes_limit": 2**20} if request.param == "a pool" else None
    monkeypatch.setattr(pretend_gpu.DEVICE, "memory_stats", lambda: stats)
    if not stats:
        monkeypatch.setattr(pretend_gpu.DEVICE, "device_memory_bytes_limit", 2**20)
    yield
    bench._open_gpu.cache_clear()


@pytest.mark.sampled
def test_bench_skips_what_the_card_cannot_hold(small_card, capsys):
    names = [case.name for case in large_cases(0)]
    rows = [{"name": name} | bench._measure(large_cases, name, jobs=1) for name in names]
    inputs, temporaries, peer = bench.report_all([], names, rows, "a mock", None)["cases"]
    assert inputs.keys() == temporaries.keys() == {"name", "skipped"}
    assert (list(peer["seconds"]), list(peer["left_out"])) == ([OURS], [XLA])
    assert "temporaries: skipped, as it needs 0.01 GiB" in capsys.readouterr().out


@pytest.mark.sampled
def test_check_and_autotune_skip_what_the_card_cannot_hold(small_card, capsys):
    small, large = with_scratch(64), with_scratch(2**20)

    def cases():
        pairs = {"ours": (large, small), "reference": (small, large), "neither": (small, small)}
        return [CheckCase(name, *x, (X,), has_gradients=False) for name, x in pairs.items()]

    rows = [{"name": x.name} | check._check(cases, x.name, "kernel") for x in cases()]
    assert list(map(check._show, rows)) == ["skip", "skip", "ok"]
    assert "JAX may use" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="reduce .* is skipped: it needs"):
        assert not ck.autotune(ck.sum, like(2**20), progress=False)


def test_each_of_checks_runs_has_its_own_deadline(gpu, monkeypatch):
    monkeypatch.setattr(worker, "_tell", tell := mock.Mock())
    check._check(lambda: [CheckCase("sum", ck.sum, jnp.sum, (X,))], "sum", "kernel")
    assert [call.args[0] for call in tell.mock_calls].count(worker.Message.RUNS) == 20


def timed_cases(sm_count):
    ours = [lambda x: ck.sum(in_turn(x))]
    return [
        BenchCase("copy ceiling", (X,), {XLA: [taking(1)]}, nbytes=8000),
        BenchCase("sum", (X,), {OURS: ours, XLA: [taking(3, jnp.sum)]}, nbytes=4000),
        BenchCase("hangs", (X,), {OURS: [hangs], XLA: [taking(1)]}),
    ]


@pytest.mark.slow
def test_bench_times_names_a_hang_and_resumes(workers, tmp_path, capsys):
    path = tmp_path / "times.json"
    assert bench.main(Options(only="sum", jobs=1, json=path), timed_cases) == 0
    (row,) = json.loads(path.read_text())["cases"]
    assert row["timer"] == timing.DEVICE_TIME
    assert (row["speedup"][XLA], row["share_of_ceiling"]) == pytest.approx((1.5, 0.25))
    assert "(1.50x)" in capsys.readouterr().out

    options = Options(resume=True, jobs=1, timeout=0.2, json=path)
    assert bench.main(options, timed_cases) == 1
    hung = {"name": "hangs", "error": "hung: no answer in 0.2 s while running ours"}
    assert json.loads(path.read_text())["cases"] == [row, hung]
    assert len((tmp_path / "cubek-jax-bench.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("memory", "retires"),
    [
        ({"pool_bytes": 6, "bytes_limit": 60}, False),
        ({"pool_bytes": 7, "bytes_limit": 60}, True),
        (None, True),
    ],
)
def test_a_worker_that_holds_more_than_its_share_retires(gpu, monkeypatch, memory, retires):
    monkeypatch.setattr(pretend_gpu.DEVICE, "memory_stats", lambda: memory)
    monkeypatch.setattr(worker, "retire", retire := mock.Mock())
    bench._measure(timed_cases, "copy ceiling", jobs=4)
    bench._open_gpu.cache_clear()
    assert retire.called == retires


def checked_cases():
    noise = itertools.count()

    def unsteady(x):
        return ck.sum(x) * on_the_host(lambda _: np.float32(1 + 2**-22 * (next(noise) == 7)), x[0])

    def watched(x):
        return ck.sum(in_turn(x))

    return [
        CheckCase("right", watched, jnp.sum, (X,), needs_gpu=True),
        CheckCase("wrong", lambda x: ck.sum(x) * 1.001, jnp.sum, (X,)),
        CheckCase("rounds", ck.softmax, jax.nn.softmax, (like(4, 64),), rounds_on_the_way=True),
        CheckCase("races", unsteady, jnp.sum, (X,), has_gradients=False),
        CheckCase("hangs", hangs, jnp.positive, (X,), has_gradients=False),
    ]


def test_check_compares_values_and_bits_and_names_a_hang(workers, capsys, monkeypatch):
    assert check.main(Options(only="r", jobs=1), checked_cases) == 1
    monkeypatch.setattr(runs, "GPU_RUN_SECONDS", 0.2)
    assert check.main(Options(resume=True, jobs=1), checked_cases) == 1
    text = " ".join(capsys.readouterr().out.split()).partition("The results are in")[2]
    for line in (
        "on the GPU (NVIDIA H100",
        "ok right forward",
        "FAILED wrong forward",
        "ok rounds forward",
        "FAILED races raised RuntimeError: run 8 gave other bits",
        "FAILED hangs hung: no answer in 0.2 s while running our kernels",
        "2 passed, 3 failed",
    ):
        assert line in text


def tuned_cases(sm_count):
    return [BenchCase("sum", (X,), {OURS: [ck.sum]})]


def test_tune_stores_what_its_worker_timed(workers, tmp_path, capsys):
    path = tmp_path / "tuning.json"
    assert tune.main(Options(file=path, budget=3600, keep_losers=True), tuned_cases) == 0
    with ck.Tuning.load(path):
        assert only_plan(ck.sum, X, device="h100").reason == "tuned"
    assert tune.main(Options(file=path, replay=True), tuned_cases) == 1
    assert "100.0% at worst" in capsys.readouterr().out  # Here two splits take half the time.
