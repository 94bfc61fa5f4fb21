"""The cost model's registers, against the compiler's."""

import functools

import jax
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100, cost
from cubek_jax._kernels.rows.estimates import fold_registers, registers_to_map
from cubek_jax._kernels.rows.geometry import Pass
from cubek_jax._ops.scale_and_mask.selector import thread_tile
from cubek_jax._ops.softmax import selector as softmax_selector
from support import F32, compiled, like, only_plan


def estimated(plan):
    if plan.op == "scale_and_mask":
        return registers_to_map(thread_tile(plan.problem, plan.blueprint).thread_elements)
    if plan.op == "reduce":
        return fold_registers(Pass(plan.problem.start.rows, plan.blueprint))
    return softmax_selector.registers(plan.problem, Pass(plan.problem.rows, plan.blueprint))


def softmax_tangent(x):
    return jax.jvp(ck.softmax, (x,), (x,))[1]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (ck.softmax, like(32768, 2048, dtype=F32)),
        (ck.softmax, like(32768, 8192, dtype=F32)),
        (ck.softmax, like(32768, 16384)),
        (ck.softmax, like(4096, 50257)),
        (softmax_tangent, like(32768, 4096, dtype=F32)),
        (functools.partial(ck.max, axis=1), like(32768, 16384, dtype=F32)),
        (functools.partial(ck.sum, axis=1), like(4096, 50257)),
        (functools.partial(ck.scale_and_mask, scale=0.3, mask=ck.masks.Causal()), like(8192, 8192)),
    ],
)
def test_the_estimate_is_near_the_compiled_count(function, x):
    (kernel,) = compiled(function, x).kernels
    plan = ck.explain(function, x, device="h100").plans[-1]
    assert estimated(plan) == pytest.approx(kernel.registers, rel=0.3)


@pytest.mark.parametrize(("registers", "blocks"), [(16, 16), (64, 8), (65, 7), (94, 5), (255, 2)])
def test_residency_follows_the_registers(registers, blocks):
    assert cost.resident_blocks(H100, registers) == blocks * H100.sm_count


def test_the_estimated_time_follows_the_registers(monkeypatch):
    plan = only_plan(ck.softmax, like(32768, 256), device="h100")
    monkeypatch.setattr(softmax_selector, "registers_to_hold", lambda elements: 255)
    assert softmax_selector.estimate(plan.problem, H100, plan.blueprint) > plan.estimated_seconds
