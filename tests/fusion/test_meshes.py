"""Calls absorb their neighbours under Explicit mesh axes, and exchange no more for it."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import H100
from cubek_jax._cli.cases.case import OURS, XLA, BenchCase, Sharded
from cubek_jax._cli.cases.models import snippets
from cubek_jax._cli.cases.plain import JAX
from cubek_jax._cli.timed import counts
from cubek_jax._core import AutotuneLevel
from cubek_jax._runtime import tuning_keys
from cubek_jax._runtime.compiler import absent_gpu
from cubek_jax._runtime.target import Target
from fusion.test_values import CASES, left_to_xla
from integration.sharding_cases import AUTO, EXPLICIT
from integration.test_sharding import collectives, placed
from support import BF16, F32, assert_close, in_float64, like

ROWS, WHOLE, COLUMNS = P("x"), P(), P(None, "x")
HEADS = P(None, None, "x")
SPECS = {
    "transpose": [ROWS, WHOLE],
    "transposed result": [WHOLE, COLUMNS],
    "residual": [ROWS, WHOLE, ROWS],
    "f32 residual, narrowed": [WHOLE, COLUMNS, COLUMNS],
    "bias and gelu": [WHOLE, COLUMNS, ROWS],
    "a scale for each row and column": [ROWS, ROWS, ROWS, WHOLE],
    "widened logsumexp": [COLUMNS],
    "temperature": [ROWS, WHOLE],
    "masked scale, then softmax, with its gradient": [COLUMNS, COLUMNS],
    "head-major": [COLUMNS] * 3,
    "repeated heads": [ROWS] * 3,
}


def mesh_of(devices, axis_type=EXPLICIT):
    return jax.sharding.Mesh(devices[:2], "x", (axis_type,))


@pytest.mark.emulator
@pytest.mark.parametrize("name", SPECS)
def test_neighbours_are_absorbed_and_the_values_are_right(name):
    function, inputs, allowed = CASES[name]
    ours = functools.partial(function, ck)
    with jax.set_mesh(mesh_of(jax.devices("cpu"))), ck.implementation("emulate"):
        arrays = list(map(jax.device_put, inputs, SPECS[name]))
        assert left_to_xla(ours, arrays) <= {"reshard", *allowed.split()}
        got, types = jax.jit(ours)(*arrays), jax.eval_shape(ours, *arrays)
    want = in_float64(functools.partial(function, JAX), *inputs)
    for x, aval, truth in zip(*map(jax.tree.leaves, (got, types, want)), strict=True):
        assert x.sharding.spec == aval.sharding.spec
        assert_close(x, truth, roundings=8)


COUNTED = {case.name: case for case in snippets.on_meshes()}


@pytest.mark.compiles
@pytest.mark.parametrize("name", COUNTED)
def test_a_snippet_on_two_h100s_moves_no_more_than_xla(name):
    assert re.fullmatch(r"ours \(moves .*\), xla \(moves .*\)", counts.count(COUNTED[name], H100))


@pytest.mark.compiles
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_the_count_is_of_one_shard_and_fails_a_case_that_moves_more(axis_type):
    def twice(x):
        return -jax.lax.optimization_barrier(-x)

    contenders, inputs = {OURS: [twice], XLA: [jnp.negative]}, (like(4096, 4096),)
    case = BenchCase(
        "twice",
        inputs,
        contenders,
        most_traffic=1.1,
        axis_type=axis_type,
        sharded=Sharded({"x": 2}, [ROWS]),
    )
    with pytest.raises(RuntimeError, match="we move 64 MiB, and XLA 32 MiB"):
        counts.count(case, H100)


def with_master_weights(x, w):
    return ck.matmul(x, w.astype(BF16), out_sharding=ROWS)


@pytest.mark.compiles
def test_a_sharded_weight_is_gathered_after_its_cast():
    mesh = mesh_of(absent_gpu.devices("h100", 2))
    arrays = placed(mesh, [like(16, 4096), like(4096, 14336, dtype=F32)], [ROWS, COLUMNS])
    with jax.set_mesh(mesh), ck.implementation("kernel"):
        hlo = jax.jit(with_master_weights).lower(*arrays).compile().as_text()
    assert collectives(hlo) == [("all-gather", {"bf16"})]


@pytest.mark.compiles
def test_an_epilogue_gathers_no_operand():
    mesh = mesh_of(absent_gpu.devices("h100", 2))
    arrays = placed(mesh, [like(4096, 4096)] * 3, [WHOLE, WHOLE, COLUMNS])
    with jax.set_mesh(mesh):
        lowered = jax.jit(lambda x, w, r: ck.matmul(x, w) + r).lower(*arrays)
    assert collectives(lowered.compile().as_text()) == []


def test_a_matmul_that_sums_across_devices_keeps_its_kernel():
    def dequantised(x, w, scale):
        return ck.matmul(x, scale * w.astype(BF16), out_sharding=WHOLE)

    mesh, arrays = mesh_of(jax.devices("cpu")), snippets._INT8
    with jax.set_mesh(mesh):
        whole, summed = (
            ck.explain(dequantised, *placed(mesh, arrays, specs), device="h100").plans[0]
            for specs in ([WHOLE] * 3, [COLUMNS, ROWS, WHOLE])
        )
    assert whole.blueprint is None
    assert summed.blueprint
    assert summed.problem.operands[1].shape == (2048, 14336)


def test_key_heads_stay_repeated_if_the_devices_could_not_share_them():
    def attend(q, k):
        k = jax.reshard(jnp.repeat(k, 4, 2), HEADS)
        return ck.dot_product_attention(q, k, k)

    mesh = mesh_of(jax.devices("cpu"))
    arrays = placed(mesh, [like(2, 512, 4, 64), like(2, 512, 1, 64)], [HEADS, WHOLE])
    with jax.set_mesh(mesh):
        (plan,) = ck.explain(attend, *arrays, device="h100").plans
    assert plan.problem.sizes["k"] * plan.problem.sizes["g"] == 2


def test_a_shard_that_was_tuned_unfused_keeps_its_tuning():
    mesh = mesh_of(jax.devices("cpu"))
    (timed,) = _explain.calls_of(ck.matmul, [like(8, 4096), like(4096, 14336)], Target())
    problem = timed.plan.problem
    key = tuning_keys.key_of("matmul", problem, ck.Inferred(), H100, AutotuneLevel.FULL)
    entry = tuning_keys.Entry(key, key.sizes, tuning_keys.Timing(timed.plan.blueprint, 1.0))
    arrays = placed(mesh, [like(16, 4096), like(4096, 14336, dtype=F32)], [ROWS, WHOLE])

    def plan():
        with jax.set_mesh(mesh):
            return ck.explain(lambda *x: with_master_weights(*x), *arrays, device="h100").plans[0]

    assert plan().problem.operands[1].dtype == "float32"
    with ck.Tuning._of([entry]):
        assert plan().reason == "tuned for one shard"


def test_a_split_sum_matches_a_tuning_of_its_shard_in_f32():
    product = functools.partial(ck.matmul, preferred_element_type=F32)
    (timed,) = _explain.calls_of(product, [like(512, 2048), like(2048, 512)], Target())
    key = tuning_keys.key_of("matmul", timed.plan.problem, ck.Inferred(), H100, AutotuneLevel.FULL)
    entry = tuning_keys.Entry(key, key.sizes, tuning_keys.Timing(timed.plan.blueprint, 1.0))

    def reason(shapes, specs):
        with jax.set_mesh(mesh := mesh_of(jax.devices("cpu"))), ck.Tuning._of([entry]):
            arrays = placed(mesh, [like(*x) for x in shapes], specs)
            matmul = functools.partial(ck.matmul, out_sharding=P(*specs[0][:1]))
            return ck.explain(matmul, *arrays, device="h100").plans[0].reason

    assert reason([(512, 4096), (4096, 512)], [COLUMNS, ROWS]) == "tuned for one shard"
    assert reason([(1024, 2048), (2048, 512)], [ROWS, WHOLE]) == "inferred for one shard"


def test_a_deferred_sum_matches_the_tunings_of_one_that_is_exchanged():
    def loss(x, w, scale):
        y = ck.gated_linear(ck.rms_norm(ck.matmul(x, w), scale), w, w)
        return ck.linear_cross_entropy(y, w, jnp.zeros_like(y[:, 0], int)).sum()

    def plans(weights):
        with jax.set_mesh(mesh := mesh_of(jax.devices("cpu"))):
            arrays = like(1024, 512), like(512, 512), like(512)
            arrays = placed(mesh, arrays, [ROWS, weights, weights])
            every = ck.explain(jax.grad(loss, (0, 1, 2)), *arrays, device="h100").plans
        return [x for x in every if x.blueprint]

    entries = []
    for plan in plans(WHOLE):
        key = tuning_keys.key_of(plan.op, plan.problem, ck.Inferred(), H100, AutotuneLevel.FULL)
        entries.append(tuning_keys.Entry(key, key.sizes, tuning_keys.Timing(plan.blueprint, 1.0)))
    with ck.Tuning._of(entries):
        deferred = plans(P(reduced={"x"}))
    assert [(x.op, str(x.problem.signature)) for x in deferred if "tuned" not in x.reason] == []
    assert len(deferred) > 5
