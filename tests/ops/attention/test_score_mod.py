"""Score functions: their values, the gradients of what they close over, and their errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._expr import gather
from ops.attention.oracle import heads
from ops.attention.written_out import assert_right
from support import BF16, F32, like, normal

QUERIES, KEYS = 136, 200
learned = functools.partial(normal, dtype=F32, seed=3)


def bucket(distance):
    far = 8 + (jnp.log(jnp.maximum(abs(distance), 1) / 8) * 2.3).astype(jnp.int32)
    return (distance > 0) * 16 + jnp.where(abs(distance) < 8, abs(distance), jnp.minimum(far, 15))


# By name: the function, and the shapes of what it closes over.
FUNCTIONS = {
    "alibi": (lambda w, s, b, h, q, kv: s - abs(w["x"][h] * (kv - q)) / 16, {"x": (2,)}),
    "buckets": (lambda w, s, b, h, q, kv: s + w["x"][bucket(kv - q), h], {"x": (32, 2)}),
    "learned cap": (lambda w, s, b, h, q, kv: (3 + w["x"]) * jnp.tanh(s / (3 + w["x"])), {"x": ()}),
    "per token": (
        lambda w, s, b, h, q, kv: s * jax.nn.sigmoid(w["x"][b, q]) + w["y"][kv, h],
        {"x": (2, QUERIES), "y": (KEYS, 2)},
    ),
    "hiding": (
        lambda w, s, b, h, q, kv: jnp.where(
            (q + kv + h) % 3 * (q > 4) > 0, s * w["x"][b], -jnp.inf
        ),
        {"x": (2,)},
    ),
    "arithmetic": (
        lambda w, s, b, h, q, kv: (
            (
                jnp.clip(s, -1, 2) ** 2
                + jnp.log(1 + jnp.exp(s))
                - jax.nn.relu(s)
                + jnp.sqrt(s * s + 1)
            )
            + jax.nn.softplus(s + w["x"]) / (2 + q // 7 * kv % 5)
        ),
        {"x": ()},
    ),
    "any index": (
        lambda w, s, b, h, q, kv: (
            s + w["x"][(q * kv) % 11, h] * jnp.take(w["y"], q ^ kv, fill_value=2)
        ),
        {"x": (11, 2), "y": (100,)},
    ),
}


def check(name, arrays=None, **options):
    function, shapes = FUNCTIONS[name]
    tables = {x: learned(*shape) for x, shape in shapes.items()} | options.pop("learned", {})
    arrays = arrays or heads(2, QUERIES, KEYS, 2, 1, 32)
    assert_right(*arrays, learned=tables, score_mod=function, **options)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, either_way):
    check(name)


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["buckets", "any index"])
def test_the_loads_that_the_interpreter_lacks(name):
    with ck.implementation("emulate"):
        check(name, is_causal=True, query_offset=np.array([64, 3]))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["buckets", "learned cap"])
def test_it_comes_after_the_cap_and_the_bias(name):
    check(name, learned={"bias": learned(QUERIES, 1)}, logits_soft_cap=2.0, local_window_size=70)


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_with_grouped_heads(queries):
    options = {"is_causal": True, "query_offset": np.array([190, 40]), "derivatives": None}
    check("buckets", heads(2, queries, KEYS, 2, 1, 32), **options)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["alibi", "per token"])
def test_tangents(name):
    check(name, derivatives="jvp", is_causal=True)


def test_a_hidden_nan_reaches_no_gradient(either_way):
    def attend(q):
        return ck.dot_product_attention(
            q, q, q, is_causal=True, score_mod=lambda s, b, h, i, j: s * jnp.log(i - j + 2.0)
        )

    assert np.isfinite(jax.grad(lambda q: attend(q).sum())(normal(1, 16, 1, 16))).all()


def test_a_custom_derivative_is_obeyed(either_way):
    halved = jax.custom_jvp(lambda s: s)
    halved.defjvps(lambda change, _, s: change / 2)
    assert_right(*heads(1, 16, 16, 1, 1, 16), score_mod=lambda w, s, *_: halved(s))


def plans(score_mod):
    x = like(1, 256, 2, 64)
    loss = lambda w, q: ck.dot_product_attention(q, q, q, score_mod=functools.partial(score_mod, w))  # noqa: E731
    return ck.explain(jax.grad(lambda *x: loss(*x).sum(dtype=F32)), like(600, dtype=F32), x).plans


@pytest.mark.parametrize(
    ("index", "axes"),
    [
        (lambda b, h, q, kv: 5, ""),
        (lambda b, h, q, kv: h, "k"),
        (lambda b, h, q, kv: q // 2 + h, "kt"),
        (lambda b, h, q, kv: kv % 7, "s"),
        (lambda b, h, q, kv: bucket(kv - q) + h, "kR"),
        (lambda b, h, q, kv: jnp.where(q + 3 >= kv, -kv + q + 300, 0), "R"),
    ],
)
def test_an_index_along_one_side_or_the_diagonals_gets_a_kernel(index, axes):
    _, gradient = plans(lambda w, s, *at: s + w[index(*at)])
    assert gradient.blueprint
    assert gradient.problem.signature.output == axes


def test_any_other_index_has_its_gradient_in_chunks():
    forward, gradient = plans(lambda w, s, b, h, q, kv: s + w[q + kv])
    assert forward.blueprint
    assert "a few queries at a time" in gradient.reason


@pytest.mark.parametrize(
    ("function", "primitive"),
    [
        (lambda w, s, b, h, q, kv: jnp.sin(s) + w["x"][h], "sin"),
        (
            lambda w, s, b, h, q, kv: jnp.vectorize(lambda s: jnp.tanh(s * w["x"]).sum())(s),
            "reduce_sum",
        ),
    ],
)
def test_what_no_kernel_can_run_falls_back_and_is_named(function, primitive):
    arrays = heads(1, 16, 24, 2, 2, 16)
    assert_right(*arrays, learned={"x": learned(2)}, score_mod=function)
    score_mod = functools.partial(function, {"x": jnp.ones(2)})
    with ck.implementation("kernel"), pytest.raises(ck.KernelUnavailableError, match=primitive):
        ck.dot_product_attention(*arrays, score_mod=score_mod)


def test_what_xla_computes_beforehand_may_use_any_primitive():
    assert all(
        x.blueprint for x in plans(lambda w, s, b, h, q, kv: s + jnp.sin(w * (q - kv)).max())
    )


@pytest.mark.parametrize(
    ("score_mod", "error"),
    [
        (lambda s, b, h, q, kv: s + jnp.ones(3), ValueError),
        (lambda s, b, h, q, kv: s if q > kv else -s, TypeError),
        (lambda s, b, h, q, kv: s + np.ones(3)[h], TypeError),
        (lambda s, b, h, q, kv: q >= kv, TypeError),
        (lambda s, b, h, q, kv: None, TypeError),
        (np.ones(3), TypeError),
    ],
)
def test_a_bad_function_is_named(score_mod, error):
    with pytest.raises(error, match="score_mod"):
        ck.dot_product_attention(*heads(1, 8, 8, 1, 1, 8), score_mod=score_mod)


def test_equal_functions_make_equal_programs_and_others_do_not():
    first, second, third = (
        plans(lambda w, s, b, h, q, kv, c=c: c * jnp.tanh(s + w[h]))[0].problem for c in (2, 2, 3)
    )
    assert first == second != third


@pytest.mark.parametrize("limit", [0, 2**28])
def test_a_gathers_gradient_never_scatters_to_one_place_twice(limit, monkeypatch):
    monkeypatch.setattr(gather, "_MAX_COMPARISONS", limit)
    indices, cotangent = np.random.default_rng(0).integers(0, 9, (5, 7)), learned(5, 7, 3)

    def pull(table):
        return jax.vjp(lambda x: gather.take(x, indices), table)[1](cotangent.astype(BF16))[0]

    want = np.zeros((12, 3))
    np.add.at(want, indices, cotangent.astype(BF16).astype(float))
    np.testing.assert_allclose(jax.jit(pull)(normal(12, 3)).astype(F32), want, rtol=2**-8)
    text = jax.jit(pull).lower(normal(12, 3)).as_text()
    assert text.count("stablehlo.scatter") == text.count("unique_indices = true") or not limit
    assert "unique_indices = false" not in text


IDS, TIMES = np.arange(12) * 23, 1.7e12 + 37 * np.arange(12)
UNUSUAL_TYPES = {
    "uint8 index": lambda s, q, kv: s + jnp.sin(jnp.arange(300.0))[jnp.uint8(IDS)[kv]].astype(F32),
    "complex": lambda s, q, kv: s + (jnp.exp(1j * q) * jnp.exp(-2j * kv)).real.astype(F32),
    "float64": lambda s, q, kv: s - abs(jnp.asarray(TIMES)[q] - jnp.asarray(TIMES)[kv]) / 99,
    "int64 table": lambda s, q, kv: s + jnp.int64(TIMES)[(q * kv) % 12] % 7,
}


@pytest.mark.parametrize("name", UNUSUAL_TYPES)
def test_no_bits_of_an_index_or_a_term_are_lost(name):
    q, function = normal(1, 12, 1, 8, dtype=F32), UNUSUAL_TYPES[name]
    with jax.enable_x64(True):
        bias = function(jnp.float32(0), *jnp.indices((12, 12), "int32")).astype(F32)
        got = ck.dot_product_attention(q, q, q, score_mod=lambda s, b, h, *at: function(s, *at))
    np.testing.assert_allclose(got, jax.nn.dot_product_attention(q, q, q, bias), atol=1e-5)


def test_a_mesh_does_not_cost_it_its_kernel():
    with jax.set_mesh(jax.make_mesh((2,), "x")):
        scaled = functools.partial(ck.dot_product_attention, score_mod=lambda s, b, h, q, kv: s * q)
        assert ck.explain(scaled, *[normal(1, 12, 1, 8)] * 3).plans[0].blueprint


@pytest.mark.emulator
def test_the_backward_pass_rounds_a_last_product_as_the_forward_one_did():
    def total(v):
        out = ck.dot_product_attention(q, q, v, score_mod=lambda s, *_: (s + 1e9) * 0.3)
        return out.sum(dtype=F32)

    q = np.zeros((1, 8, 1, 8), BF16)
    with ck.implementation("emulate"):
        np.testing.assert_array_equal(jax.jit(jax.grad(total))(q + 1), 1)
