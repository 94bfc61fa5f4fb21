"""`cubek-jax bench`: our kernels beside their peers, as a table and as JSON."""

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._cli import bench_report, output, timing
from cubek_jax._cli.bench_cases import (
    CUDNN,
    OURS,
    PEERS,
    TOKAMAX,
    XLA,
    BenchCase,
    bench_cases,
    ceilings,
    has_mosaic_peer,
)
from cubek_jax._cli.isolation import CallFailedError, Worker
from cubek_jax._plan.device import H100
from cubek_jax._primitive.target import local_hopper, require_hopper

_FORMAT_VERSION = 1


def main(
    *,
    only: str,
    timeout: float,
    compile_only: bool,
    json_path: Path | None,
    report_path: Path | None = None,
) -> int:
    cases = [case for case in bench_cases(H100.sm_count) if only in case.name]
    if not cases:
        return output.refuse(f"No case has {only!r} in its name.")
    if report_path and not importlib.util.find_spec("matplotlib"):
        return output.refuse("--report draws plots. Run `pip install matplotlib` first.")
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
            device = worker.call(require_hopper)
        except CallFailedError as error:
            return output.refuse(
                f"Nothing was timed: {error.detail}. "
                "`bench --compile-only` and `check` need no GPU."
            )
        measure = functools.partial(worker.call, _measure_on_gpu, timeout=timeout)
        names = [[case.name for case in group] for group in (ceilings(), cases)]
        return time_all(names[0], names[1], measure, device, json_path, report_path)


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
    report_path: Path | None = None,
) -> int:
    """Each file is written before the first case and after each, so an interruption keeps them."""
    versions = {"version": _FORMAT_VERSION, "jax": jax.__version__, "cubek_jax": ck.__version__}
    report: dict[str, Any] = versions | {"device": device, "ceilings": {}, "cases": []}
    report["ceiling_runs"] = []

    def save() -> None:
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n")
        if report_path:
            bench_report.write_markdown(report, report_path, with_plots=False)

    try:
        save()
    except OSError as error:
        return output.refuse(f"{error.filename} cannot be written: {error.strerror}")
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
    bench_report.show(report)
    if report_path:
        bench_report.write_markdown(report, report_path, with_plots=True)
    return int(any("error" in row for row in report["cases"]))


def _ratios(row: dict[str, Any], ceiling_rates: dict[str, float]) -> dict[str, Any]:
    seconds, ceiling = row["seconds"], ceiling_rates.get(row["unit"])
    rate = row["work"] / seconds[OURS]
    return {
        "speedup": {peer: seconds[peer] / seconds[OURS] for peer in PEERS if peer in seconds},
        "rate": rate,
        "share_of_ceiling": rate / ceiling if ceiling else None,
    }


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
        if name in (CUDNN, TOKAMAX):  # They plan on the device.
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
            peak = timing.peak_bytes(case, reports[0].temporary_bytes)
            note = f"peak {bench_report.gibibytes(peak)}"
        details.append(f"{name} ({note})" if note else name)
    return ", ".join(details)
