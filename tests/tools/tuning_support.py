"""Runs a search with no GPU, with a made-up clock, and plain XLA in place of each kernel."""

import jax

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._tuning import api
from cubek_jax._tuning.search import Search


def tuned(function, *args, seconds, level=ck.AutotuneLevel.BALANCED, results=None, **fields):
    """`seconds(blueprint)` is the timer, and `results(call, plan, operands)` the kernel.

    Plain XLA takes `xla_seconds`, and by default agrees with the selector's choice and loses.
    """
    xla_seconds, xla_results, last = fields.pop("xla_seconds", 1e9), fields.pop("xla", None), []

    def run(call, plan, operands):
        if plan.blueprint is None:
            return xla_results(*operands) if xla_results else last[0], lambda: xla_seconds
        last[:] = [results(call, plan, operands) if results else jax.numpy.zeros(1)]
        return last[0], lambda: seconds(plan.blueprint)

    keeps_losers, fields = fields.pop("keeps_losers", False), {"budget_seconds": 1e9} | fields
    search = Search(level=level, run=run, **{"device": H100} | fields)
    return api.tune(search, function, args, keeps_losers=keeps_losers)


def prefers_splits(blueprint):
    return 1 / getattr(blueprint, "splits", 1)
