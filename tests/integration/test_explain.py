import jax
import pytest
from jax import lax

import cubek_jax as ck
from support import like, only_plan


def test_plans_come_in_order_from_nested_functions():
    def model(x):
        x = jax.jit(ck.matmul)(x, x)
        x, _ = lax.scan(lambda x, _: (jax.checkpoint(ck.scale_and_mask)(x, 2.0), None), x, length=2)
        return lax.cond(True, ck.max, lambda x: x[0, 0], x)

    plans = ck.explain(model, like(64, 64), device="h100").plans
    assert [plan.op for plan in plans] == ["matmul", "scale_and_mask", "reduce"]
    kinds = [ck.MatmulBlueprint, ck.ScaleAndMaskBlueprint, ck.ReduceBlueprint]
    assert [type(plan.blueprint) for plan in plans] == kinds


def test_the_table_labels_its_estimate_and_gives_reasons():
    def model(x):
        return ck.matmul(x, x), ck.matmul(x.astype("complex64"), x)

    text = " ".join(str(ck.explain(model, like(4096, 4096), device="h100")).split())
    for part in "estimate", "h100", "bf16[4096,4096]", "64x256x16", "XLA: there is no matmul":
        assert part in text
    assert "no cubek_jax operation" in str(ck.explain(lambda x: x, 1.0))


def test_a_fallback_has_a_reason_and_no_blueprint_or_time():
    plan = only_plan(ck.sum, like(8), device=jax.devices("cpu")[0])
    assert (plan.blueprint, plan.estimated_seconds) == (None, None)
    assert "Hopper" in plan.reason


def test_an_h200_has_faster_memory():
    h100, h200 = (only_plan(ck.sum, like(2**30), device=name) for name in ("h100", "h200"))
    assert h100.estimated_seconds / h200.estimated_seconds == pytest.approx(4.3 / 3.0, rel=0.02)


def test_an_unknown_device():
    with pytest.raises(ValueError, match=r"'v100'.*h100"):
        ck.explain(ck.sum, like(8), device="v100")
