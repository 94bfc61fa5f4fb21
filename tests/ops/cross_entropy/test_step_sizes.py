"""The work and memory of a loss and its gradients in three matmuls, at real sizes."""

import math
import re

import jax
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._arch import H100, device_named
from cubek_jax._ops.cross_entropy.step import schedule
from cubek_jax._runtime.compiler import absent_gpu
from ops.cross_entropy.steps import (
    APART,
    HEAD,
    STEP,
    axis_types,
    mean,
    ops,
    plans,
    training,
    with_z_loss,
)
from ops.cross_entropy.test_values import RECOMPUTE, ours
from support import (
    BF16,
    F16,
    F32,
    compiled,
    like,
)
from tools.tuning_support import prefers_splits, tuned

ROOM = 0.04 * H100.memory_bytes


@pytest.mark.parametrize("tokens", [8192, 8 * 4095, 2**20])
@pytest.mark.parametrize("weight", [(4096, 128256), (2304, 262144)])
@pytest.mark.parametrize("device", ["h100", "a100", "h200"])
def test_chunks_repeat_few_tokens_and_fit(tokens, weight, device):
    given = like(tokens, weight[0]), like(*weight), like(tokens, dtype="int32")
    (plan,), gpu = plans(training(ours, mean), *given, device=device), device_named(device)
    found = schedule.schedule_of(plan.problem, gpu, None)
    products = found.logits, found.to_x.problem, found.to_weight.problem
    work = found.count * sum(math.prod(x.layout.size) for x in products)
    assert 3 <= work / (tokens * math.prod(weight)) < 3.1
    assert sum(found.held_bytes) <= 0.04 * gpu.memory_bytes


@pytest.mark.parametrize(
    ("tokens", "hinted", "held"),
    [(8192, 2**31, 2**31), (8192, 2**30, None), (8192, 1, None), (2**20, 1, 2**20 * 32768)],
)
def test_a_limit_is_kept_or_else_the_routine_that_holds_less_runs(tokens, hinted, held):
    """Four matmuls hold 32 KiB for each token. With several chunks, three hold 1 GiB of dw."""
    step = training(ours, mean, strategy=ck.Inferred(ck.CrossEntropyHints(memory_bytes=hinted)))
    plan = plans(step, like(tokens, 4096), HEAD[1], like(tokens, dtype="int32"), device="h100")[-1]
    if held:
        assert sum(schedule.schedule_of(plan.problem, H100, None).held_bytes) <= held
    else:
        assert "three matmuls would hold more than" in plan.reason


def test_a_small_gpu_computes_the_logits_again():
    assert ops(training(ours, mean), *HEAD, device="l4") == APART


def test_a_tuning_reaches_the_step_and_an_older_one_keeps_its_calls():
    given = like(256, 64), like(64, 512), like(256, dtype="int32")
    step, apart = (training(ours, mean, strategy=x) for x in (None, RECOMPUTE))
    tuning = tuned(apart, *given, seconds=prefers_splits)
    for each, wanted in (
        (tuning, APART),
        (tuning | tuned(step, *given, seconds=prefers_splits), STEP),
    ):
        with each:
            assert [(x.op, x.reason) for x in plans(step, *given)] == [(x, "tuned") for x in wanted]


def kernel_calls(hlo):
    assert not re.search(r" dot\(|cublas", hlo)
    return hlo.count('custom_call_target="mosaic_gpu')


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("tokens", "weight", "dtype", "device", "options"),
    [
        (8192, (4096, 128256), BF16, "h100", {}),
        (2**20, (128256, 4096), BF16, "h100", {"is_tied": True}),
        (8 * 4095, (262144, 2304), BF16, "h100", {"is_tied": True, "logits_soft_cap": 30.0}),
        (65536, (768, 50257), BF16, "h100", {}),
        (16384, (4096, 128256), F16, "h100", {}),
        (16384, (50257, 768), F32, "h100", {"is_tied": True}),
        (32768, (4096, 128256), BF16, "a100", {}),
        (4096, (50257, 1024), F32, "a100", {"is_tied": True, "logits_soft_cap": 30.0}),
        (8192, (262144, 2304), BF16, "a100", {"is_tied": True, "logits_soft_cap": 30.0}),
    ],
)
def test_three_matmuls_and_one_pass_hold_4_percent(tokens, weight, dtype, device, options):
    features = weight[options.get("is_tied", False)]
    given = like(tokens, features, dtype=dtype), like(*weight, dtype=dtype)
    with ck.implementation("kernel", device=device):
        report = compiled(
            training(ours, with_z_loss, **options), *given, like(tokens, dtype="int32")
        )
    assert report.temporary_bytes <= ROOM
    assert kernel_calls(report.hlo) == 4
    # A copy of the logits' gradient, or of dw's totals, would cost a pass for every chunk.
    copies = re.findall(r"\[([\d,]+)\]\S* copy\(", report.hlo)
    assert all(math.prod(map(int, x.split(","))) < 2**24 for x in copies)
    (rescale,) = (x for x in report.kernels if x.name.endswith("rescale"))
    assert all(re.search(rf"\b{x}G?\.E\.128", rescale.machine_code) for x in ("LD", "ST"))


@pytest.mark.compiles
@axis_types
@pytest.mark.parametrize(
    "specs", [(P("x"), P(), P("x")), (P(), P("x"), P())], ids=["data", "words"]
)
def test_each_gpu_of_a_mesh_holds_4_percent(axis_type, specs):
    mesh = jax.sharding.Mesh(absent_gpu.devices("h100", 2), "x", (axis_type,))
    given = like(16, 4096, 4096), like(128256, 4096), like(16, 4096, dtype="int32")
    pairs = zip(given, specs, strict=True)
    given = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in pairs]
    with jax.set_mesh(mesh):
        program = jax.jit(training(ours, with_z_loss, is_tied=True)).lower(*given).compile()
    assert program.memory_analysis().temp_size_in_bytes <= ROOM
    assert kernel_calls(program.as_text()) == 4
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())
