"""`with_kernels` finds a head and its softmax cross-entropy, and keeps their meaning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import cubek_jax as ck
from support import BF16, F16, F32, assert_close, in_float64, like, normal, tf32_normal, wide

B, T, D, V = 2, 12, 8, 40
INSIDE = np.random.default_rng(0).integers(0, V, (B, T), np.int32)
ANY = INSIDE.copy()
ANY[0, 1:9] = -1, -V, -V - 1, -100, V, V + 5, 2**31 - 1, -(2**31)
integer_labels = optax.softmax_cross_entropy_with_integer_labels


def picked(z, y, **options):
    return jnp.take_along_axis(z, y[..., None], -1, **options)[..., 0]


def by_hand(z, y, stop=jax.lax.stop_gradient, **options):
    shifted = z - stop(z.max(-1, keepdims=True))
    return jnp.log(jnp.exp(shifted).sum(-1)) - picked(shifted, y, **options)


def with_z_loss(z, y):
    lse = jax.nn.logsumexp(z, -1)
    penalty = 0.1 * lse**2
    return lse - picked(z, y[::-1]) + penalty


def indexed(z, y):
    return -jax.nn.log_softmax(z.reshape(-1, V))[jnp.arange(y.size), y.ravel()]


def with_an_ignored_accuracy(z, y):
    return (integer_labels(z, y), z.argmax(-1) == y)[0]


LOSSES = {
    "optax": integer_labels,
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, V)),
    "optax, masked": lambda z, y: jnp.where((y >= 0) & (y < V), integer_labels(z, y), 0).mean(),
    "optax, shifted": lambda z, y: integer_labels(z[:, :-1].reshape(-1, V), y[:, 1:].ravel()),
    "optax, classes first": lambda z, y: integer_labels(z.transpose(2, 1, 0), y.T, axis=0),
    "optax, mapped": jax.vmap(jax.vmap(integer_labels)),
    "log_softmax": lambda z, y: -picked(jax.nn.log_softmax(z), y),
    "log_softmax, then shifted": lambda z, y: picked(jax.nn.log_softmax(z)[:, :-1], y[:, 1:]).T[1:],
    "clipped": lambda z, y: jax.nn.logsumexp(z, -1) - picked(z, y, mode="clip"),
    "filled": lambda z, y: jax.nn.logsumexp(z, -1) - picked(z, y, mode="fill", fill_value=3),
    "by hand": by_hand,
    "by hand, unchecked": functools.partial(by_hand, mode="promise_in_bounds"),
    "by hand, through the maximum": lambda z, y: jnp.nansum(by_hand(z, y, lambda x: x)),
    "with a z-loss": with_z_loss,
    "one-hot, summed whole": lambda z, y: jnp.sum(-jax.nn.one_hot(y, V) * jax.nn.log_softmax(z)),
    "one-hot logit": lambda z, y: jax.nn.logsumexp(z, -1) - (z * jax.nn.one_hot(y, V)).sum(-1),
    "where": lambda z, y: jnp.where(
        jnp.arange(V) == y[..., None], z - jax.nn.logsumexp(z, -1, keepdims=True), 0
    ).sum((1, 2)),
    "indexed": indexed,
    "indexed thrice": lambda z, y: jax.nn.log_softmax(z)[np.arange(B)[:, None], jnp.arange(T), y],
    "indexed under vmap": jax.vmap(jax.vmap(lambda z, y: -jax.nn.log_softmax(z)[y])),
    "one token": lambda z, y: -jax.nn.log_softmax(z[0, 5])[y[0, 5]],
    "an ignored accuracy": with_an_ignored_accuracy,
}
HEADS = {
    "plain": lambda x, w, b: x @ w,
    "tied": lambda x, w, b: jnp.einsum("btd,vd->btv", x, w.T),
    "mapped": lambda x, w, b: jax.vmap(jax.vmap(lambda x: w.T @ x + b))(x),
    "flat": lambda x, w, b: (x.reshape(-1, D) @ w - b).reshape(B, T, V),
    "capped": lambda x, w, b: 3 * jnp.tanh((x @ w + b) / 3),
    "scaled": lambda x, w, b: (x @ w * 0.5 + b) / 0.25,
    "padded": lambda x, w, b: x @ w + jnp.where(jnp.arange(V) == V - 1, -1e30, b),
    "in a jit": jax.jit(lambda x, w, b: jax.jit(lambda x: x @ w)(x) + b),
    "in a jit with constants": jax.jit(lambda x, w, b: x @ w + np.linspace(0, 1, V, dtype=F32)),
    "in a jit that returns an input": lambda x, w, b: jnp.add(
        *jax.jit(lambda x, w, b: (x @ w, b))(x, w, b)
    ),
}
LEFT = {
    "needed by argmax": lambda z, y: integer_labels(z, y) + (z.argmax(-1) == y),
    "are returned": lambda z, y: jax.nn.log_softmax(z),
    "needed by mul": lambda z, y: optax.softmax_cross_entropy(
        z, optax.smooth_labels(jax.nn.one_hot(y, V), 0.1)
    ),
    "more is taken": lambda z, y: integer_labels(z, y) + z.max(-1),
    "more is taken from": lambda z, y: (
        jnp.log(jnp.exp(z - jax.lax.stop_gradient(m := z.max(-1, keepdims=True))).sum(-1))
        + (m[..., 0] - picked(z, y))
    ),
    "picks 2 labels": lambda z, y: integer_labels(z, y) + picked(z, y[::-1]),
    "picks 0 labels": lambda z, y: jax.nn.logsumexp(z, -1),
    "other logits": lambda z, y: jax.nn.logsumexp(z * 2, -1) - picked(z, y),
    "of other logits": lambda z, y: jax.nn.logsumexp(z, -1)[:, 1:] - picked(z[:, :-1], y[:, 1:]),
    "needed by gather": lambda z, y: jax.nn.log_softmax(z[0])[jnp.arange(T)[::-1], y[0]],
    "are needed by gather": lambda z, y: by_hand(z, y, lambda x: x, mode="promise_in_bounds"),
    "needed by stop_gradient": lambda z, y: integer_labels(jax.lax.stop_gradient(z), y),
    "needed by slice": lambda z, y: integer_labels(z[..., :-1], y // 2),
    "needed by sub": lambda z, y: picked(
        (square := z[:, 0]) - jax.nn.logsumexp(square, -1)[::-1, None],
        y[:, 0],
    ),
    "before its labels": lambda z, y: picked(z, jax.nn.logsumexp(z, -1).astype(int)),
    "inside a checkpoint": jax.checkpoint(integer_labels),
}


def model(loss=integer_labels, head=HEADS["plain"]):
    return lambda x, w, b, y: loss(head(x, w, b), y)


def arrays(dtype=F32):
    floats = tf32_normal(B, T, D), tf32_normal(D, V) / 4, normal(V, dtype=F32)
    return [x.astype(dtype) for x in floats]


def with_gradients(function):
    def run(*operands):
        out, pullback = jax.vjp(lambda *floats: function(*floats, operands[-1]), *operands[:-1])
        return out, *pullback(jnp.asarray(normal(*out.shape), out.dtype))

    return jax.jit(run)


def operations(function, *operands):
    return [plan.op for plan in ck.explain(ck.with_kernels(function), *operands).plans]


def assert_means_the_same(function, labels=(INSIDE, ANY), roundings=4):
    ours, theirs = with_gradients(ck.with_kernels(function)), with_gradients(function)
    for y in labels:
        want = in_float64(functools.partial(lambda y, *x: theirs(*x, y), y), *arrays())
        for pair in zip(ours(*arrays(), y), want, strict=True):
            assert_close(*pair, roundings)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_fused_and_means_the_same_for_any_label(name):
    assert operations(model(LOSSES[name]), *arrays(), ANY) == ["cross_entropy"]
    with ck.implementation("xla"):
        assert_means_the_same(model(LOSSES[name]))


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_fused_and_means_the_same(name):
    function = model(head=HEADS[name])
    (plan,) = ck.explain(ck.with_kernels(function), *arrays(), ANY).plans
    assert "recognised by with_kernels" in plan.reason
    with ck.implementation("xla"):
        assert_means_the_same(function, [INSIDE % (V - 1)])


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_alone_says_why(reason):
    (plan,) = ck.explain(ck.with_kernels(model(LEFT[reason])), *arrays(), ANY).plans
    assert plan.op == "matmul"
    assert "not fused as cross-entropy" in plan.reason
    assert reason in plan.reason


def test_a_logsumexp_along_the_wrong_side_of_a_square_is_not_a_log_softmax():
    def function(x, w, y):
        z = x @ w
        return picked(z - jax.nn.logsumexp(z, -1), y)

    assert operations(function, like(V, D), like(D, V), like(V, dtype="int32")) == ["matmul"]


def test_a_one_hot_whose_columns_wrap_around_is_left_alone():
    def function(x, w, y):
        columns = jax.lax.iota(np.int8, 300)
        return (jax.nn.log_softmax(x @ w) * (columns == y[:, None])).sum(-1)

    assert operations(function, like(T, D), like(D, 300), like(T, dtype="int8")) == ["matmul"]


@pytest.mark.parametrize(
    ("reason", "head", "tokens", "dtype"),
    [
        ("range of f16", lambda x, w, b: (x @ w).astype(F32) + b.astype(F32), T, F16),
        ("exact in f32", lambda x, w, b: jnp.dot(x, w, preferred_element_type=F32) / 3, T, BF16),
        ("outweighs the logits", lambda x, w, b: x @ w + b, 1, BF16),
    ],
    ids=["f16", "scale", "few tokens"],
)
def test_a_scale_or_bias_that_would_do_harm_is_left_alone(reason, head, tokens, dtype):
    x, w, b = arrays(dtype)
    function = ck.with_kernels(model(head=head))
    assert reason in ck.explain(function, x[:, :tokens], w, b, ANY[:, :tokens]).plans[0].reason


def test_logits_that_are_smaller_than_their_inputs_stay_a_matmul():
    assert operations(model(), like(B, T, 64), like(64, 10), 0, ANY) == ["matmul"]


def test_two_heads_may_share_their_labels():
    def function(x, w, b, y):
        return with_z_loss(x @ w, y) * with_z_loss(jnp.sin(x) @ w + b, y)

    assert operations(function, *arrays(), ANY) == ["cross_entropy"] * 2
    with ck.implementation("xla"):
        assert_means_the_same(function, [INSIDE], roundings=16)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["plain", "capped"])
def test_on_the_kernels_bf16_is_as_accurate_as_it_was(name):
    function = with_gradients(model(LOSSES["optax, masked"], HEADS[name]))
    fused = with_gradients(ck.with_kernels(model(LOSSES["optax, masked"], HEADS[name])))
    want = in_float64(lambda *x: function(*x, ANY), *arrays(BF16))
    results = zip(fused(*arrays(BF16), ANY), function(*arrays(BF16), ANY), want, strict=True)
    for ours, plain, truth in results:
        errors = [np.linalg.norm(wide(x) - truth) for x in (ours, plain)]
        assert errors[0] <= max(errors[1], 2**-8 * np.linalg.norm(truth))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["optax", "optax, one-hot", "indexed", "with a z-loss"])
def test_on_the_kernels_any_label_means_the_same(name):
    assert_means_the_same(model(LOSSES[name]), [ANY], roundings=2**9)  # A GPU multiplies in TF32.


@pytest.mark.parametrize("name", ["optax, shifted", "optax, masked", "optax, one-hot", "by hand"])
def test_a_training_step_takes_three_matmuls(name):
    loss = ck.with_kernels(model(lambda z, y: LOSSES[name](z.astype(F32), y).mean()))
    step = jax.value_and_grad(loss, (0, 1))
    (plan,) = ck.explain(step, *arrays(BF16), ANY).plans
    assert plan.op == "cross_entropy_step"


@pytest.mark.kernels
def test_an_f32_bias_keeps_its_bits_beside_bf16_weights_and_may_hide_words():
    x, w, b = *arrays(BF16)[:2], 100 + normal(V, dtype=F32)
    b[-2:] = -np.inf, np.finfo(F32).min
    head = functools.partial(jnp.dot, preferred_element_type=F32)
    function, y = model(head=lambda x, w, b: head(x, w) + b), INSIDE % (V - 2)
    assert operations(function, x, w, b, y) == ["cross_entropy"]
    got = with_gradients(ck.with_kernels(function))(x, w, b, y)
    want = in_float64(lambda *a: with_gradients(model(head=HEADS["flat"]))(*a, y), x, w, -b)
    np.testing.assert_allclose(got[0], want[0], atol=1e-4)
    for ours, truth in zip(got[1:], (*want[1:3], -want[3]), strict=True):
        assert np.linalg.norm(wide(ours) - truth) < 2**-7 * np.linalg.norm(truth)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_label_whose_bias_is_minus_infinity_has_an_infinite_loss(dtype):
    x, w, b = arrays(dtype)
    b[INSIDE[0, 0]] = -np.inf
    function = model(head=lambda x, w, b: x @ w + b)
    assert operations(function, x, w, b, INSIDE) == ["cross_entropy"]
    got, want = (jax.jit(f)(x, w, b, INSIDE) for f in (ck.with_kernels(function), function))
    assert got[0, 0] == np.inf
    np.testing.assert_allclose(got, want, atol=2**-6)


def in_chunks(x, w, b, y):
    step = jax.checkpoint(lambda total, xy: (total + model()(xy[0], w, b, xy[1]).sum(), None))
    return jax.lax.scan(step, jnp.zeros((), x.dtype), (x, y))[0]


def test_it_reaches_into_a_scan_and_a_checkpoint():
    assert operations(in_chunks, *arrays(), ANY) == ["cross_entropy"]
    with ck.implementation("xla"):
        assert_means_the_same(in_chunks, [INSIDE])


def test_vmap_and_second_derivatives_go_outside():
    def transformed(function, x, w, b, y):
        gradient = jax.grad(lambda x, y: function(x, w, b, y).sum())
        return jax.vmap(lambda x, y: jax.jvp(lambda x: gradient(x, y), [x], [x])[1])(x, y)

    got, want = (
        jax.jit(functools.partial(transformed, f))(*arrays(), INSIDE)
        for f in (ck.with_kernels(model()), model())
    )
    np.testing.assert_allclose(got, want, atol=2**-8)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("loss", "weight"),
    [("optax", P()), ("log_softmax", P("data")), ("optax, one-hot", P(None, "model"))],
    ids=["batch", "features", "vocabulary"],
)
def test_on_a_mesh(kind, loss, weight):
    def head(x, w, b):
        spec = P("data", None, *weight[1:]) if kind == AxisType.Explicit else None
        return jnp.einsum("btd,dv->btv", x, w, out_sharding=spec) + b

    function = model(lambda z, y: LOSSES[loss](z, y).mean(), head)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)):
        inputs = list(map(jax.device_put, (*arrays(), INSIDE), (P("data"), weight, P(), P("data"))))
        assert operations(function, *inputs) == ["cross_entropy"]
        got, want = (with_gradients(f)(*inputs) for f in (ck.with_kernels(function), function))
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=2**-9 * np.abs(y).max())


def test_it_reaches_into_a_shard_map():
    specs = P("x"), P(), P(), P("x")
    local = model(head=HEADS["capped"])
    function = jax.shard_map(
        lambda *x: jax.lax.psum(local(*x).sum(), "x"), in_specs=specs, out_specs=P()
    )
    with jax.set_mesh(jax.make_mesh((2,), "x")):
        inputs = list(map(jax.device_put, (*arrays(), INSIDE), specs))
        assert operations(function, *inputs) == ["cross_entropy"]
        got, want = (with_gradients(f)(*inputs) for f in (ck.with_kernels(function), function))
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=2**-9 * np.abs(y).max())


@pytest.mark.compiles
def test_a_real_step_holds_far_less_than_its_logits():
    def loss(x, embedding, tokens):
        z = (x @ embedding.T).astype(F32)
        return integer_labels(z[:, :-1], tokens[:, 1:]).mean()

    inputs = like(16, 4096, 2048), like(128256, 2048), like(16, 4096, dtype="int32")
    report = ck.testing.compile_for(jax.grad(ck.with_kernels(loss), (0, 1)), *inputs)
    assert report.temporary_bytes < 16 * 4096 * 128256 * 2 / 3
