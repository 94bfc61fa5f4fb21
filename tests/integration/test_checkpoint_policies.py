"""Which of our operations each checkpoint policy spares the backward pass."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._runtime.define import OPERATIONS
from support import F32, like

POLICIES = ck.checkpoint_policies
X, W, ROWS = like(32, 64), jnp.ones((64, 64), "bfloat16"), jnp.arange(32)


def attention(x):
    return ck.dot_product_attention(*[x.reshape(32, 1, 64)] * 3)


def mixture(x):
    return ck.mixture_of_experts(x, ROWS[:, None] % 2, x[:, :1], *[jnp.stack([W, W])] * 3)


# Each operation has a call, and whether `dots_saveable` and its no-batch version save it.
CALLS = {
    "matmul": (lambda x: ck.matmul(x, W), True, True),
    "linear": (lambda x: ck.linear(x, W, W[0]), True, True),
    "quantised_matmul": (lambda x: ck.linear(x, W.astype("int8"), weight_scale=W[0]), True, True),
    "gated_linear": (lambda x: ck.gated_linear(x, W, W), True, True),
    "ragged_dot": (lambda x: ck.ragged_dot(x, jnp.stack([W, W]), jnp.array([9, 23])), True, True),
    "experts_gate": (mixture, True, True),
    "cross_entropy": (lambda x: ck.linear_cross_entropy(x, W, ROWS), True, True),
    "attention": (attention, True, False),
    "softmax": (ck.softmax, False, False),
    "norm": (lambda x: ck.rms_norm(x, W[0]), False, False),
    "reduce": (lambda x: ck.sum(x, 1), False, False),
    "scale_and_mask": (lambda x: ck.scale_and_mask(x, 2.0, ck.masks.Causal()), False, False),
}


def count(op, function, policy):
    """Counts the calls of `op` in a gradient that needs its result."""
    block = jax.checkpoint(lambda x: jnp.sin(function(x).astype(F32)).sum(), policy=policy)
    plans = ck.explain(jax.value_and_grad(block), X, device="h100").plans
    return sum(plan.op in (op, f"{op}_step") for plan in plans)  # A step holds a forward pass.


@pytest.mark.parametrize("op", CALLS)
def test_a_policy_saves_one_call_of_each_operation_that_holds_a_matmul(op):
    function, *saved = CALLS[op]
    again = count(op, function, jax.checkpoint_policies.dots_saveable)
    policies = POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable
    assert again >= 2
    assert [again - count(op, function, policy) for policy in policies] == saved


def test_no_operation_is_left_out():
    """Whatever takes a kind of matmul tile is saved, but for the derivatives listed here."""
    recomputed = {
        f"{op}_{kind}" for op in ("gate", "attention") for kind in ("tangent", "gradient")
    }
    for primitive, operation in OPERATIONS.items():
        params = dict.fromkeys(x.name for x in dataclasses.fields(operation.problem_type))
        is_wanted = (
            hasattr(operation.hints_type, "tile_matmul") and operation.name not in recomputed
        )
        assert POLICIES.dots_saveable(primitive, **params) == is_wanted, primitive
