"""`ck.with_kernels` swaps every matmul, wherever it is, and changes nothing else."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import cubek_jax as ck
from integration.sharding_cases import EXPLICIT, mesh_of
from support import BF16, F32, assert_close, compiled, like, tf32_normal, wide, xla_copies

X, W = tf32_normal(8, 8) / 4, tf32_normal(8, 8, seed=1) / 4


@jax.custom_jvp
def odd_tangent(x, w):
    return x @ w


odd_tangent.defjvp(lambda p, t: (odd_tangent(*p), 2 * (t[0] @ p[1]) + p[0] @ t[1]))


@jax.custom_vjp
def odd_gradient(x, w):
    return x @ w


odd_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, ct: (3 * (ct @ r[1].T), None))


rematerialised = jax.custom_vjp(lambda x, w: x @ w)
rematerialised.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda r, ct: (ct @ r[1].T, r[0].T @ ct), optimize_remat=True
)


def shared_transposes(x, w):
    turned, product = w.T, x @ w
    return (x @ turned).T @ product.T + turned + product


FUNCTIONS = {
    "jit": jax.jit(jnp.matmul),
    "scan": lambda x, w: lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, jnp.matmul, lambda x, w: w @ x, x, w),
    "remat": jax.checkpoint(lambda x, w: jnp.sin(x @ w)),
    "custom_jvp": odd_tangent,
    "custom_vjp": jax.jit(odd_gradient),
    "optimize_remat": rematerialised,
    "transposes": shared_transposes,
    "three axes": lambda x, w: jnp.einsum(
        "abc,cd->bda", x.reshape(4, 2, 8).transpose(2, 0, 1), w[:2]
    ),
    "a constant": lambda x, w: jnp.dot(2.0, x) @ np.eye(8, dtype=F32) + w,
}


def with_gradients(function):
    return jax.value_and_grad(lambda x, w: jnp.cos(function(x, w)).sum(), (0, 1))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_matmul_is_swapped_forward_and_backward(name):
    ours, theirs = (with_gradients(f) for f in (ck.with_kernels(FUNCTIONS[name]), FUNCTIONS[name]))
    text = str(jax.make_jaxpr(ours)(X, W))
    assert "cubek_matmul" in text
    assert "dot_general" not in text
    for got, want in zip(*(jax.tree.leaves(f(X, W)) for f in (ours, theirs)), strict=True):
        assert_close(got, wide(want))


def test_a_while_loop_and_what_is_not_an_array():
    def power(x, *, times, label):
        state = lax.while_loop(lambda s: s[0] < times, lambda s: (s[0] + 1, s[1] @ x), (1, x))
        return {"power": state[1], "label": label, "times": list(range(times))}

    got = ck.with_kernels(power)(X, times=3, label="cube")
    assert (got["label"], got["times"]) == ("cube", [0, 1, 2])
    assert_close(got["power"], np.linalg.matrix_power(wide(X), 3))
    assert ck.explain(lambda x: ck.with_kernels(power)(x, times=3, label=None), X).plans


def test_precision_and_result_dtypes_carry_over():
    def function(x, w):
        with jax.default_matmul_precision("highest"):
            exact = x @ w
        return exact, jnp.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=F32)

    x = like(256, 256, dtype=F32)
    exact, mixed = ck.explain(ck.with_kernels(function), x, x).plans
    assert exact.blueprint.tile_matmul == ck.TileMatmulKind.REGISTER
    assert (mixed.problem.numerics.operands[0], mixed.problem.out_dtype) == ("bfloat16", "float32")


def test_a_second_eager_call_compiles_nothing(caplog):
    function = ck.with_kernels(jax.jit(lambda x, w: jnp.sin(x @ w.T)))
    function(X, W)
    with jax.log_compiles():
        function(W, X)
    assert not [record for record in caplog.records if "Compiling" in record.message]


@pytest.mark.emulator
def test_each_implementation_gets_its_own_rewrite():
    function = ck.with_kernels(FUNCTIONS["custom_vjp"])
    for name in "xla", "emulate":
        with ck.implementation(name):
            _, pullback = jax.vjp(function, X, W)
        (plan,) = ck.explain(pullback, X).plans
        assert (plan.blueprint is None) == (name == "xla")


@pytest.mark.emulator
def test_explicit_axes_and_shard_map():
    def function(x, w):
        inner = jax.shard_map(jnp.matmul, in_specs=(P("x"), P()), out_specs=P("x"))
        return jnp.dot(inner(x, w).T, x, out_sharding=P("y"))

    with jax.set_mesh(mesh_of(jax.devices("cpu"), EXPLICIT)), ck.implementation("emulate"):
        arrays = jax.device_put(X, P("x")), jax.device_put(W, P())
        got, want = (jax.jit(f)(*arrays) for f in (ck.with_kernels(function), function))
        assert len(ck.explain(ck.with_kernels(function), *arrays).plans) == 2
    assert jax.typeof(got) == jax.typeof(want)
    assert_close(np.asarray(got), wide(want))


@pytest.mark.kernels
def test_an_equinox_model():
    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0))
    with jax.default_matmul_precision("highest"):
        got, want = (
            eqx.filter_jit(eqx.filter_grad(f))(model, X) for f in (ck.with_kernels(loss), loss)
        )
    for x, truth in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(x, wide(truth))
    assert [plan.op for plan in ck.explain(jax.vmap(ck.with_kernels(model)), X).plans] == [
        "matmul"
    ] * 2


@pytest.mark.compiles
def test_transposes_on_both_sides_cost_no_copy():
    def function(q, k, w):
        return jnp.einsum("bhts,bshd->bthd", q, k), w.T @ w

    report = compiled(
        ck.with_kernels(function), like(2, 4, 128, 128), like(2, 128, 4, 64), like(256, 128)
    )
    assert (len(report.kernels), xla_copies(report)) == (2, [])
