"""`cubek-jax bench --compile-only`: builds our kernel of every case for a GPU that is not there."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

import cubek_jax as ck
from cubek_jax._arch import Device
from cubek_jax._cli import output
from cubek_jax._cli.cases.case import CUDNN, OURS, TOKAMAX, XLA, BenchCase
from cubek_jax._cli.cases.catalog import Cases, cases_for
from cubek_jax._cli.pool import runs
from cubek_jax._cli.pool.isolation import CallFailedError
from cubek_jax._cli.timed import timing
from cubek_jax._cli.timed.traffic import traffic
from cubek_jax._tuning.memory import gibibytes


def main(options: runs.Options, cases: Cases, device: Device, names: Sequence[str]) -> int:
    console, built, failed = output.console(), 0, 0
    run = runs.Run("bench", options, cases=len(names))
    with run.pool:
        try:
            run.pool.call(_require_compiler)
        except CallFailedError as error:
            return output.refuse(error.detail)
        calls = {name: functools.partial(_compile_case, cases, device, name) for name in names}
        for row in run.rows(calls, f"compile {device.name}", on_gpu=False):
            if "error" in row:
                failed += 1
                console.print(f"FAILED {row['name']:48} {row['error']}", style="red")
            else:
                built += 1
                console.print(f"{'ok':6} {row['name']:48} {row['built']}")
    console.print(f"{built} built for {device}, {failed} failed. Nothing was timed.")
    return run.finish(has_failures=bool(failed))


def _require_compiler() -> None:
    with ck.implementation("kernel"):
        ck.testing.compile_for(ck.sum, jax.ShapeDtypeStruct((8,), "float32"))


def _compile_case(cases: Cases, device: Device, name: str) -> dict[str, Any]:
    case = cases_for(cases, device)[name]
    names = [x for x in case.contenders if x not in (CUDNN, TOKAMAX)]  # They plan on the device.
    with ck.implementation("kernel", device=device.name):
        reports = {contender: _build(case, contender) for contender in names}
    if case.most_traffic:
        ours, theirs = (traffic(reports[x].hlo).nbytes for x in (OURS, XLA))
        if ours > case.most_traffic * theirs:
            raise RuntimeError(f"we move {_mebibytes(ours)}, and XLA {_mebibytes(theirs)}")
    return {"built": ", ".join(_described(case, *pair) for pair in reports.items())}


def _build(case: BenchCase, name: str) -> Any:
    """Its report. Where no figure is wanted of a peer, lowering shows that it takes the case."""
    if name != OURS and not (case.reports_memory or case.most_traffic):
        for function in case.contenders[name]:
            jax.jit(function).trace(*case.inputs_of(name)).lower(lowering_platforms=("cuda",))
        return None
    (function,) = case.contenders[name]
    report = ck.testing._compile(function, case.inputs_of(name), None, case.compiler_options)
    if spilled := sum(kernel.spill_bytes for kernel in report.kernels):
        raise RuntimeError(f"our kernel spills {spilled} bytes")
    return report


def _described(case: BenchCase, name: str, report: Any) -> str:
    figures = []
    if case.most_traffic:
        nbytes, launches = traffic(report.hlo)
        figures.append(f"moves {_mebibytes(nbytes)} in {launches}")
    if case.reports_memory:
        figures.append(f"peak {gibibytes(timing.peak_bytes(case, report.temporary_bytes))}")
    if report and not figures:
        figures.append(f"{' + '.join(str(x.registers) for x in report.kernels)} registers")
    return f"{name} ({', '.join(figures)})" if figures else name


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.0f} MiB"
