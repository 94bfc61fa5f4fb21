"""`cubek-jax bench`: our kernels beside their peers, as a table and as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from rich import box
from rich.table import Column, Table

import cubek_jax as ck
from cubek_jax._cli import output, timing
from cubek_jax._cli.bench_cases import (
    MOSAIC,
    OURS,
    XLA,
    BenchCase,
    bench_cases,
    ceilings,
    has_mosaic_peer,
)
from cubek_jax._plan.device import H100
from cubek_jax._primitive.target import local_hopper

_FORMAT_VERSION = 1
_PEERS = XLA, MOSAIC


def main(*, only: str, compile_only: bool, json_path: Path | None) -> int:
    gpu = None if compile_only else local_hopper()
    if not (gpu or compile_only):
        return output.refuse(
            f"bench needs an H100 or H200, and JAX sees {jax.devices()[0].device_kind}. "
            "Nothing was timed. `bench --compile-only` and `check` need no GPU."
        )
    cases = [c for c in bench_cases(gpu.core_count if gpu else H100.sm_count) if only in c.name]
    if not cases:
        return output.refuse(f"No case has {only!r} in its name.")
    if not has_mosaic_peer():
        output.console().print("JAX's Mosaic matmul is left out: it needs `pip install absl-py`.")
    with ck.implementation("kernel"):
        if gpu is None:
            return _compile_all([*ceilings(), *cases])
        timer, method = timing.best_timer()
        header = {"device": gpu.device_kind, "timer": method}
        return time_all(cases, ceilings(), timer, header, json_path)


def time_all(
    cases: Sequence[BenchCase],
    ceiling_cases: Sequence[BenchCase],
    timer: timing.Timer,
    header: dict[str, str],
    json_path: Path | None,
) -> int:
    """The file is written before the first case and after each, so that a hang loses only one."""
    versions = {"version": _FORMAT_VERSION, "jax": jax.__version__, "cubek_jax": ck.__version__}
    report: dict[str, Any] = versions | header | {"ceilings": {}, "cases": []}

    def save() -> None:
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n")

    try:
        save()
    except OSError as error:
        return output.refuse(f"--json {json_path} cannot be written: {error.strerror}")
    for case in ceiling_cases:
        report["ceilings"][_unit(case)] = _work(case) / timing.median_seconds(case, timer)[XLA]
    for case in cases:
        output.console(stderr=True).print(f"timing {case.name}")
        try:
            report["cases"].append(_result(case, timing.median_seconds(case, timer), report))
        except Exception as error:
            report["cases"].append({"name": case.name, "error": f"{type(error).__name__}: {error}"})
        save()
    _print(report)
    return int(any("error" in row for row in report["cases"]))


def _unit(case: BenchCase) -> str:
    return "flop/s" if case.flops else "byte/s"


def _work(case: BenchCase) -> int:
    """Flops, or else the bytes of reading each input and writing the result once."""
    result = jax.eval_shape(case.contenders[XLA][0], *case.inputs)
    return case.flops or timing.nbytes((case.inputs, result))


def _result(case: BenchCase, seconds: dict[str, float], report: dict[str, Any]) -> dict[str, Any]:
    rate = _work(case) / seconds[OURS]
    plans = ck.explain(case.contenders[OURS][0], *case.inputs).plans
    return {
        "name": case.name,
        "seconds": seconds,
        "speedup": {peer: seconds[peer] / seconds[OURS] for peer in _PEERS if peer in seconds},
        "rate": rate,
        "unit": _unit(case),
        "share_of_ceiling": rate / report["ceilings"][_unit(case)],
        "blueprints": [str(plan.blueprint) for plan in plans],
    }


def _print(report: dict[str, Any]) -> None:
    headings = ["ours, us", *(f"{peer}, us (speed-up)" for peer in _PEERS), "rate", "of ceiling"]
    table = Table("case", *(Column(text, justify="right") for text in headings), box=box.SIMPLE)
    for row in report["cases"]:
        if "error" in row:
            table.add_row(row["name"], "failed")
            continue
        micros = {name: f"{seconds * 1e6:.1f}" for name, seconds in row["seconds"].items()}
        peers = (f"{micros[p]} ({row['speedup'][p]:.2f}x)" if p in micros else "-" for p in _PEERS)
        rate = _tera(row["rate"], row["unit"])
        table.add_row(row["name"], micros[OURS], *peers, rate, f"{row['share_of_ceiling']:.0%}")
    console = output.console()
    console.print(f"{report['device']}, JAX {report['jax']}; medians of {report['timer']}")
    measured = (_tera(rate, unit) for unit, rate in report["ceilings"].items())
    console.print(f"Measured ceilings: {' and '.join(measured)}", table)
    for row in report["cases"]:
        if "error" in row:
            console.print(f"{row['name']}: {row['error']}", style="red")


def _tera(rate: float, unit: str) -> str:
    return f"{rate / 1e12:.0f} TFLOP/s" if unit == "flop/s" else f"{rate / 1e12:.2f} TB/s"


def _compile_all(cases: Sequence[BenchCase]) -> int:
    console, failures = output.console(), 0
    for case in cases:
        try:
            detail = _compile(case)
        except ck.testing.CompilerUnavailableError as error:
            return output.refuse(str(error))
        except Exception as error:
            failures += 1
            console.print(f"FAILED {case.name:48} {type(error).__name__}: {error}", style="red")
        else:
            console.print(f"{'ok':6} {case.name:48} {detail}")
    console.print(
        f"{len(cases) - failures} built for an H100, {failures} failed. Nothing was timed."
    )
    return int(bool(failures))


def _compile(case: BenchCase) -> str:
    input_sets = [case.inputs] * timing.input_set_count(case)
    details = []
    for name, tunings in case.contenders.items():
        reports = [ck.testing.compile_for(timing.rotating(f), input_sets) for f in tunings]
        kernels = reports[0].kernels if name == OURS else ()
        if spilled := sum(kernel.spill_bytes for kernel in kernels):
            raise RuntimeError(f"our kernel spills {spilled} bytes")
        registers = " + ".join(str(kernel.registers) for kernel in kernels)
        details.append(f"{name} ({registers} registers)" if kernels else name)
    return ", ".join(details)
