"""Tuning can pick any of a selector's candidates, so those are emulated too."""

import itertools

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import H100
from cubek_jax._cli import check
from cubek_jax._cli.cases.catalog import check_cases
from cubek_jax._runtime.target import Target
from cubek_jax._runtime.tuning_keys import Entry, Timing, key_of
from cubek_jax._tuning.candidates import candidates

CASES = [
    "matmul bf16[256,192] bf16[192,320]",
    "einsum f32[72,160] f32[160,96]",
    "einsum f32[1000,3]",
    "einsum int8[72,160]",
    "linear bf16[72,48]",
    "scale_and_mask bf16[3,72,128]",
    "mean f16[3,5003]",
    "min f16[3,50,9]",
    "logsumexp f32[24,40]",
    "log_softmax f32[3,2051]",
    "softmax f16[2,70,24]",
    "attention bf16 1x200x2x64",
    "attention f16 2x130x2x80",
    "attention bf16 2x1x4x128",
]


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("prefix", CASES)
def test_other_candidates_give_right_values(prefix, request):
    case = next(case for case in check_cases() if case.name.startswith(prefix))
    function = check.forward_and_backward(case.ours, case.has_gradients)
    arguments = jax.eval_shape(case.ours, *case.inputs), *case.inputs
    calls = [x for x in _explain.calls_of(function, arguments, Target()) if x.plan.blueprint]
    random, count = np.random.default_rng(0), request.config.getoption("--candidates")
    others = [[x.blueprint for x in candidates(call, H100)[0][1:]] for call in calls]
    picks = [[each[n] for n in random.permutation(len(each))[:count]] for each in others]
    assert any(picks)
    for blueprints in itertools.zip_longest(*picks):
        chosen = [pair for pair in zip(calls, blueprints, strict=True) if pair[1]]
        with ck.Tuning._of(itertools.starmap(entry, chosen)):
            assert "tuned" in {plan.reason for plan in ck.explain(function, *arguments).plans}
            errors = check._check(check_cases, case.name, "emulate")["errors"]
        assert max(errors) <= 1, blueprints


def entry(call, blueprint):
    plan = call.plan
    key = key_of(plan.op, plan.problem, call.strategy, H100, ck.AutotuneLevel.FULL)
    return Entry(key, tuple(plan.problem.sizes.values()), Timing(blueprint, 1.0))
