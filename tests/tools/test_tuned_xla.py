"""Plain XLA as a candidate of `autotune`, and what a call does once XLA has won."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._arch import DEVICES
from cubek_jax._runtime import lowering
from cubek_jax._runtime.target import Target
from integration.sharding_cases import EXPLICIT, mesh_of
from support import F32, assert_close, like, normal, only_plan, wide
from tools.tuning_support import prefers_splits, tuned

A, B = like(200, 512), like(512, 256)


def won_by_xla(function, *args, **options):
    return tuned(function, *args, seconds=prefers_splits, xla_seconds=1e-6, **options)


def plans_of(function, *args):
    return ck.explain(function, *args, device="h100").plans


@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize(("xla_seconds", "wins"), [(0.999, True), (1.0, True), (1.001, False)])
def test_auto_runs_no_kernel_that_is_slower_than_xla(device, xla_seconds, wins):
    options = {"xla_seconds": xla_seconds, "device": DEVICES[device]}
    with tuned(ck.matmul, A, B, seconds=lambda _: 1.0, **options):
        assert (only_plan(ck.matmul, A, B, device=device).blueprint is None) == wins


def test_its_win_is_stored_and_explained_and_kernel_keeps_the_fastest_blueprint(tmp_path):
    (tuning := won_by_xla(ck.matmul, A, B)).save(tmp_path / "tuning.json")
    loaded = ck.Tuning.load(tmp_path / "tuning.json")
    assert loaded == tuning
    usual = only_plan(ck.matmul, A, B, device="h100").blueprint
    with loaded:
        assert "XLA: tuned, as it took 1.0 us" in str(ck.explain(ck.matmul, A, B, device="h100"))
        assert only_plan(ck.matmul, like(1024, 512), B, device="h100").reason == "inferred"
        with ck.implementation("kernel"):
            plan = only_plan(ck.matmul, A, B, device="h100")
        assert len(tuned(ck.matmul, A, B, seconds=prefers_splits)) == 1  # It can be tuned again.
    assert plan.reason == "tuned"
    assert plan.blueprint.splits > usual.splits


@pytest.mark.compiles
@pytest.mark.filterwarnings("error::cubek_jax.FallbackWarning")
def test_the_compiled_program_has_no_kernel():
    with won_by_xla(ck.matmul, A, B):
        assert not ck.testing.compile_for(ck.matmul, A, B).kernels


def test_a_timing_does_not_decide_for_a_call_that_is_padded_otherwise():
    odd, even = [like(2047, 2047)] * 2, [like(2048, 2048)] * 2
    with won_by_xla(ck.matmul, *odd):
        assert only_plan(ck.matmul, *even, device="h100").blueprint
    with tuned(ck.matmul, *even, seconds=lambda _: 1.0, xla_seconds=2.0):
        assert "needs no padded copies" in only_plan(ck.matmul, *odd, device="h100").reason


def test_it_wins_calls_as_they_are_fused():
    def loss(x, w):
        y = ck.matmul(ck.gated_linear(x, w, w * 2), w.T)
        return jnp.sin(jax.nn.relu(ck.matmul(y, w) + 1)).astype(F32).sum()

    function, arrays = jax.value_and_grad(loss, (0, 1)), (like(2048, 512), B)
    usual = plans_of(function, *arrays)
    with won_by_xla(function, *arrays):
        plans = plans_of(function, *arrays)
    assert "matmul_gate_gradient" in [plan.op for plan in usual]
    assert [plan.problem for plan in plans] == [plan.problem for plan in usual]
    assert all(plan.reason.startswith("tuned, as") for plan in plans)


def test_it_is_timed_when_no_time_is_left_for_other_kernels():
    clock = functools.partial(next, itertools.chain([0, 0], itertools.repeat(9)))
    tuning = won_by_xla(ck.matmul, A, B, budget_seconds=1, clock=clock, keeps_losers=True)
    (entry,) = tuning._table.entries
    assert (len(entry.candidates), entry.prefers_xla) == (1, True)


def test_it_does_not_win_with_other_values():
    with pytest.warns(UserWarning, match="plain XLA gave other values"):
        tuning = won_by_xla(ck.matmul, A, B, xla=lambda *_: jnp.ones(1))
    with tuning:
        assert only_plan(ck.matmul, A, B, device="h100").blueprint


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(ck.matmul, strategy=ck.Inferred(ck.MatmulHints(splits=1))),
        lambda a, b: ck.dot_product_attention(*[a.reshape(1, 200, 8, 64)] * 3),
        lambda a, b: ck.ragged_dot(a, b[None], jnp.array([200])),
    ],
    ids=["hints", "attention", "ragged_dot"],
)
def test_hints_and_kernels_that_save_memory_never_yield_to_it(function):
    (entry,) = won_by_xla(function, A, B)._table.entries
    assert entry.xla_seconds == math.inf
    with ck.Tuning._of([entry._replace(xla_seconds=1e-9)]):  # A user may edit the file.
        assert only_plan(function, A, B, device="h100").blueprint


@pytest.mark.parametrize(
    ("function", "plain", "hidden"),
    [
        (lambda x: ck.einsum("mk,nk->mn", x, x, out_sharding=P()), lambda x: x @ x.T, 0),
        (ck.softmax, jax.nn.softmax, -np.inf),
        (lambda x: ck.logsumexp(x, 1), lambda x: jax.nn.logsumexp(x, 1), -np.inf),
        (lambda x: ck.argmax(x, 1).astype(F32), lambda x: jnp.argmax(x, 1), -np.inf),
    ],
    ids=["matmul", "softmax", "logsumexp", "argmax"],
)
def test_shards_run_it_and_combine_its_partial_results(function, plain, hidden, monkeypatch):
    """The CPU poses as an H100, so a shard that kept its kernel could not be lowered."""
    monkeypatch.setattr(lowering, "without_kernels", lambda _: Target())
    x = np.array(normal(8, 256))
    x[0, :192] = hidden  # That is a whole shard of the row.
    want = wide(plain(x.astype(F32)))
    with jax.set_mesh(mesh_of(jax.devices("cpu"), EXPLICIT)):
        x = jax.device_put(x, P(None, "x"))
        with won_by_xla(function, x, level=ck.AutotuneLevel.FULL):
            (plan,) = plans_of(function, x)
            got = jax.jit(function)(x)
    assert plan.blueprint is None
    assert plan.reason.endswith("for one shard")
    assert_close(got, want)
