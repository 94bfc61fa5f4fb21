"""Small inputs that once gave wrong numbers, each with its right value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._ops.cross_entropy import selector
from cubek_jax._ops.cross_entropy.problem import CHUNK
from ops.attention.oracle import heads
from properties import plain
from support import (
    BF16,
    F16,
    F32,
    WGMMA,
    assert_close,
    compiled,
    forced,
    in_float64,
    like,
    normal,
    only_plan,
    wide,
    with_gradients,
)

LOWEST = np.finfo(F32).min


@pytest.fixture(
    params=[
        pytest.param("h100", marks=pytest.mark.emulator),
        pytest.param("a100", marks=pytest.mark.emulator),
        pytest.param("xla", marks=pytest.mark.sampled),
    ]
)
def everywhere(request, requirements):
    """On both families of kernels, emulated, and in plain XLA."""
    is_xla = request.param == "xla"
    with ck.implementation("xla") if is_xla else ck.implementation("emulate", device=request.param):
        yield


def relative_error(got, want):
    return np.linalg.norm(wide(got) - want) / np.linalg.norm(want)


def loss_and_dw(x, weight, label=0):
    function = lambda w: ck.linear_cross_entropy(x, w, np.int32([label])).sum()  # noqa: E731
    return jax.jit(jax.value_and_grad(function))(weight)


@pytest.mark.compiles
@pytest.mark.parametrize("sizes", [(128, 256, 8192), (16, 768, 50257)])
def test_f32_cross_entropy_counts_the_buffers_that_convert(sizes):
    tokens, width, words = sizes
    arrays = (
        like(tokens, width, dtype=F32),
        like(width, words, dtype=F32),
        like(tokens, dtype="int32"),
    )
    plan = only_plan(ck.linear_cross_entropy, *arrays, device="h100")
    geometry = selector.geometry_of(plan.problem, H100, plan.blueprint)
    (kernel,) = compiled(ck.linear_cross_entropy, *arrays).kernels
    counted = geometry.shared_memory_bytes(plan.blueprint.pipeline_depth)
    assert counted - 4096 < kernel.shared_memory_bytes <= counted


def test_a_loop_over_chunks_inside_shard_map():
    x, weight, labels = normal(4, 8), normal(8, 2 * CHUNK + 3), np.int32([0, CHUNK, 2 * CHUNK, -1])

    def gradients(function):
        return jax.jit(jax.grad(lambda *xs: function(*xs, labels).sum(), (0, 1)))(x, weight)

    with jax.set_mesh(jax.make_mesh((2,), "x", (jax.sharding.AxisType.Auto,))):
        specs = dict(in_specs=(P("x"), P(), P("x")), out_specs=P("x"))
        got = gradients(jax.shard_map(ck.linear_cross_entropy, **specs))
    for pair in zip(got, gradients(ck.linear_cross_entropy), strict=True):
        assert_close(pair[0], wide(pair[1]))


@pytest.mark.parametrize("words", [2, CHUNK + 2])
def test_both_passes_of_cross_entropy_round_alike(words, everywhere):
    weight = np.zeros((1, words), F32)
    weight[0, -2] = 100.05
    loss, dw = loss_and_dw(F32([[1]]), weight, words - 2)
    assert loss == 0
    assert abs(dw).max() < 1e-30


def test_a_logsumexp_is_not_rounded_at_the_size_of_the_logits(everywhere):
    loss, dw = loss_and_dw(np.full((1, 1), 4096, BF16), np.full((1, 2), 4096, BF16))
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    np.testing.assert_array_equal(wide(dw), [[-2048, 2048]])


@pytest.mark.emulator
@pytest.mark.parametrize("in_place", [False, True])
def test_tf32_is_rounded_and_stays_finite(in_place):
    x = np.full((64, 32), 1 + 3 * 2.0**-12, F32)
    x[0, 0] = LOWEST
    strategy = forced(WGMMA, (64, 64, 8), (1, 1, 4), (1, 1, 1), in_place=in_place)
    with ck.implementation("emulate", device="h100"):
        got = ck.einsum("mk,nk->mn", x, np.eye(64, 32, dtype=F32), strategy=strategy)
    np.testing.assert_array_equal(got[1:, :32], 1 + 2.0**-10)
    np.testing.assert_allclose(got[0, :2], x[0, :2], rtol=2**-10)


def test_a_sinks_gradient_comes_from_the_unrounded_output(everywhere):
    zeros, v, cotangent = (
        np.array(x, BF16).reshape(1, 1, 1, 2) for x in ([0, 0], [16, 17], [1, -1])
    )
    attend = with_gradients(lambda sinks: ck.dot_product_attention(zeros, zeros, v, sinks=sinks))
    np.testing.assert_allclose(
        attend(F32([1]), cotangent)[1][0], np.e / (1 + np.e) ** 2, rtol=2**-9
    )


_IDS = np.int32(np.arange(72) // 32)
_LIVE, _SAME = _IDS < 2, _IDS[:, None] == _IDS
# The options, the keys that they leave visible, and the offsets of three runs of keys. Keys with an
# offset of None are zeros.
OFFSETS = {
    "all": ({}, True, (100, 100, 100)),
    "lengths": ({"key_value_seq_lengths": np.int32([64])}, _LIVE, (100, 100, 0)),
    "a padding mask": ({"mask": _LIVE}, _LIVE, (100, 100, 0)),
    "a padding bias": ({"bias": F32(np.where(_LIVE, 0, -np.inf))}, _LIVE, (100, 100, 0)),
    "zeros at the end": ({"is_causal": True}, np.tri(72, dtype=bool), (100, 100, None)),
    "segment ids": ({"segment_ids": _IDS[None]}, _SAME, (100, -100, None)),
    "documents in a mask": ({"mask": _SAME}, _SAME, (100, -100, 20)),
    "documents in a score function": (
        {"score_mod": lambda s, b, h, q, kv: jnp.where(q // 32 == kv // 32, s, -jnp.inf)},
        _SAME,
        (100, -100, 20),
    ),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_keys_that_share_an_offset(name, everywhere):
    (q, k, v), (options, keep, offsets) = heads(1, 72, 72, 1, 1, 64), OFFSETS[name]
    k = np.nan_to_num(wide(k) + np.array(offsets, float)[_IDS, None, None]).astype(BF16)
    ours = functools.partial(ck.dot_product_attention, **options)
    given = q, k, v, normal(*q.shape, seed=3) * _LIVE[:, None, None]
    want = in_float64(with_gradients(lambda *xs: plain.attention(*xs, keep=keep)[0]), *given)
    assert relative_error(with_gradients(ours)(*given)[1][0], want[1][0]) < 0.003


def test_documents_whose_first_key_lacks_their_offset(everywhere):
    q, k, v = heads(1, 72, 72, 1, 1, 64)
    k = np.where(np.arange(72)[:, None, None] % 32, wide(k) + 100, -0.37).astype(BF16)
    ours = functools.partial(ck.dot_product_attention, segment_ids=_IDS[None])
    given = q + BF16(0.5), k, v, normal(*q.shape, seed=3)
    want = in_float64(with_gradients(lambda *xs: plain.attention(*xs, keep=_SAME)[0]), *given)
    assert relative_error(with_gradients(ours)(*given)[1][0], want[1][0]) < 0.003


def test_a_huge_query_past_its_length_leaves_the_sinks_gradient_alone(everywhere):
    q, k, v = heads(1, 16, 16, 2, 2, 64)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(q, sinks):
        lengths = {"query_seq_lengths": np.int32([12]), "return_residual": True}
        out, lse = ck.dot_product_attention(q, k + BF16(10), v, sinks=sinks, **lengths)
        return out.sum(dtype=F32) + lse[:, :12].sum()

    want = gradients(q, F32([0.5, 1]))
    huge = np.where(np.arange(16)[:, None, None] < 12, q, jnp.finfo(BF16).min)
    for x, y in zip(gradients(huge, F32([0.5, 1])), want, strict=True):
        assert np.isfinite(wide(y)).all()
        np.testing.assert_array_equal(wide(x), wide(y))


def test_a_derivative_leaves_a_row_that_a_bias_covers_as_it_was(everywhere):
    q, k, v = heads(1, 16, 16, 1, 1, 64)
    bias = F32(np.where(np.arange(16)[:, None] < 8, np.zeros(16), -1e9))

    def attend(q):
        return ck.dot_product_attention(q, k + BF16(20), v, bias)

    assert relative_error(jax.vjp(attend, q)[0], wide(attend(q))) < 2**-7


def test_examples_that_share_their_keys_keep_sharing_them():
    q, k, v = heads(1, 8, 16, 1, 1, 16, dtype=F32)  # Only f32 keys are centred.

    def dq(length):
        attend = functools.partial(ck.dot_product_attention, key_value_seq_lengths=length)
        return jax.grad(lambda q: attend(q, k, v).sum(dtype=F32))(q)

    for plan in ck.explain(jax.vmap(dq), np.int32([[3], [9]])).plans:
        assert plan.problem.axes("centre") == "bkd"


def test_segment_ids_that_differ_only_past_32_bits():
    zeros, ramp = np.zeros((1, 4, 1, 1), F32), np.arange(4, dtype=F32).reshape(1, -1, 1, 1)
    with jax.enable_x64(True):
        got = ck.dot_product_attention(
            zeros, zeros, ramp, segment_ids=np.int64([[7, 7, 7 + 2**32, -3]])
        )
    np.testing.assert_array_equal(got.ravel(), [0.5, 0.5, 2, 3])


@pytest.mark.parametrize("scale_shape", [(), (64,), (2, 64)])
def test_a_quantised_weight_does_not_underflow(scale_shape, everywhere):
    x, weight = np.full((65, 64), 1024, F16), np.ones((64, 64), np.int8)
    got = ck.linear(x, weight, weight_scale=np.full(scale_shape, 2.0**-26, F32))
    np.testing.assert_array_equal(got, 2.0**-10)


def test_the_slope_of_gelu_at_huge_gates(everywhere):
    x, gate, up = np.eye(128, dtype=BF16), np.zeros((128, 128), BF16), np.ones((128, 128), BF16)
    gate[:, :2] = 2.0**45, -(2.0**45)

    def loss(gate):
        return ck.matmul(ck.gated_linear(x, gate, up, activation="gelu"), x).sum(dtype=F32)

    np.testing.assert_array_equal(wide(jax.jit(jax.grad(loss))(gate))[:, :3], [[1, 0, 0.5]] * 128)


HIDING = {
    "a quotient": lambda q, kv: (kv + 1) / (q + 1) > 1,
    "a floor": lambda q, kv: (((kv + 1) * 49.0 * (q + 1)) / 49 / (q + 1)).astype(jnp.int32) > q + 1,
    "a root": lambda q, kv: jnp.sqrt((kv + 1.0) * (q + 1)) > q + 1,
}


@pytest.mark.emulator
@pytest.mark.parametrize("hides", HIDING)
def test_a_score_function_may_compare_what_it_divides(hides):
    zeros, ramp = np.zeros((1, 128, 1, 1), F16), np.arange(128, dtype=F16).reshape(1, -1, 1, 1)
    with ck.implementation("emulate"):
        got = ck.dot_product_attention(
            zeros,
            zeros,
            ramp,
            score_mod=lambda s, b, h, q, kv: jnp.where(HIDING[hides](q, kv), -jnp.inf, s),
        )
    np.testing.assert_array_equal(got, ramp / 2)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_a_hidden_key_may_be_the_lowest_f32(precision, everywhere):
    q, k, v = heads(1, 8, 16, 1, 1, 16, dtype=F32)
    attend = functools.partial(
        ck.dot_product_attention, mask=np.arange(16) > 0, precision=precision
    )
    want = with_gradients(attend)(q, k, v, q)
    k[:, 0] = v[:, 0] = LOWEST
    jax.tree.map(np.testing.assert_array_equal, with_gradients(attend)(q, k, v, q), want)


@pytest.mark.compiles
@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize("norm", [ck.rms_norm, ck.layer_norm])
def test_a_wide_norms_gradient_stores_no_f32_copy(norm, device):
    x = like(8192, 16384)
    arrays = x, like(16384, dtype=F32), x
    report = ck.testing.compile_for(with_gradients(norm), *arrays, device=device)
    assert report.temporary_bytes < 5 * 2**20


@pytest.mark.emulator
@pytest.mark.parametrize("shared_with", [None, "a sink", "another device"])
def test_a_tangent_drops_the_common_part_of_its_rows(shared_with):
    """The keys' offset adds about 100 to each logit's tangent, and the values' multiplies that."""
    q, k, v = (normal(1, 64, 2, 16, seed=seed) for seed in range(3))
    q, k, v, tangents = q - q.mean(-1, keepdims=True), k + 100, v + 100, normal(3, *q.shape, seed=3)
    ids, sinks = np.zeros((1, 64), np.int32), F32([-8, -8]) if shared_with == "a sink" else None

    def derivatives(attention, q, k, v, tangents):
        return jax.vmap(lambda dq: jax.jvp(lambda q: attention(q, k, v), [q], [dq])[1])(tangents)

    with jax.enable_x64(True):
        exact = functools.partial(derivatives, lambda *x: plain.attention(*x, sinks=sinks)[0])
        want = np.asarray(exact(*map(wide, (q, k, v, tangents))))
    if shared_with == "another device":
        along_keys = jax.NamedSharding(jax.make_mesh((2,), "s"), jax.P(None, "s"))
        k, v = jax.device_put((k, v), along_keys)
    ours = functools.partial(ck.dot_product_attention, segment_ids=ids, sinks=sinks)
    with ck.implementation("emulate"):
        got = jax.jit(functools.partial(derivatives, ours))(q, k, v, tangents)
    assert abs(wide(got) - want).max() <= 2.0**-7 * abs(want).max()
