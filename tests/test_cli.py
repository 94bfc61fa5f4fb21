import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._cli import bench, check, timing
from cubek_jax._cli.bench_cases import MODEL_PREFIX, MOSAIC, OURS, STEP_SUFFIX, XLA, BenchCase
from cubek_jax._cli.check_cases import CheckCase, check_cases
from cubek_jax._cli.isolation import CallFailedError
from cubek_jax._cli.main import main
from support import F32, assert_healthy, like, normal


def command(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    program = [sys.executable, "-m", "cubek_jax", *arguments]
    return subprocess.run(program, env=environment, capture_output=True, text=True)


def troubled_cases():
    def wrong_gradient(x):
        return ck.sum(2 * x) - ck.sum(jax.lax.stop_gradient(x))

    functions = {
        "hangs": lambda x: time.sleep(600),
        "crashes": lambda x: os.abort(),
        "raises": lambda x: ck.sum(x, 5),
        "wrong": lambda x: ck.sum(x) * 1.001,
        "nan": lambda x: ck.sum(x) * jnp.nan,
        "gradient": wrong_gradient,
        "right": ck.sum,
    }
    return [CheckCase(name, f, jnp.sum, (like(64, dtype=F32),)) for name, f in functions.items()]


@pytest.mark.kernels
def test_check_survives_and_names_every_kind_of_failure(capsys):
    assert check.main(only="", timeout=20, cases=troubled_cases) == 1
    text = " ".join(capsys.readouterr().out.split())
    for line in (
        "FAILED hangs hung",
        "FAILED crashes crashed: Abort",
        "FAILED raises raised ValueError",
        "FAILED wrong",
        "FAILED nan",
        "FAILED gradient forward 0.0",
        "ok right",
        "1 passed, 6 failed",
    ):
        assert line in text


@pytest.mark.interpreter
def test_check_says_where_it_ran():
    done = command("check", "--only", "max bf16[130,7]")
    assert done.returncode == 0, done.stderr
    assert "in the interpreter" in done.stdout
    assert "1 passed, 0 failed" in done.stdout


@pytest.mark.compiles
@pytest.mark.parametrize("case", [c for c in check_cases() if c.needs_gpu], ids=lambda c: c.name)
@pytest.mark.sweep
def test_the_cases_that_only_a_gpu_runs_compile(case):
    cotangent = jax.eval_shape(case.ours, *case.inputs)
    with ck.implementation("kernel"):
        run = check.forward_and_backward(case.ours, case.has_gradients)
        assert_healthy(ck.testing.compile_for(run, cotangent, *case.inputs))


def test_bench_without_a_gpu_reports_no_time(tmp_path):
    done = command("bench", "--json", str(tmp_path / "times.json"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs an H100" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.compiles
def test_bench_compiles_without_a_gpu(capsys):
    assert main(["bench", "--compile-only", "--only", "f16 4096x4096, k=4096, grad"]) == 0
    assert "3 built for an H100, 0 failed" in capsys.readouterr().out


def test_a_filter_that_matches_nothing_is_an_error(capsys):
    assert main(["bench", "--compile-only", "--only", "softmux"]) == 2
    assert "softmux" in capsys.readouterr().err


def test_bench_reports_medians_ratios_and_shares(tmp_path, capsys):
    x = like(256, dtype=F32)

    def marked(value):
        return lambda x: jnp.full_like(x, value)

    def timer(compiled, input_sets, runs):
        """A function takes as many seconds as the value that it returns, with one outlier."""
        assert not jnp.array_equal(input_sets[0][0], input_sets[1][0])
        return [999.0] + [float(sum(out[0] for out in compiled(input_sets)))] * (runs - 1)

    ours, xla = [marked(2)], [marked(3)]
    cases = {
        "peak": BenchCase("peak", (x,), {XLA: [marked(1)]}, 100),
        "flops": BenchCase(
            "flops", (x,), {OURS: ours, XLA: xla, MOSAIC: [marked(8), marked(4)]}, 50
        ),
        "bytes": BenchCase("bytes", (x,), {OURS: [marked(4)], XLA: [marked(2)]}),
    }

    def measure(name):
        if name not in cases:
            raise CallFailedError("hung: no answer")
        return timing.measure(cases[name], timer)

    path, names = tmp_path / "times.json", (["peak", "copy"], ["flops", "bytes"])
    assert bench.time_all(*names, measure, "a mock", path) == 1
    report = json.loads(path.read_text())
    hung, flops, copy = report["cases"]
    assert report["ceilings"] == {"flop/s": 100}
    assert hung == {"name": "copy", "error": "hung: no answer"}
    assert (flops["speedup"], flops["share_of_ceiling"]) == ({XLA: 1.5, MOSAIC: 2}, 0.25)
    assert (copy["speedup"], copy["rate"], copy["share_of_ceiling"]) == ({XLA: 0.5}, 512, None)
    assert "(1.50x)" in capsys.readouterr().out
    assert bench.time_all(*names, measure, "a mock", tmp_path / "absent" / "times.json") == 2


def test_bench_sums_up_the_model_matmuls(capsys):
    def measure(name):
        seconds = {OURS: 1.0, XLA: float(name.removeprefix(MODEL_PREFIX))}
        return {"seconds": seconds, "timer": timing.DEVICE_TIME, "work": 1, "unit": "flop/s"}

    names = [f"{MODEL_PREFIX}0.5", f"{MODEL_PREFIX}8", "100"]
    assert bench.time_all([], names, measure, "a mock", None) == 0
    assert "2 of 2 timed: geometric mean 2.00x, worst 0.50x" in capsys.readouterr().out


def test_a_case_that_cupti_fails_on_says_that_it_used_the_host_clock(capsys):
    def failing(*_):
        raise RuntimeError("no subscriber")

    row = timing.measure(BenchCase("copy", (like(256),), {XLA: [jnp.negative]}), failing)
    assert row["timer"] == "host clock (CUPTI failed: no subscriber)"
    assert row["seconds"].keys() == {XLA}
    assert bench.time_all(["ceiling"], [], lambda name: row, "a mock", None) == 0
    assert "ceiling: host clock" in capsys.readouterr().out


def test_the_report_has_losses_failures_and_plots(tmp_path):
    def measure(name):
        if name == "hangs":
            assert "(0.50x)" in path.read_text()
            raise CallFailedError("hung: no answer")
        seconds = {OURS: 2.0 + 5 * name.endswith(STEP_SUFFIX), XLA: 1.0}
        row = {"seconds": seconds, "timer": timing.DEVICE_TIME, "unit": "flop/s"}
        return row | {
            "work": 4e12 + 15e12 * name.endswith(STEP_SUFFIX),
            "left_out": {MOSAIC: "No."},
        }

    path, names = tmp_path / "my times.md", ["loses", "loses" + STEP_SUFFIX, "hangs"]
    assert bench.time_all(["peak"], names, measure, "a mock", None, path) == 1
    text = path.read_text()
    for part in "| 2 TFLOP/s | 50% |", "| hangs | failed |", "alone: 3 TFLOP/s", "left out. No.":
        assert part in text
    for plot in "speedup", "ceiling":
        assert f"(my%20times-{plot}.svg)" in text
        assert "loses" in (tmp_path / f"my times-{plot}.svg").read_text()


def test_a_report_without_matplotlib_names_the_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--report", "unwritten.md"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_a_peer_that_refuses_is_left_out():
    peers = {OURS: [jnp.negative], XLA: [jnp.negative], MOSAIC: [lambda x: x.reshape(7)]}
    case = BenchCase("copy", (like(256),), peers, reports_memory=True)
    row = timing.measure(case, lambda *_: [1.0])
    assert row["seconds"].keys() == row["peak_bytes"].keys() == {OURS, XLA}
    assert row["left_out"][MOSAIC].startswith("TypeError")


def test_check_notices_bits_that_change():
    check.require_same_bits(lambda: [jnp.array([jnp.nan])])
    zeros = iter([0.0, 0.0, -0.0])
    with pytest.raises(RuntimeError, match="run 3"):
        check.require_same_bits(lambda: [jnp.array([next(zeros)])])


@pytest.mark.parametrize(
    "case", [c for c in check_cases() if "2^31" in c.name], ids=lambda c: c.name
)
def test_the_largest_cases_would_pass_at_a_small_size(case):
    (function,), x = case.ours.args, normal(8, 2048, dtype=F32)
    with jax.default_matmul_precision("highest"):
        got, want = function(jnp.pad(x, [(8, 0), (0, 0)]))[-8:], case.reference(x)
    assert jnp.allclose(got, want, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "parts"),
    [
        ("matmul 4096 4096 4096", ["choice:\n", "64x256x16", "runners-up:", "the limit is 192"]),
        ("matmul 64 64 64 --dtype float32 --precision highest --batch 2", ["register tile"]),
        ("reduce 32 512 4095 --axis 1 --op argmax --device h200", ["argmax abc->ac", "an H200"]),
        ("softmax 4096 50257 --gradients", ["softmax_derivative of"]),
        ("attention 1 1 32 128 --keys 65536 --key-heads 8", ["splits 16", "shared memory"]),
        ("attention 1 8 1 512 --causal", ["plain XLA: the attention kernels take head dims"]),
    ],
)
def test_plan(arguments, parts, capsys):
    assert main(["plan", *arguments.split()]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in [*parts, "estimate"]), text


@pytest.mark.parametrize("arguments", ["reduce 8 --axis 3", "attention 1 8 3 8 --key-heads 2"])
def test_plan_refuses_bad_shapes_without_a_traceback(arguments, capsys):
    assert main(["plan", *arguments.split()]) == 2
    assert capsys.readouterr().err


def test_tune_without_a_gpu_stores_nothing(tmp_path):
    done = command("tune", str(tmp_path / "tuning.json"))
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "needs an H100" in done.stderr


def test_an_unsupported_jax_names_the_command():
    program = "import jax; jax.__version_info__ = (0, 10, 0); import cubek_jax"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "jax>=0.11.2,<0.13"' in done.stderr
