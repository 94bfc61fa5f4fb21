"""`cubek-jax tune`: tunes the benchmark's shapes, and holds the selector against stored times."""

import functools
import math
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import DEVICES, H100
from cubek_jax._cli import output
from cubek_jax._cli.cases.case import OURS, BenchCase
from cubek_jax._cli.cases.catalog import Cases, bench_cases, cases_for
from cubek_jax._cli.pool import ordering, runs, worker
from cubek_jax._cli.pool.isolation import CallFailedError, Pool
from cubek_jax._runtime.target import Target, require_gpu
from cubek_jax._runtime.tuning_keys import Key, key_of
from cubek_jax._tuning import api
from cubek_jax._tuning.search import Search, run_on_gpu

MEAN_REGRET, WORST_REGRET = 0.05, 0.15
_EXACT = ck.AutotuneLevel.FULL


def main(
    path: Path,
    options: runs.Options,
    *,
    keeps_losers: bool = False,
    replay: bool = False,
    cases: Cases = bench_cases,
) -> int:
    chosen = [case for case in cases(H100.sm_count) if options.only in case.name]
    if not chosen:
        return output.refuse(f"No case has {options.only!r} in its name.")
    try:
        known = ck.Tuning.load(path) if replay or path.exists() else ck.Tuning()
    except (OSError, ck.TuningFileError) as error:
        return output.refuse(str(error))
    if replay:
        return report_regret(known, chosen)
    done = frozenset(x.key for x in known._table.entries if x.candidates or not keeps_losers)
    with Pool(1, options.compile_seconds, runs.ON_DEMAND) as pool:
        try:
            device = pool.call(require_gpu)
        except CallFailedError as error:
            return output.refuse(f"Nothing was tuned or stored: {error.detail}.")

        def tune(name: str) -> ck.Tuning:
            call = functools.partial(_tune_on_gpu, cases, name, options.budget, keeps_losers, done)
            return pool.call(call, options.run_seconds(on_gpu=True))

        names = ordering.most_telling_first(
            (x for x in cases_for(cases, device) if options.only in x),
            ordering.BENCH_FIRST,
        )
        return tune_all(names, tune, known, path)


def tune_all(
    names: Sequence[str], tune: Callable[[str], ck.Tuning], known: ck.Tuning, path: Path
) -> int:
    """The file is written before the first case and after each, so an interruption keeps them."""
    console, failures = output.console(), 0
    try:
        known.save(path)
        for number, name in enumerate(names, 1):
            console.print(f"{number}/{len(names)} {name}")
            try:
                known |= tune(name)
            except CallFailedError as error:
                failures += 1
                console.print(f"FAILED {name}: {error}", style="red")
            known.save(path)
    except OSError as error:
        return output.refuse(f"{path} cannot be written: {error.strerror}")
    console.print(f"{path} holds {len(known)} calls.")
    return int(bool(failures))


def _tune_on_gpu(
    cases: Cases, name: str, budget: float, keeps_losers: bool, done: frozenset[Key]
) -> ck.Tuning:
    warnings.filterwarnings("error", "ck.autotune: .*(other values|not run|left untuned)")
    case = cases_for(cases, device := require_gpu())[name]
    run = functools.partial(run_on_gpu, running=worker.running)
    search = Search(device=device, level=_EXACT, budget_seconds=budget, done=done, run=run)
    return api.tune(search, case.contenders[OURS][0], case.inputs, keeps_losers=keeps_losers)


def regrets(tuning: ck.Tuning, cases: Sequence[BenchCase]) -> dict[str, float]:
    """How much slower today's choice was than the best. It is infinite if that was never timed."""
    stored, found = tuning._table.by_key, {}
    cards = (re.fullmatch(r"(\w+) with ([1-9]\d*) SMs", key.device) for key in stored)
    for device in {DEVICES[x[1]].with_sms(int(x[2])) for x in cards if x and x[1] in DEVICES}:
        target = Target(device, assumes_tuning=True)
        for case in (x for x in cases if device.arch.has_wgmma or not x.needs_hopper):
            for call in _explain.calls_of(case.contenders[OURS][0], case.inputs, target):
                plan = call.plan
                entry = stored.get(key_of(plan.op, plan.problem, call.strategy, device, _EXACT))
                if entry and (times := dict(entry.candidates)):
                    name = f"{device.name} {plan.op} of {plan.problem}{call.strategy}"
                    found[name] = times.get(plan.blueprint, math.inf) / min(times.values()) - 1
    return found


def report_regret(tuning: ck.Tuning, cases: Sequence[BenchCase]) -> int:
    if not (found := regrets(tuning, cases)):
        return output.refuse(
            "The file has no candidates for these cases; tune with --keep-losers, on one of the "
            f"GPUs that can be planned for without one: {', '.join(DEVICES)}."
        )
    console, mean, worst = output.console(), statistics.fmean(found.values()), max(found.values())
    for name, regret in sorted(found.items(), key=lambda item: -item[1]):
        console.print(f"{'untimed' if regret == math.inf else f'{regret:.1%}':>8} {name}")
    console.print(
        f"The selector's regret is {mean:.1%} on average and {worst:.1%} at worst; "
        f"the bounds are {MEAN_REGRET:.0%} and {WORST_REGRET:.0%}."
    )
    return int(mean > MEAN_REGRET or worst > WORST_REGRET)
