"""`cubek-jax bench` times our kernels beside their peers."""

import functools
import importlib.util
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._arch import Device, device_named
from cubek_jax._cli.cases.case import OURS, PEERS, XLA, has_mosaic_peer
from cubek_jax._cli.cases.catalog import Cases, cases_and_ceilings, cases_for, counted_cases
from cubek_jax._cli.output import UsageError, saving, say
from cubek_jax._cli.pool import ordering, runs, worker
from cubek_jax._cli.pool.journal import Row
from cubek_jax._cli.timed import counts, timing
from cubek_jax._cli.timed import report as bench_report
from cubek_jax._runtime.target import local_gpu, require_gpu
from cubek_jax._tuning.memory import TooLargeError

_FORMAT_VERSION = 1
_NO_GPU = "Nothing was timed: {}. `bench --compile-only` and `check` need no GPU."


def main(options: runs.Options, cases: Cases | None = None) -> int:
    cases = cases or (counted_cases if options.compile_only else cases_and_ceilings)
    if options.compile_only and options.report:
        raise UsageError("--compile-only times nothing, so there is no --report to write.")
    if options.device and not options.compile_only:
        raise UsageError("--device goes with --compile-only; bench times the local GPU.")
    device = device_named(options.device or "h100")
    *_, order = _names(cases, device, options, "case")
    if options.report and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--report draws plots. Run `pip install matplotlib` first.")
    if not has_mosaic_peer():
        say("JAX's Mosaic kernels are left out: they need `pip install absl-py`.")
    environment = runs.WITHOUT_GPU if options.compile_only else runs.ON_DEMAND
    with runs.Run("bench", options, len(order), environment) as run:
        if options.compile_only:
            return counts.build_all(run, cases, device, order)
        device = run.require(require_gpu, _NO_GPU)
        ceilings, names, order = _names(cases, device, options, f"case that runs on {device}")
        calls = {name: functools.partial(_measure, cases, name, run.jobs) for name in order}
        rows = run.rows(calls, "time", on_gpu=True)
        report = report_all(ceilings, names, rows, device.kind, options.json, options.report)
    return run.finish(has_failures=any("error" in row for row in report["cases"]))


def _names(cases: Cases, device: Device, options: runs.Options, kind: str) -> list[list[str]]:
    """Returns the ceilings, the chosen cases, and then both in the order in which they run."""
    every = cases_for(cases, device)
    ceilings = [name for name, case in every.items() if OURS not in case.contenders]
    names = options.chosen((name for name in every if name not in ceilings), kind)
    return [ceilings, names, ceilings + ordering.most_telling_first(names, ordering.BENCH_FIRST)]


def _measure(cases: Cases, name: str, jobs: int) -> dict[str, Any]:
    gpu = _open_gpu()
    with ck.implementation("kernel"):
        contest = timing.Contest(cases_for(cases, require_gpu())[name])
        with worker.gpu_turn():
            try:
                row = contest.measure()
            except TooLargeError as error:
                row = {"skipped": str(error)}
            if _holds_too_much(gpu.memory_stats() or {}, jobs):
                worker.retire()
    return row


def _holds_too_much(memory: Mapping[str, int], jobs: int) -> bool:
    """JAX never frees memory and may take 3/4 of the GPU, so idle workers must fit in the rest."""
    return memory.get("pool_bytes", math.inf) * (jobs - 1) > memory.get("bytes_limit", 0) / 3


@functools.cache
def _open_gpu() -> Any:
    with worker.gpu_turn():  # Making a CUDA context would disturb another worker's timing.
        return local_gpu()


def report_all(
    ceilings: Sequence[str],
    names: Sequence[str],
    rows: Iterable[Row],
    device: str,
    json_path: Path | None,
    report_path: Path | None = None,
) -> dict[str, Any]:
    """Prints the results. It saves the files after every row, so an interruption loses none."""
    ended: dict[str, Row] = {}

    def save(*, with_plots: bool = False) -> dict[str, Any]:
        report = _report(ceilings, names, ended, device)
        if json_path:
            with saving(json_path):
                json_path.write_text(json.dumps(report, indent=2) + "\n")
        if report_path:
            with saving(report_path):
                bench_report.write_markdown(report, report_path, with_plots=with_plots)
        return report

    report = save()
    for row in rows:
        ended[row["name"]] = row
        say(f"{len(ended)}/{len(ceilings) + len(names)} {bench_report.summary(row)}", stderr=True)
        report = save()
    bench_report.show(report)
    return save(with_plots=True)


def _report(
    ceilings: Sequence[str], names: Sequence[str], ended: Mapping[str, Row], device: str
) -> dict[str, Any]:
    """Returns what `--json` writes. Cases are in the order of `names`, whenever they ended."""
    rows = [ended[name] for name in (*ceilings, *names) if name in ended]
    peaks = [row for row in rows if row["name"] in ceilings and "seconds" in row]
    rates = {row["unit"]: row["work"] / row["seconds"][XLA] for row in peaks}
    return {
        "version": _FORMAT_VERSION,
        "jax": jax.__version__,
        "cubek_jax": ck.__version__,
        "device": device,
        "ceilings": rates,
        "cases": [x | _ratios(x, rates) if "seconds" in x else x for x in rows if x not in peaks],
        "ceiling_runs": peaks,
        "not_run": [name for name in (*ceilings, *names) if name not in ended],
    }


def _ratios(row: dict[str, Any], ceiling_rates: dict[str, float]) -> dict[str, Any]:
    seconds, ceiling = row["seconds"], ceiling_rates.get(row["unit"])
    rate = row["work"] / seconds[OURS]
    alike = (peer for peer in PEERS if peer in seconds and peer not in row.get("differs", ()))
    return {
        "speedup": {peer: seconds[peer] / seconds[OURS] for peer in alike},
        "rate": rate,
        "share_of_ceiling": rate / ceiling if ceiling else None,
    }
