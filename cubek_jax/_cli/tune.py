"""`cubek-jax tune` tunes the benchmark's shapes, or compares the selector with stored times."""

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
from cubek_jax._cli.cases.case import OURS, BenchCase
from cubek_jax._cli.cases.catalog import Cases, bench_cases, cases_for
from cubek_jax._cli.output import UsageError, saving, say
from cubek_jax._cli.pool import ordering, runs, worker
from cubek_jax._cli.pool.isolation import CallFailedError
from cubek_jax._runtime.target import Target, require_gpu
from cubek_jax._runtime.tuning_keys import Key, key_of
from cubek_jax._tuning import api
from cubek_jax._tuning.search import Search, run_on_gpu

MEAN_REGRET, WORST_REGRET = 0.05, 0.15
_EXACT = ck.AutotuneLevel.FULL


def main(options: runs.Options, cases: Cases = bench_cases) -> int:
    named, path = cases_for(cases, H100), options.file
    chosen = [named[name] for name in options.chosen(named)]
    try:
        known = ck.Tuning.load(path) if options.replay or path.exists() else ck.Tuning()
    except (OSError, ck.TuningFileError) as error:
        raise UsageError(error) from None
    if options.replay:
        return _report_regret(known, chosen)
    done = frozenset(x.key for x in known._table.entries if x.candidates or not options.keep_losers)
    with runs.Run("tune", options, cases=1) as run:
        device = run.require(require_gpu, "Nothing was tuned or stored: {}.")

        def tune(name: str) -> ck.Tuning:
            call = functools.partial(_tune_on_gpu, cases, name, options, done)
            return run.call(call, options.run_seconds(on_gpu=True))

        names = options.chosen(cases_for(cases, device), f"case that runs on {device}")
        return tune_all(ordering.most_telling_first(names, ordering.BENCH_FIRST), tune, known, path)


def tune_all(
    names: Sequence[str], tune: Callable[[str], ck.Tuning], known: ck.Tuning, path: Path
) -> int:
    """Adds each case's tuning to `known`, and saves it at once, so an interruption loses none."""
    has_failures = False
    with saving(path):
        known.save(path)
        for number, name in enumerate(names, 1):
            say(f"{number}/{len(names)} {name}")
            try:
                known |= tune(name)
            except CallFailedError as error:
                has_failures = True
                say(f"FAILED {name}: {error}", is_red=True)
            known.save(path)
    say(f"{path} holds {len(known)} calls.")
    return int(has_failures)


def _tune_on_gpu(cases: Cases, name: str, options: runs.Options, done: frozenset[Key]) -> ck.Tuning:
    warnings.filterwarnings("error", "ck.autotune: .*(other values|not run|left untuned)")
    case = cases_for(cases, device := require_gpu())[name]
    run = functools.partial(run_on_gpu, running=worker.running)
    search = Search(device=device, level=_EXACT, budget_seconds=options.budget, done=done, run=run)
    return api.tune(search, case.contenders[OURS][0], case.inputs, keeps_losers=options.keep_losers)


def _regrets(tuning: ck.Tuning, cases: Sequence[BenchCase]) -> dict[str, float]:
    """Returns how much slower each choice was than the best, or infinity if it was never timed."""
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


def _report_regret(tuning: ck.Tuning, cases: Sequence[BenchCase]) -> int:
    if not (found := _regrets(tuning, cases)):
        raise UsageError(
            "The file has no candidates for these cases; tune with --keep-losers, on one of the "
            f"GPUs that can be planned for without one: {', '.join(DEVICES)}."
        )
    mean, worst = statistics.fmean(found.values()), max(found.values())
    for name, regret in sorted(found.items(), key=lambda item: -item[1]):
        say(f"{'untimed' if regret == math.inf else f'{regret:.1%}':>8} {name}")
    say(
        f"The selector's regret is {mean:.1%} on average and {worst:.1%} at worst; "
        f"the bounds are {MEAN_REGRET:.0%} and {WORST_REGRET:.0%}."
    )
    return int(mean > MEAN_REGRET or worst > WORST_REGRET)
