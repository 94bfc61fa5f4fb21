"""Under `"auto"`, a matmul that needs padded copies goes to XLA if that moves fewer bytes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._cli.timed.traffic import traffic
from integration.sharding_cases import EXPLICIT, mesh_of
from support import F32, like, only_plan
from tools.tuning_support import tuned

ODD, HEAD, SCORES = like(4097, 4097), like(768, 50257), like(64, 197, 197)


def product(ops, a, b):
    return ops.matmul(a, b)


def plus(ops, a, b, c):
    return ops.matmul(a, b) + c


def gated(ops, x, gate, up):
    return ck.gated_linear(x, gate, up) if ops is ck else jax.nn.silu(x @ gate) * (x @ up)


# Each call has the most bytes that it may move, as a share of XLA's. Under 1, it keeps its kernel.
CALLS = {
    "batched": (1.1, product, SCORES, like(64, 197, 65)),
    "square": (1.1, product, ODD, ODD),
    "f32": (1.1, product, *[ODD.update(dtype=F32)] * 2),
    "head": (1.1, product, like(8192, 768), HEAD),
    "head's dx": (1.1, lambda ops, a, b: ops.matmul(a, b.T), like(8192, 50257), HEAD),
    "bias": (1.1, plus, like(8192, 768), HEAD, like(50257)),
    "residual": (1.1, plus, like(8192, 2730), like(2730, 1024), like(8192, 1024)),
    "gated, decoding": (1.1, gated, like(8, 4096), *[like(4096, 10923)] * 2),
    "gated": (0.9, gated, like(8192, 2048), *[like(2048, 5461)] * 2),
    "gelu": (
        0.9,
        lambda *x: jax.nn.gelu(plus(*x)),
        *(like(8192, 1001), like(1001, 3003), like(3003)),
    ),
}


@pytest.mark.compiles
@pytest.mark.parametrize("name", CALLS)
def test_odd_sides_move_no_more_than_xla(name):
    most, call, *arrays = CALLS[name]
    ours, theirs = (ck.testing.compile_for(functools.partial(call, x), *arrays) for x in (ck, jnp))
    assert traffic(ours.hlo).nbytes <= most * traffic(theirs.hlo).nbytes
    assert bool(ours.kernels) == (most < 1)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x, w: ck.matmul(x, w.T), (like(8192, 768), like(50257, 768))),
        (lambda x, w: ck.matmul(jnp.sin(x), w), (like(64, 2048, 197), like(197, 64))),
        (ck.linear, (like(8192, 768), HEAD, like(50257))),
        (functools.partial(ck.matmul, strategy=ck.Inferred(ck.MatmulHints(splits=1))), (ODD, ODD)),
    ],
    ids=["nothing is padded", "XLA pads as it computes", "XLA would store f32", "hints"],
)
def test_other_odd_calls_keep_their_kernel(function, arrays):
    assert only_plan(function, *arrays, device="h100").blueprint


def test_explain_gives_the_reason_and_a_tuning_can_overrule_it():
    assert "needs no padded copies" in only_plan(ck.matmul, SCORES, SCORES, device="h100").reason
    with tuned(ck.matmul, SCORES, SCORES, seconds=lambda _: 1.0, xla_seconds=2.0):
        assert only_plan(ck.matmul, SCORES, SCORES, device="h100").reason == "tuned"


def test_it_is_the_shards_sides_that_count():
    mesh = mesh_of(jax.devices("cpu"), EXPLICIT)
    x = like(256, 4096)
    with jax.set_mesh(mesh):
        for columns, is_padded in (8192, False), (8196, True):
            w = like(4096, columns * mesh.shape["x"]).update(sharding=P(None, "x"))
            plan = only_plan(ck.matmul, x.update(sharding=P()), w, device="h100")
            assert (plan.blueprint is None) == is_padded


def test_the_result_of_xlas_matmul_is_known_to_be_stored():
    plans = ck.explain(lambda *x: ck.max(ck.matmul(*x), 1), like(8192, 768), HEAD, device="h100")
    assert [plan.blueprint is None for plan in plans.plans] == [True, False]
