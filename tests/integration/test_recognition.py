"""`with_kernels` finds attention in unchanged functions, and keeps their meaning."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cubek_jax as ck
from cubek_jax._rewrite.recognise import replacement
from support import BF16, E4M3, F32, like, normal, wide

B, T, H, D = 2, 12, 4, 8
LENGTHS, IDS = np.array([7, 0]), np.arange(B * T).reshape(B, T) % 3
PADDING = np.arange(T) < LENGTHS[:, None]
BOTH = (PADDING[:, :, None] & PADDING[:, None])[:, None]
KEY = jax.random.key(0)


def by_hand(change, after=lambda p: p, softmax=jax.nn.softmax):
    def attend(q, k, v, bias):
        logits = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(D)
        return jnp.einsum("bhts,bshd->bthd", after(softmax(change(logits, bias))), v)

    return attend


def causal():
    return jnp.tril(jnp.ones((T, T)))


def own_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def head_major(q, k, v, bias):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax(q @ k.mT * bias[0, 0, 0]) @ v


def zeroed(q, k, v, bias):
    """In some rows the bias gives the hidden keys a share of the softmax's sum."""
    keep = jnp.asarray(BOTH)
    return by_hand(
        lambda x, _: jnp.where(keep, x, -1e4) + 1e4 * (bias > 1),
        after=lambda p: jnp.where(keep, p, 0),
    )(q, k, v, bias)


def regrouped(change=lambda x, _: x, softmax=jax.nn.softmax):
    """As in DeepMind's gemma: the matmuls see groups of heads, and the softmax sees one axis."""

    def attend(q, k, v, bias):
        grouped = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, T, 2, -1, D), k[:, :, :2])
        weights = softmax(change(grouped.reshape(B, T, H, T), bias)).reshape(grouped.shape)
        return jnp.einsum("btkgs,bskd->btkgd", weights, v[:, :, :2]).reshape(q.shape)

    return attend


def as_in_gemma(x, _):
    """Positions come from the padding, so the window is an array."""
    at = jnp.cumsum(jnp.asarray(PADDING), -1)
    keep = PADDING[:, None] * jnp.tri(T, dtype=bool) * (at[:, None] > at[..., None] - 3)
    return jnp.where(keep[:, :, None], jnp.tanh(x / 5) * 5, -2.3819763e38)


def joined(x, sinks):
    return jnp.concatenate([x, jnp.broadcast_to(sinks, (*x.shape[:-1], 1))], -1)


def as_in_gpt_oss(q, k, v, bias):
    """One sequence, with a sink for each of its grouped heads, and an added window."""
    logits = jnp.einsum("thgd,shd->hgts", q[0].reshape(T, 2, 2, D), k[0, :, :2]) * D**-0.5
    hidden = jnp.full((T, T), -jnp.inf)
    logits += jnp.where(jnp.tri(T, dtype=bool) & ~jnp.tri(T, k=-4, dtype=bool), 0, hidden)
    weights = jax.nn.softmax(joined(logits, bias[:, 0, 0].reshape(2, 2, 1, 1)))[..., :-1]
    return jnp.einsum("hgts,shd->thgd", weights, v[0, :, :2])


def with_sinks(change, sinks=lambda bias: bias[:, :1, :1], cut=lambda p: p[..., :-1]):
    return by_hand(lambda x, bias: joined(change(x), sinks(bias)), after=cut)


def in_two_jits(q, k, v, _):
    weights = jax.jit(lambda q, k: jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k)))(q, k)
    return jax.jit(functools.partial(jnp.einsum, "bhts,bshd->bthd"))(weights, v)


FUSED = {
    "gemma": regrouped(as_in_gemma),
    "regrouped, with a bias for each head": regrouped(lambda x, bias: x + bias.swapaxes(0, 1)),
    "regrouped, with a mask of the heads' indices": regrouped(
        lambda x, _: jnp.where(jnp.arange(H)[:, None] * 2 >= jnp.arange(T), x, -1e9)
    ),
    "regrouped, with sinks": regrouped(
        lambda x, bias: joined(x, bias[:, 0, :1]), lambda x: jax.nn.softmax(x)[..., :-1]
    ),
    "gpt-oss": as_in_gpt_oss,
    "sinks take all of an empty row": with_sinks(lambda x: jnp.where(BOTH, x, -1e9)),
    "sinks as low as the fill": with_sinks(
        lambda x: jnp.where(BOTH, x, -1e4), lambda bias: bias[:, :1, :1] - 1e4
    ),
    "a sink of zero": with_sinks(lambda x: jnp.where(BOTH, x, -jnp.inf), lambda _: 0.0),
    "a sink for each query": with_sinks(
        lambda x: jnp.where(causal(), x, -1e9), lambda bias: bias[:B, None, :, :1]
    ),
    "sinks first, less the maximum": by_hand(
        lambda x, bias: jnp.concatenate([jnp.broadcast_to(bias[:, :1, :1], (B, H, T, 1)), x], -1),
        softmax=lambda x: jnp.split(jax.nn.softmax(x - x.max(-1, keepdims=True)), [1], -1)[1],
    ),
    "in two jits": in_two_jits,
    "rounded to its own format": by_hand(lambda x, _: jax.lax.reduce_precision(x, 8, 23)),
    "plain": by_hand(lambda x, _: x, softmax=own_softmax),
    "matmul, with a traced scale": head_major,
    "causal": by_hand(lambda x, _: jnp.where(causal() == 0, -jnp.inf, x)),
    "empty rows are NaN": by_hand(lambda x, _: jnp.where(BOTH, x, -jnp.inf)),
    "empty rows are means": by_hand(lambda x, _: jnp.where(BOTH, x, -1e9)),
    "empty rows are zeros": by_hand(
        lambda x, _: x, softmax=functools.partial(jax.nn.softmax, where=BOTH)
    ),
    "empty rows see every key": by_hand(lambda x, _: x + jnp.where(jnp.asarray(BOTH), 0, -1e4)),
    "a bias after the mask": by_hand(lambda x, bias: jnp.where(BOTH, x, -1e4) - bias),
    "a bias below the fill": by_hand(
        lambda x, bias: jnp.where(causal(), x + bias - 1e9 * ~PADDING[:, None, None], -1e6)
    ),
    "a cap and a formula": by_hand(
        lambda x, _: jnp.where(
            (jnp.arange(T)[:, None] - jnp.arange(T)) % 3 < 2, 2 * jnp.tanh(x / 2), -1e30
        )
    ),
    "segments": by_hand(
        lambda x, _: jnp.where((jnp.asarray(IDS)[:, :, None] == IDS[:, None])[:, None], x, -1e9)
    ),
    "a mask that only lowers": by_hand(lambda x, _: jnp.where(causal(), x, -1.0)),
    "a mask that hides everything": by_hand(lambda x, _: jnp.where(False, x, -1e9)),
    "a cap after the bias": by_hand(lambda x, bias: jnp.tanh(x + bias)),
    "a cap after the mask": by_hand(lambda x, _: jnp.tanh(jnp.where(causal(), x, -1e9))),
    "a scale for each head": by_hand(lambda x, bias: x * bias[:, :1, :1]),
    "hidden weights are zeroed": zeroed,
    "jax.nn": lambda q, k, v, _: jax.nn.dot_product_attention(
        q,
        k[:, :, :2],
        v[:, :, :2],
        is_causal=True,
        local_window_size=3,
        query_seq_lengths=np.array([9, 5]),
        key_value_seq_lengths=LENGTHS,
    ),
    "jax.nn with a bias": lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias, BOTH),
    "jax.nn, decoding": lambda q, k, v, _: jax.nn.dot_product_attention(
        q[:, :1], k[:, :, :1], v[:, :, :1], key_value_seq_lengths=LENGTHS
    ),
    "linen": lambda q, k, v, _: nn.dot_product_attention(
        q,
        k,
        v,
        mask=nn.combine_masks(nn.make_causal_mask(IDS), nn.make_attention_mask(PADDING, PADDING)),
    ),
    "linen with dropout": lambda q, k, v, _: nn.dot_product_attention(
        q, k, v, mask=BOTH, dropout_rate=0.25, dropout_rng=KEY
    ),
    "nnx": lambda q, k, v, bias: nnx.dot_product_attention(q, k, v, bias[None]),
    "equinox": lambda q, *_: jax.vmap(
        lambda x: eqx.nn.MultiheadAttention(H, H * D, dropout_p=0.5, key=KEY)(
            x, x, x, BOTH[0, 0], key=KEY
        )
    )(q.reshape(B, T, -1)),
}
LEFT = {
    "other than to drop one sink": with_sinks(lambda x: x, cut=lambda p: p[..., 1:]),
    "sliced, other than": by_hand(
        lambda x, bias: joined(x, bias[:, :1, :1]) * 2, after=lambda p: p[..., :-1]
    ),
    "a reshape of its logits splits": lambda q, k, v, _: (
        jax.nn.softmax((q @ k.mT).reshape(-1, H, H)) @ v.reshape(-1, H, D)
    ),
    "inside a checkpoint": by_hand(lambda x, _: x, softmax=jax.checkpoint(jax.nn.softmax)),
    "through reduce_precision": by_hand(lambda x, _: jax.lax.reduce_precision(x, 8, 2)),
    "weights pass through rev": by_hand(lambda x, _: x, after=lambda p: p[..., ::-1]),
    "sums over 2 axes": lambda q, k, v, _: jnp.einsum(
        "bthsg,bsgd->bthd", jax.nn.softmax(jnp.einsum("bthd,bsgd->bthsg", q, k), (3, 4)), v
    ),
    "used elsewhere": lambda q, k, v, _: (p := jax.nn.softmax(q @ k.mT)) @ v + p.max(),
    "through sin": by_hand(lambda x, _: jnp.sin(x)),
    "through select_n": by_hand(lambda x, bias: jnp.where(causal(), x, bias)),
    "through convert_element_type": by_hand(lambda x, _: x.astype(E4M3).astype(F32)),
    "through square": by_hand(lambda x, _: x, after=jnp.square),
    "through stop_gradient": by_hand(lambda x, _: jax.lax.stop_gradient(x)),
    "not by dropout": by_hand(lambda x, _: x, after=lambda p: jnp.where(causal(), p, 0)),
    "logits are used elsewhere": by_hand(lambda x, _: x + x.mT),
    "other keys than its mask": by_hand(
        lambda x, _: x,
        softmax=lambda x: (e := jnp.exp(x)) / e.sum(-1, where=causal() > 0)[..., None],
    ),
    "not exp(x) / sum(exp(x))": by_hand(
        lambda x, _: x, softmax=lambda x: jnp.exp(jax.nn.log_softmax(x))
    ),
    "its logits are used": by_hand(
        lambda x, _: x - jnp.maximum(x.max(-1, keepdims=True), jnp.arange(T)),
        softmax=lambda x: (e := jnp.exp(x)) / e.sum(-1, keepdims=True),
    ),
}


def arrays(dtype=F32):
    return *(normal(B, T, H, D, dtype=dtype, seed=n) for n in range(3)), normal(
        H, T, T, dtype=dtype
    )


def with_gradients(function):
    def run(*operands):
        out, pullback = jax.vjp(function, *operands)
        return out, *pullback(normal(*out.shape, dtype=out.dtype))

    return jax.jit(run)


def assert_means_the_same(function):
    """In f32, since which logits a fill absorbs depends on the dtype. -1e4 leaves them 13 bits."""
    want, got = (with_gradients(f)(*arrays()) for f in (function, ck.with_kernels(function)))
    has_nan = np.isnan(want[0]).any()
    for x, y in list(zip(got, want, strict=True))[: 1 if has_nan else None]:
        np.testing.assert_allclose(x, y, atol=2**-9 * np.nanmax(np.abs(y)))


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_and_means_the_same(name):
    plans = ck.explain(ck.with_kernels(FUSED[name]), *arrays()).plans
    assert "recognised by with_kernels" in next(x for x in plans if x.op == "attention").reason
    assert sum(x.op == "matmul" for x in plans) == (4 if name == "equinox" else 0)
    assert_means_the_same(FUSED[name])


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name", ["jax.nn", "a bias after the mask", "hidden weights are zeroed", "gemma", "gpt-oss"]
)
def test_on_the_kernels(name):
    assert_means_the_same(FUSED[name])


@pytest.mark.kernels
def test_bf16_stays_bf16():
    function = FUSED["linen"]
    (plan,) = ck.explain(ck.with_kernels(function), *arrays(BF16)).plans
    assert plan.problem.dtype == "bfloat16"
    want = wide(function(*(x.astype(F32) for x in arrays(BF16))))
    ours, plain = (wide(f(*arrays(BF16))) - want for f in (ck.with_kernels(function), function))
    assert np.linalg.norm(ours) <= np.linalg.norm(plain)


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_alone_says_why(reason):
    first, second = ck.explain(ck.with_kernels(LEFT[reason]), *arrays()).plans
    assert first.op == second.op == "matmul"
    assert "not fused as attention" in second.reason
    assert reason in second.reason
    assert_means_the_same(LEFT[reason])


def test_a_softmax_along_the_queries_is_not_attention():
    function = by_hand(lambda x, _: x, softmax=functools.partial(jax.nn.softmax, axis=-2))
    assert {x.op for x in ck.explain(ck.with_kernels(function), *arrays()).plans} == {"matmul"}


def test_attention_with_no_queries_is_left_alone_because_it_is_empty():
    def function(q, k):
        return jax.nn.softmax((q @ k.T).reshape(0, 2, T // 2).reshape(0, T)) @ k

    plans = ck.explain(ck.with_kernels(function), like(0, D), like(T, D)).plans
    assert [x.reason for x in plans] == ["the input is empty"] * 2


def test_it_reaches_into_a_scan_and_follows_precision():
    def layers(x):
        return jax.lax.scan(lambda x, _: (jax.nn.dot_product_attention(x, x, x), 0), x, length=2)[0]

    with jax.default_matmul_precision("highest"):
        (plan,) = ck.explain(ck.with_kernels(layers), like(B, T, H, D, dtype=F32)).plans
    assert (plan.op, plan.problem.parts) == ("attention", 3)


def test_a_users_own_rule_for_a_softmax_is_kept():
    @jax.custom_jvp
    def _softmax(x):
        return own_softmax(x)

    _softmax.defjvp(lambda x, dx: (_softmax(*x), *dx))
    assert_means_the_same(by_hand(lambda x, _: x, softmax=_softmax))


@pytest.mark.parametrize(
    "mask", [jnp.where(PADDING, 0, -1e4), (1 - PADDING.astype(F32)) * -1e4], ids=["mask", "bias"]
)
def test_an_empty_row_loses_its_logits_in_a_16_bit_sum(mask):
    q, k, v, bias = arrays(BF16)
    function = by_hand(lambda x, _: x + jnp.asarray(mask, BF16)[:, None, None])
    got = jax.jit(ck.with_kernels(function))(q, k, v, bias)
    np.testing.assert_allclose(wide(got), wide(function(q, k, v, bias)), atol=2**-5)


def test_two_patterns_may_share_a_matmul():
    def function(x):
        return jax.nn.softmax(jax.nn.softmax(x @ x) @ x) @ x

    x = normal(T, T, dtype=F32)
    np.testing.assert_allclose(ck.with_kernels(function)(x), function(x), atol=1e-5)


@pytest.mark.parametrize("name", ["causal", "empty rows see every key", "jax.nn with a bias"])
def test_it_reaches_into_a_shard_map(name):
    mesh, heads = jax.make_mesh((2,), "x"), jax.P(None, None, "x")
    specs = heads, heads, heads, jax.P("x")
    function = jax.shard_map(FUSED[name], mesh=mesh, in_specs=specs, out_specs=heads)
    with jax.set_mesh(mesh):
        split = list(map(jax.device_put, arrays(), specs))
        assert ck.explain(ck.with_kernels(function), *split).plans[0].op == "attention"
        want, got = (jax.jit(f)(*split) for f in (function, ck.with_kernels(function)))
    np.testing.assert_allclose(got, want, atol=2**-9)


def test_a_mask_that_is_resharded_on_explicit_axes():
    def function(q, k, v, tokens):
        return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(tokens))

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        heads = (normal(2, 16, 2, 8, dtype=F32, seed=seed) for seed in range(3))
        inputs = jax.device_put([*heads, np.ones((2, 16))], jax.P("x"))
        fused = ck.with_kernels(function)
        assert [plan.op for plan in ck.explain(fused, *inputs).plans] == ["attention"]
        np.testing.assert_allclose(fused(*inputs), function(*inputs), atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_regrouped_heads_and_their_sinks_may_be_sharded_scanned_and_rematerialised(kind):
    def layer(q, kv, sinks):
        grouped = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, T, 2, -1, D), kv)
        logits = jnp.where(jnp.tri(T, dtype=bool)[:, None], grouped.reshape(B, T, H, T), -1e30)
        spec = jax.typeof(logits).sharding if kind == jax.sharding.AxisType.Explicit else None
        column = jnp.broadcast_to(sinks[:, None], (B, T, H, 1), out_sharding=spec)
        weights = jax.nn.softmax(jnp.concatenate([logits, column], -1))[..., :-1]
        return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(grouped.shape), kv).reshape(q.shape)

    def function(q, kv, sinks):
        return jax.lax.scan(jax.checkpoint(lambda q, x: (layer(q, kv, x), None)), q, sinks)[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)):
        (q, k, _, bias), heads = arrays(), jax.P("data", None, "model")
        inputs = jax.device_put(
            [q, k[:, :, :2], bias[:, 0, :2].T], [heads, heads, jax.P(None, "model")]
        )
        assert {x.op for x in ck.explain(ck.with_kernels(function), *inputs).plans} == {"attention"}
        got, want = (
            jax.jit(jax.grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2)))(*inputs)
            for f in (ck.with_kernels(function), function)
        )
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=2**-8 * np.abs(y).max())


def test_axes_that_a_mesh_keeps_apart_are_not_merged():
    def function(x):
        return jax.nn.softmax(x @ x.mT) @ x

    with jax.set_mesh(jax.make_mesh((2,), "x")):
        x = jax.device_put(normal(2, 2, H, T, D, dtype=F32), jax.P(None, "x"))
        assert "split over devices" in ck.explain(ck.with_kernels(function), x).plans[1].reason


def repeated(step, count):
    return lambda x: functools.reduce(lambda x, _: step(x), range(count), x)


BETWEEN = [
    lambda x: x[..., ::-1],
    lambda x: jnp.concatenate([x[..., 1:], x[..., :1]], -1),
    lambda x: jnp.pad(x, 1)[1:-1, 1:-1, 1:-1],
    lambda x: x[None, None].sum((0, 1)),
    lambda x: x[jnp.array([1, 0])],
    lambda x: x.reshape(-1, 1).reshape(x.shape),
    lambda x: jnp.sort(x),
    lambda x: x.mT,
    lambda x: x - x.mean(-1, keepdims=True),
    lambda x: x / (1 + jnp.exp(x).sum(1, keepdims=True)),
    lambda x: jnp.where(jnp.tri(T, dtype=bool), x, -1e9) / 1e9,
    lambda x: jax.nn.softmax(x),
    lambda x: jax.nn.softmax(x, 1),
    lambda x: (x * 1j).imag,
    repeated(lambda x: (x + x) / 2, 40),
]


@pytest.mark.parametrize("seed", range(4))
def test_any_steps_between_two_matmuls_keep_their_meaning(seed):
    generator, x = np.random.default_rng(seed), normal(B, T, T, dtype=F32)
    for _ in range(10):
        steps = list(generator.choice(BETWEEN, 4))
        steps.insert(generator.integers(5), jax.nn.softmax)

        def function(x, steps=steps):
            return functools.reduce(lambda y, step: step(y), steps, x @ x / T) @ x

        want = jax.jit(function)(x)
        np.testing.assert_allclose(jax.jit(ck.with_kernels(function))(x), want, atol=1e-4)


def test_a_long_chain_is_not_followed_to_its_end():
    def function(x):
        return (x @ x) * repeated(lambda x: x * x + x, 600)(x) @ x

    assert len(ck.explain(ck.with_kernels(function), like(T, T)).plans) == 2


@pytest.mark.parametrize("name", ["causal", "empty rows are means", "a bias after the mask"])
def test_it_can_be_transposed_in_its_values(name):
    def transposed(function, q, k, v, bias):
        mapped = jax.vmap(lambda v: function(q, k, v, bias))
        return jax.linear_transpose(mapped, v[None])(q[None])[0]

    got, want = (
        jax.jit(functools.partial(transposed, f))(*arrays())
        for f in (ck.with_kernels(FUSED[name]), FUSED[name])
    )
    np.testing.assert_allclose(got, want, atol=2**-8)


def test_a_derivative_rule_may_apply_attention_to_a_tangent():
    @jax.custom_jvp
    def in_values(*inputs):
        return FUSED["causal"](*inputs)

    in_values.defjvp(lambda x, dx: (in_values(*x), FUSED["causal"](*x[:2], dx[2], x[3])))
    assert_means_the_same(in_values)


@pytest.mark.parametrize(
    "context",
    [
        jax.checking_leaks,
        functools.partial(jax.debug_infs, True),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
    ids=["leaks", "infs", "strict"],
)
@pytest.mark.slow
def test_it_runs_under_jaxs_checks(context):
    function, inputs = FUSED["a bias after the mask"], list(map(jnp.asarray, arrays()))
    with context():
        got = (
            ck.with_kernels(function)(*inputs),
            *with_gradients(ck.with_kernels(function))(*inputs),
        )
    for x, y in zip(got, (function(*inputs), *with_gradients(function)(*inputs)), strict=True):
        np.testing.assert_allclose(x, y, atol=2**-9 * np.abs(y).max())


def test_what_attention_refuses_is_left_alone(monkeypatch):
    def refuse(*_, **__):
        raise ck.KernelUnavailableError("no kernel")

    monkeypatch.setattr(replacement, "attend", refuse)
    function = by_hand(lambda x, _: x)
    reason = ck.explain(ck.with_kernels(function), *arrays()).plans[1].reason
    assert "attention raises KernelUnavailableError" in reason
    assert_means_the_same(function)
