"""`cubek-jax bench`: our kernels beside their peers, as a table and as JSON."""

import functools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from rich import box
from rich.table import Column, Table

import cubek_jax as ck
from cubek_jax._cli import output, timing
from cubek_jax._cli.bench_cases import (
    CUDNN,
    MODEL_PREFIX,
    MOSAIC,
    OURS,
    STEP_SUFFIX,
    XLA,
    BenchCase,
    bench_cases,
    ceilings,
    has_mosaic_peer,
)
from cubek_jax._cli.isolation import CallFailedError, Worker
from cubek_jax._plan.device import H100
from cubek_jax._primitive.target import local_hopper

_FORMAT_VERSION = 1
_PEERS = XLA, CUDNN, MOSAIC


def main(*, only: str, timeout: float, compile_only: bool, json_path: Path | None) -> int:
    cases = [case for case in bench_cases(H100.sm_count) if only in case.name]
    if not cases:
        return output.refuse(f"No case has {only!r} in its name.")
    if not has_mosaic_peer():
        output.console().print(
            "JAX's Mosaic kernels are left out: they need `pip install absl-py`."
        )
    if compile_only:
        with ck.implementation("kernel"):
            return _compile_all([*ceilings(), *cases])
    # Only the worker touches the GPU, so that killing it frees the device.
    with Worker() as worker:
        try:
            device = worker.call(_hopper_kind)
        except CallFailedError as error:
            return output.refuse(
                f"Nothing was timed: {error.detail}. "
                "`bench --compile-only` and `check` need no GPU."
            )
        measure = functools.partial(worker.call, _measure_on_gpu, timeout=timeout)
        names = [[case.name for case in group] for group in (ceilings(), cases)]
        return time_all(names[0], names[1], measure, device, json_path)


def _hopper_kind() -> str:
    if gpu := local_hopper():
        return gpu.device_kind
    raise RuntimeError(f"bench needs an H100 or H200, and JAX sees {jax.devices()[0].device_kind}")


def _measure_on_gpu(name: str) -> dict[str, Any]:
    cases = *ceilings(), *bench_cases(local_hopper().core_count)
    with ck.implementation("kernel"):
        return timing.measure(next(case for case in cases if case.name == name))


def time_all(
    ceiling_names: Sequence[str],
    names: Sequence[str],
    measure: Callable[[str], dict[str, Any]],
    device: str,
    json_path: Path | None,
) -> int:
    """The file is written before the first case and after each, so an interruption keeps them."""
    versions = {"version": _FORMAT_VERSION, "jax": jax.__version__, "cubek_jax": ck.__version__}
    report: dict[str, Any] = versions | {"device": device, "ceilings": {}, "cases": []}
    report["ceiling_runs"] = []

    def save() -> None:
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n")

    try:
        save()
    except OSError as error:
        return output.refuse(f"--json {json_path} cannot be written: {error.strerror}")
    for name in *ceiling_names, *names:
        output.console(stderr=True).print(f"timing {name}")
        try:
            row: dict[str, Any] = {"name": name, **measure(name)}
        except CallFailedError as error:
            report["cases"].append({"name": name, "error": str(error)})
        else:
            if name in ceiling_names:
                report["ceilings"][row["unit"]] = row["work"] / row["seconds"][XLA]
                report["ceiling_runs"].append(row)
            else:
                report["cases"].append(row | _ratios(row, report["ceilings"]))
        save()
    _print(report)
    return int(any("error" in row for row in report["cases"]))


def _ratios(row: dict[str, Any], ceiling_rates: dict[str, float]) -> dict[str, Any]:
    seconds, ceiling = row["seconds"], ceiling_rates.get(row["unit"])
    rate = row["work"] / seconds[OURS]
    return {
        "speedup": {peer: seconds[peer] / seconds[OURS] for peer in _PEERS if peer in seconds},
        "rate": rate,
        "share_of_ceiling": rate / ceiling if ceiling else None,
    }


def _print(report: dict[str, Any]) -> None:
    headings = ["ours, us", *(f"{peer}, us (speed-up)" for peer in _PEERS), "rate", "of ceiling"]
    table = Table("case", *(Column(text, justify="right") for text in headings), box=box.SIMPLE)
    for row in report["cases"]:
        table.add_row(row["name"], *(["failed"] if "error" in row else _cells(row)))
    console = output.console()
    console.print(f"{report['device']}, JAX {report['jax']}; medians of {timing.DEVICE_TIME}")
    measured = (_tera(rate, unit) for unit, rate in report["ceilings"].items())
    console.print(f"Measured ceilings: {' and '.join(measured)}", table)
    models = [row for row in report["cases"] if row["name"].startswith(MODEL_PREFIX)]
    if speedups := [row["speedup"][XLA] for row in models if XLA in row.get("speedup", ())]:
        console.print(
            f"Model matmuls against XLA, {len(speedups)} of {len(models)} timed: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}x, worst {min(speedups):.2f}x"
        )
    for row in *report["ceiling_runs"], *report["cases"]:
        if (note := row.get("error") or row["timer"]) != timing.DEVICE_TIME:
            console.print(f"{row['name']}: {note}", style="red")
        for name, size in row.get("peak_bytes", {}).items():
            console.print(f"{row['name']}: {name} peaks at {_gibibytes(size)}")
        for peer, reason in row.get("left_out", {}).items():
            console.print(f"{row['name']}: {peer} was left out. {reason}")
    for name, rate in _backward_rates(report["cases"]).items():
        console.print(f"{name}, backward alone: {_tera(rate, 'flop/s')}")


def _backward_rates(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """From the difference between a step and its forward pass."""
    timed = {row["name"]: row for row in rows if "error" not in row}
    return {
        name: (step["work"] - row["work"]) / (step["seconds"][OURS] - row["seconds"][OURS])
        for name, row in timed.items()
        if (step := timed.get(name + STEP_SUFFIX))
    }


def _cells(row: dict[str, Any]) -> list[str]:
    micros = {name: f"{seconds * 1e6:.1f}" for name, seconds in row["seconds"].items()}
    peers = (f"{micros[p]} ({row['speedup'][p]:.2f}x)" if p in micros else "-" for p in _PEERS)
    share = f"{row['share_of_ceiling']:.0%}" if row["share_of_ceiling"] else "-"
    return [micros[OURS], *peers, _tera(row["rate"], row["unit"]), share]


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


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
    details = []
    for name, tunings in case.contenders.items():
        if name == CUDNN:  # It plans on the device.
            continue
        reports = [
            ck.testing._compile(f, case.inputs, "h100", case.compiler_options) for f in tunings
        ]
        kernels = reports[0].kernels if name == OURS else ()
        if spilled := sum(kernel.spill_bytes for kernel in kernels):
            raise RuntimeError(f"our kernel spills {spilled} bytes")
        registers = " + ".join(str(kernel.registers) for kernel in kernels)
        note = f"{registers} registers" if kernels else ""
        if case.reports_memory:
            note = f"peak {_gibibytes(timing.peak_bytes(case, reports[0].temporary_bytes))}"
        details.append(f"{name} ({note})" if note else name)
    return ", ".join(details)
