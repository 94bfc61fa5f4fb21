import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._cli import bench, check
from cubek_jax._cli.cases.case import MODEL_PREFIX, MOSAIC, OURS, PEERS, STEP_SUFFIX, XLA, CheckCase
from cubek_jax._cli.cases.catalog import check_cases
from cubek_jax._cli.main import main
from cubek_jax._cli.output import UsageError
from cubek_jax._cli.pool import ordering
from cubek_jax._cli.pool.runs import Options
from cubek_jax._cli.timed import timing
from cubek_jax._runtime import implementation
from support import F32, assert_healthy, like, normal

CHECKOUT = str(Path(ck.__file__).parents[1])


@pytest.fixture(autouse=True)
def results_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": CHECKOUT}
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
@pytest.mark.slow
def test_check_survives_and_names_every_kind_of_failure(capsys):
    assert check.main(Options(compile_timeout=20, jobs=2), troubled_cases) == 1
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


@pytest.mark.compiles
def test_check_says_where_it_ran():
    done = command("check", "--only", "max bf16[130,7]")
    assert done.returncode == 0, done.stderr
    assert "in the emulator" in done.stdout
    assert "1 passed, 0 failed" in done.stdout


@pytest.mark.compiles
@pytest.mark.parametrize("case", [c for c in check_cases() if c.needs_gpu], ids=lambda c: c.name)
@pytest.mark.slow
def test_the_cases_that_only_a_gpu_runs_compile(case):
    cotangent = jax.eval_shape(case.ours, *case.inputs)
    with ck.implementation("kernel"):
        run = check.forward_and_backward(case.ours, case.has_gradients)
        assert_healthy(ck.testing.compile_for(run, cotangent, *case.inputs))


def test_bench_without_a_gpu_reports_no_time(tmp_path):
    done = command("bench", "--json", str(tmp_path / "times.json"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "need an NVIDIA GPU" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.compiles
@pytest.mark.slow
def test_bench_compiles_without_a_gpu(capsys):
    assert main(["bench", "--compile-only", "--only", "f16 4096x4096, k=4096, grad"]) == 0
    assert "3 built for the H100, 0 failed" in capsys.readouterr().out


@pytest.mark.compiles
@pytest.mark.slow
def test_bench_counts_bytes_under_each_type_of_mesh_axis(capsys):
    assert main(["bench", "--compile-only", "--only", "snippet: column sum,"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for axis_type in "Auto", "Explicit":
        assert re.search(rf"{axis_type} mesh of 2 ours \(moves 3\d MiB", text)  # It has 64 in all.


def test_a_filter_that_matches_nothing_is_an_error(capsys):
    assert main(["bench", "--compile-only", "--only", "softmux"]) == 2
    assert "softmux" in capsys.readouterr().err


def timed(name, seconds, work, unit="flop/s", **fields):
    row = {"name": name, "seconds": seconds, "work": work, "unit": unit}
    return row | {"timer": timing.DEVICE_TIME} | fields


def test_bench_reports_ratios_and_shares_in_order_however_the_cases_end(tmp_path, capsys):
    rows = [
        timed("bytes", {OURS: 4, XLA: 2}, 2048, "byte/s"),
        timed("flops", {OURS: 2, XLA: 3, MOSAIC: 4}, 50),
        {"name": "copy", "error": "hung: no answer"},
        timed("peak", {XLA: 1}, 100, timer="host clock"),
    ]
    path, names = tmp_path / "times.json", (["peak", "copy"], ["flops", "late", "bytes"])
    bench.report_all(*names, rows, "a mock", path)
    report = json.loads(path.read_text())
    hung, flops, copy = report["cases"]
    assert (report["ceilings"], report["not_run"], hung) == ({"flop/s": 100}, ["late"], rows[2])
    assert (flops["speedup"], flops["share_of_ceiling"]) == ({XLA: 1.5, MOSAIC: 2}, 0.25)
    assert (copy["speedup"], copy["rate"], copy["share_of_ceiling"]) == ({XLA: 0.5}, 512, None)
    text = capsys.readouterr().out
    assert all(part in text for part in ["(1.50x)", "peak: host clock", "1 cases have not been"])
    with pytest.raises(UsageError, match=r"absent/times\.json cannot be written"):
        bench.report_all(*names, rows, "a mock", tmp_path / "absent" / "times.json")


def test_bench_sums_up_the_model_matmuls(capsys):
    seconds = {f"{MODEL_PREFIX}a": 0.5, f"{MODEL_PREFIX}b": 8, "other": 100}
    rows = [timed(name, {OURS: 1.0, XLA: each}, 1) for name, each in seconds.items()]
    bench.report_all([], list(seconds), rows, "a mock", None)
    assert "2 of 2 timed: geometric mean 2.00x, worst 0.50x" in capsys.readouterr().out


def test_bench_compares_the_rate_on_documents_with_the_rate_without(capsys):
    rows = [
        timed(f"causal{STEP_SUFFIX}", {OURS: 4.0}, 80),
        timed(f"causal, 8 documents{STEP_SUFFIX}", {OURS: 1.0}, 15),
        timed("window, 8 documents", {OURS: 1.0}, 15),
    ]
    bench.report_all([], [row["name"] for row in rows], rows, "a mock", None)
    text = capsys.readouterr().out
    assert f"8 documents{STEP_SUFFIX}: 0.75 of our rate without documents" in text
    assert text.count("without documents") == 1


def test_the_report_has_losses_failures_and_plots(tmp_path):
    def rows():
        yield timed("peak", {XLA: 1.0}, 4e12)
        yield timed("loses", {OURS: 2.0, XLA: 1.0}, 4e12, left_out={MOSAIC: "No."})
        assert "(0.50x)" in path.read_text()
        yield timed("loses" + STEP_SUFFIX, {OURS: 7.0, XLA: 1.0}, 19e12)
        yield {"name": "hangs", "error": "hung: no answer"}

    path, names = tmp_path / "my times.md", ["loses", "loses" + STEP_SUFFIX, "hangs"]
    bench.report_all(["peak"], names, rows(), "a mock", None, path)
    text = path.read_text()
    for part in "| 2 TFLOP/s | 50% |", "| hangs | failed |", "alone: 3 TFLOP/s", "left out. No.":
        assert part in text
    for plot in "speedup", "ceiling":
        assert f"(my%20times-{plot}.svg)" in text
        assert "loses" in (tmp_path / f"my times-{plot}.svg").read_text()


def test_the_plot_shows_every_peer_even_if_a_case_lacks_some(tmp_path):
    rows = [timed("all", dict.fromkeys((OURS, *PEERS), 1.0), 1), timed("one", {OURS: 1, XLA: 2}, 1)]
    bench.report_all([], ["all", "one"], rows, "a mock", None, tmp_path / "times.md")
    plot = (tmp_path / "times-speedup.svg").read_text()
    assert [peer for peer in PEERS if peer not in plot] == []


def test_a_report_without_matplotlib_names_the_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--report", "unwritten.md"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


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


@pytest.mark.parametrize(("text", "name"), [("H100", "h100"), ("RTX 4090", "rtx4090")])
def test_a_device_may_be_spelled_as_people_do(text, name, monkeypatch, capsys):
    monkeypatch.setattr(check, "main", lambda options: options.device)
    monkeypatch.setattr(bench, "main", lambda options: options.device)
    assert main(["check", "--device", text]) == name
    assert main(["bench", "--compile-only", "--device", text]) == name
    assert main(["plan", "reduce", "8", "--device", text]) == 0
    assert f"the {name.upper()}" in capsys.readouterr().out
    with ck.implementation("xla", device=text):
        assert implementation.current().device.name == name
    with pytest.raises(SystemExit):
        main(["check", "--device", f"{text}0"])
    assert "is not known; use one of" in capsys.readouterr().err


def test_tune_without_a_gpu_stores_nothing(tmp_path):
    done = command("tune", str(tmp_path / "tuning.json"))
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "need an NVIDIA GPU" in done.stderr


def test_an_unsupported_jax_names_the_command():
    program = "import jax; jax.__version_info__ = (0, 10, 0); import cubek_jax"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "jax>=0.11.2,<0.13"' in done.stderr


FIRST_PASS = [x.name for x in check_cases() if x.name in ordering.CHECK_FIRST and not x.needs_gpu]


@pytest.mark.kernels
@pytest.mark.always
@pytest.mark.parametrize("name", FIRST_PASS)
def test_every_kernel_gives_right_values(name):
    """However few cases `--quick` takes of the other tests, these run each kernel."""
    result = check._check(check_cases, name, implementation.current().executor.name)
    assert max(result["errors"]) <= 1
