"""The persistent blocks, the backward kernel of five matmuls, and rows that threads move."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._backends.sm90.attention import kernel
from cubek_jax._cli.cases.attention import two_backward_kernels
from cubek_jax._ops.attention.derivatives import one_pass
from cubek_jax._ops.attention.problem import ALL_THREE
from cubek_jax._runtime import implementation
from ops.attention.oracle import Prefix, assert_right, blocks, heads
from support import F16, emulated_on, like, normal, with_gradients
from tools.tuning_support import tuned

attend = ck.dot_product_attention
causal = functools.partial(attend, is_causal=True)
TWO_SMS = H100.with_sms(2)
LENGTHS = {"query_seq_lengths": [300, 70, 200], "key_value_seq_lengths": [130, 400, 0]}
DOCUMENTS = np.stack([np.repeat([1, 2, 3], [40, 400, 80]), np.repeat([2, 4, 2], [130, 260, 130])])
EVERY_OPTION = {
    "segment_ids": DOCUMENTS,
    "local_window_size": (300, 0),
    "query_offset": [0, 20],
    "query_seq_lengths": [520, 400],
    "key_value_seq_lengths": [470, 200],
    "logits_soft_cap": 5.0,
}


def on_two_sms():
    return implementation.restored(dataclasses.replace(implementation.current(), device=TWO_SMS))


def routines(function, *arrays):
    cotangent = jax.eval_shape(function, *arrays)
    plans = ck.explain(with_gradients(function), *arrays, cotangent).plans
    return [plan.problem.wrt for plan in plans[1:]]


@pytest.mark.kernels
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"local_window_size": (200, 70), "key_value_seq_lengths": [300, 0]},
        {"segment_ids": np.repeat([[1, 2, 3], [1, 1, 0]], [40, 270, 82], 1)},
    ],
)
def test_persistent_blocks_take_tile_after_tile(options):
    with on_two_sms():
        strategy = blocks(128, 64, persistent=True)
        assert_right(*heads(2, 392, 392, 1, 1, 32), strategy=strategy, **options)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 520, 520, 4, 2, 128), {"is_causal": True}),
        ((2, 197, 300, 2, 2, 64, 64, F16), {"scale": jax.numpy.float32(-0.1)}),
        ((1, 300, 520, 2, 2, 56, 48), {"is_causal": True}),
        ((1, 400, 400, 4, 4, 120, 64), {"mask": ck.masks.Window(10**9 * 2, 70)}),
        ((1, 520, 520, 3, 1, 128), {"local_window_size": (140, 0)}),
        ((2, 400, 300, 2, 1, 64), {"local_window_size": (30, 9), "query_offset": [-200, 150]}),
        ((3, 300, 400, 2, 1, 128), LENGTHS | {"is_causal": True}),
        ((1, 300, 300, 2, 1, 128), {"logits_soft_cap": 2.0}),
        ((2, 520, 520, 2, 1, 128), {"segment_ids": DOCUMENTS, "is_causal": True}),
        ((2, 520, 520, 1, 1, 128), {"segment_ids": (DOCUMENTS, DOCUMENTS[::-1])}),
        ((2, 60, 520, 2, 1, 128), {"segment_ids": (DOCUMENTS[:, :60], DOCUMENTS)}),
        (
            (2, 520, 520, 2, 1, 128),
            {"mask": DOCUMENTS[:, None, None] > DOCUMENTS[..., None, :, None]},
        ),
        ((1, 300, 520, 2, 1, 128), {"mask": Prefix(300), "is_causal": True, "query_offset": 90}),
        ((2, 520, 520, 2, 1, 128), EVERY_OPTION),
        ((2, 520, 520, 2, 1, 128, 64, F16), EVERY_OPTION),
    ],
)
def test_one_kernel_gives_all_three_gradients(sizes, options, monkeypatch):
    arrays, built = heads(*sizes), []
    usual = kernel.run
    monkeypatch.setattr(one_pass, "is_better", lambda *_: True)  # At sizes too small to gain.
    monkeypatch.setattr(kernel, "run", lambda *x: built.append(x[0].problem) or usual(*x))
    with ck.implementation("emulate"), on_two_sms():
        assert_right(*arrays, **options)
    assert built[1].wrt == ALL_THREE


@pytest.mark.emulator
@pytest.mark.parametrize(("queries", "is_causal"), [(128, False), (384, True)])
def test_keys_past_the_end_add_nothing_to_dq(queries, is_causal, monkeypatch):
    """Every logit is near -18. A missing key's is 0, so its weight would overflow f16."""
    q, k, v = heads(1, queries, 200, 1, 1, 64, dtype=F16)
    monkeypatch.setattr(one_pass, "is_better", lambda *_: True)
    with ck.implementation("emulate"):
        assert_right(q / 16 + F16(1.5), k / 16 - F16(1.5), v, is_causal=is_causal)


@pytest.mark.emulator
def test_keys_past_their_length_may_hold_anything(monkeypatch):
    q, k, v = heads(2, 200, 300, 2, 1, 128)
    for x in k, v:
        x[0, 150:], x[1, 7:] = np.nan, np.inf
    monkeypatch.setattr(one_pass, "is_better", lambda *_: True)
    with ck.implementation("emulate"):
        assert_right(q, k, v, key_value_seq_lengths=[150, 7])


@pytest.mark.emulator
@pytest.mark.parametrize("options", [{}, {"segment_ids": np.repeat([[1, 2]], [500, 140], 1)}])
def test_dq_has_the_same_bits_whatever_order_the_blocks_start_in(options, monkeypatch):
    """Two SMs hold two of the ten blocks, so waiting for one that has not started would hang."""
    dim = 128 if options else 64
    arrays = *heads(1, 640, 640, 2, 2, dim), normal(1, 640, 2, dim, seed=3)
    monkeypatch.setattr(one_pass, "is_better", lambda *_: True)
    step = with_gradients(functools.partial(causal, **options))
    first, *others = (emulated_on(TWO_SMS, step, *arrays, seed=n) for n in range(3))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


X, PAIR = like(4, 4096, 16, 128), [("key", "value"), ("query",)]


def test_the_backward_pass_is_one_kernel_where_that_can_serve():
    assert routines(attend, X, X, X) == routines(causal, X, X, X) == [ALL_THREE]
    served = {
        "segment_ids": np.zeros(X.shape[:2], np.int32),
        "local_window_size": (2048, 0),
        "query_offset": np.ones(4, np.int32),
        "key_value_seq_lengths": np.ones(4, np.int32),
        "logits_soft_cap": 30.0,
        "mask": Prefix(5),
    }
    for options in *({name: x} for name, x in served.items()), served:
        assert routines(functools.partial(attend, **options), X, X, X) == [ALL_THREE]
    assert routines(functools.partial(attend, score_mod=lambda s, *_: 2 * s), X, X, X) == PAIR
    assert routines(attend, *[like(4, 4096, 16, 96)] * 3) == PAIR
    assert routines(jax.vmap(attend, (None, 0, 0)), X, *[like(2, *X.shape)] * 2) == PAIR
    assert routines(two_backward_kernels(attend), X, X, X) == PAIR


@pytest.mark.slow
def test_a_tuning_of_the_two_kernels_keeps_them():
    tuning = tuned(with_gradients(two_backward_kernels(causal)), X, X, X, X, seconds=lambda _: 1.0)
    with tuning:
        assert routines(causal, X, X, X) == PAIR
        assert {x.reason for x in ck.explain(with_gradients(causal), X, X, X, X).plans} == {"tuned"}
    with tuning | tuned(with_gradients(causal), X, X, X, X, seconds=lambda _: 1.0):
        assert routines(causal, X, X, X) == [ALL_THREE]


@pytest.mark.parametrize(
    ("specs", "want"),
    [
        ([jax.P("x")] * 2, [ALL_THREE]),
        ([jax.P(None, "x")] * 2, [ALL_THREE]),
        ([jax.P(None, "x"), jax.P()], PAIR),
    ],
)
def test_each_shard_chooses_its_own_routine(specs, want):
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    q, k = (X.update(sharding=jax.NamedSharding(mesh, spec)) for spec in specs)
    with jax.set_mesh(mesh):
        assert routines(causal, q, k, k) == want


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        ((2, 3, 200, 8, 2, 64), blocks(64, 64, persistent=True)),
        ((1, 21, 256, 7, 1, 40, 24), blocks(128, 128)),
        ((2, 2, 300, 4, 2, 128), blocks(64, 64, splits=2)),
    ],
)
def test_a_few_queries_of_grouped_heads_are_read_in_place(sizes, strategy):
    with ck.implementation("emulate"), on_two_sms():
        assert_right(*heads(*sizes), is_causal=True, query_offset=150, strategy=strategy)


def test_persistent_must_be_a_flag():
    with pytest.raises(ck.InvalidBlueprintError, match="persistent=1: it must be True or False"):
        blocks(64, 64, persistent=1)
