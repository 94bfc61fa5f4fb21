"""`cubek-jax bench --compile-only` builds every case without a GPU, and counts its costs."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

import cubek_jax as ck
from cubek_jax._arch import Device
from cubek_jax._cli.cases.case import CUDNN, OURS, TOKAMAX, XLA, BenchCase
from cubek_jax._cli.cases.catalog import Cases, cases_for
from cubek_jax._cli.output import say
from cubek_jax._cli.pool import runs
from cubek_jax._cli.timed import meshes
from cubek_jax._cli.timed.traffic import traffic
from cubek_jax._tuning.memory import gibibytes


def build_all(run: runs.Run, cases: Cases, device: Device, names: Sequence[str]) -> int:
    run.require(_require_compiler)
    calls = {name: functools.partial(_compile_case, cases, device, name) for name in names}
    verdicts = []
    for row in run.rows(calls, f"compile {device.name}", on_gpu=False):
        verdict, detail = ("FAILED", row["error"]) if "error" in row else ("ok", row["built"])
        say(f"{verdict:6} {row['name']:48} {detail}", is_red="error" in row)
        verdicts.append(verdict)
    built, failed = map(verdicts.count, ("ok", "FAILED"))
    say(f"{built} built for {device}, {failed} failed. Nothing was timed.")
    return run.finish(has_failures=bool(failed))


def _require_compiler() -> None:
    with ck.implementation("kernel"):
        ck.testing.compile_for(ck.sum, jax.ShapeDtypeStruct((8,), "float32"))


def _compile_case(cases: Cases, device: Device, name: str) -> dict[str, Any]:
    return {"built": count(cases_for(cases, device)[name], device)}


def count(case: BenchCase, device: Device) -> str:
    """Builds a case and describes its costs. Raises if ours spills, or moves too many bytes."""
    names = [x for x in case.contenders if x not in (CUDNN, TOKAMAX)]  # Those two need a GPU.
    with ck.implementation("kernel", device=device.name):
        builds = {contender: _build(case, contender, device) for contender in names}
    if case.most_traffic:
        ours, theirs = (traffic(builds[x].hlo).nbytes for x in (OURS, XLA))
        if ours > case.most_traffic * theirs:
            raise RuntimeError(f"we move {_mebibytes(ours)}, and XLA {_mebibytes(theirs)}")
    return ", ".join(_described(case, *pair) for pair in builds.items())


class _Build(NamedTuple):
    hlo: str = ""
    report: ck.testing.CompileReport | None = None  # A build for a mesh has none.


def _build(case: BenchCase, name: str, device: Device) -> _Build:
    """Compiles a contender. A peer whose figures are unused is only lowered."""
    if case.axis_type:
        return _Build(meshes.hlo_of(case, name, device))
    if name != OURS and not (case.reports_memory or case.most_traffic):
        for function in case.contenders[name]:
            jax.jit(function).trace(*case.inputs_of(name)).lower(lowering_platforms=("cuda",))
        return _Build()
    (function,) = case.contenders[name]
    report = ck.testing._compile(function, case.inputs_of(name), None, case.compiler_options)
    if spilled := sum(kernel.spill_bytes for kernel in report.kernels):
        raise RuntimeError(f"our kernel spills {spilled} bytes")
    return _Build(report.hlo, report)


def _described(case: BenchCase, name: str, build: _Build) -> str:
    figures, report = [], build.report
    if case.most_traffic:
        nbytes, launches = traffic(build.hlo)
        figures.append(f"moves {_mebibytes(nbytes)} in {launches}")
    if report and case.reports_memory:
        figures.append(f"peak {gibibytes(case.held_bytes + report.temporary_bytes)}")
    if report and not figures:
        figures.append(f"{' + '.join(str(x.registers) for x in report.kernels)} registers")
    return f"{name} ({', '.join(figures)})" if figures else name


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.0f} MiB"
