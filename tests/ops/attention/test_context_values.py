"""Context parallelism gives the values and derivatives of the whole sequence."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._cli.timed.exchanges import exchanges
from cubek_jax._ops.attention.context import exchange, layout
from cubek_jax.flax import attention_fn
from ops.attention import test_key_offsets as offsets
from ops.attention.on_mesh import WAYS, OnMesh
from ops.attention.oracle import Prefix, heads
from ops.attention.written_out import assert_right
from support import BF16, E4M3, F16, F32, assert_close, in_float64, normal, wide

LENGTH = 44  # A shard has 11 tokens, so its pieces are uneven.
LAYOUTS = {
    "all-to-all": {"team": 4},
    "gather": {"team": 1, "pieces": 4},
    "mix": {"team": 2, "pieces": 2},
    "halo": {"team": 1, "has_halo": True},
    "all-to-all and halo": {"team": 2, "has_halo": True},
}


@dataclasses.dataclass(frozen=True)
class Waves(ck.masks.Mask):
    """No kernel computes this one, so it becomes an array."""

    def should_mask(self, row, col):
        return jnp.cos(row * 2.0 + col) > 0.7


def scored(learned, score, batch, head, q, kv):
    """It has a term along the queries, the keys and the diagonals."""
    bias = learned["table"][jnp.clip(kv - q + 14, 0, 19), head] + learned["by_key"][kv]
    return score * (1 + q / 64 - batch / 4) + bias


def packed():
    ids = np.int32([np.arange(LENGTH) // 15, np.arange(LENGTH) // 5 % 3])
    lengths = {"query_seq_lengths": np.int32([40, 7]), "key_value_seq_lengths": np.int32([9, 30])}
    return {"segment_ids": ids, **lengths, "learned": {"sinks": normal(4, dtype=F32)}}


def with_scores():
    learned = {"table": normal(20, 4, dtype=F32), "by_key": normal(LENGTH, dtype=F32)}
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1)}
    return {"score_mod": scored, "learned": learned, "logits_soft_cap": 4.0, **dropout}


def with_arrays():
    learned = {"bias": normal(1, 4, LENGTH, LENGTH, dtype=F32), "scale": np.float32(0.3)}
    return {"learned": learned, "mask": normal(2, 1, LENGTH, LENGTH) > -1}


def along_keys():
    learned = {"bias": normal(2, 1, 1, LENGTH, dtype=F32)}
    return {"learned": learned, "mask": ~Prefix(13) | ck.masks.Window(3, 3)}


OPTIONS = {"packed": packed, "scores": with_scores, "arrays": with_arrays, "keys": along_keys}


@pytest.fixture
def force(monkeypatch):
    """Makes every call take one layout, and fetch one key head at a time."""

    def forced(name):
        monkeypatch.setattr(exchange, "choose", functools.partial(layout.Layout, **LAYOUTS[name]))
        monkeypatch.setattr(layout, "_GATHERED_BYTES", 0)
        jax.clear_caches()
        return {"local_window_size": (14, 3)} if "halo" in name else {"is_causal": True}

    yield forced
    jax.clear_caches()


@pytest.mark.sampled
@pytest.mark.parametrize("way", ["axis_name", "explicit"])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_takes_every_option(force, name, options, way):
    arrays = heads(2, LENGTH, LENGTH, 4, 2, 8, dtype=F32)
    with ck.implementation("xla"):
        assert_right(*arrays, on=OnMesh(way), **force(name), **OPTIONS[options]())


@pytest.mark.emulator
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_over_auto_axes(force, name, options):
    arrays = heads(2, LENGTH, LENGTH, 4, 2, 8)
    assert_right(*arrays, on=OnMesh("auto"), **force(name), **OPTIONS[options]())


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("name", "options", "way"),
    [
        ("all-to-all", "packed", "axis_name"),
        ("mix", "scores", "explicit"),
        ("all-to-all and halo", "arrays", "auto"),
    ],
)
def test_one_key_head_beside_options_for_each_query_head(force, name, options, way):
    arrays = heads(2, LENGTH, LENGTH, 4, 1, 8)
    assert_right(*arrays, on=OnMesh(way), **force(name), **OPTIONS[options]())


@pytest.mark.emulator
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["mix", "halo"])
def test_axes_in_another_order_than_the_mesh_has(force, name, way):
    on = OnMesh(way, P(None, ("y", "x")))
    assert_right(*heads(1, LENGTH, LENGTH, 2, 1, 8), on=on, **force(name))


@pytest.mark.emulator
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("derivatives", ["grad", "jvp"])
def test_kernels_on_documents_that_cross_shards(way, derivatives):
    arrays = heads(2, LENGTH, LENGTH, 4, 2, 64, dtype=BF16)
    on = OnMesh(way, P(None, ("y", "x")))
    assert_right(*arrays, on=on, derivatives=derivatives, is_causal=True, **packed())


@pytest.mark.sampled
@pytest.mark.parametrize(
    "on",
    [
        OnMesh("explicit", P("x", "y")),
        OnMesh("explicit", P(None, "x", "y")),
        OnMesh("explicit", P(None, ("y", "x"))),
        OnMesh("axis_name", P("y", "x"), check_vma=False),
        OnMesh("axis_name", P(None, ("y", "x")), check_vma=False),
        OnMesh("partly manual", P("x", "y")),
    ],
    ids=lambda on: f"{on.way} {on.spec}",
)
@pytest.mark.parametrize("shape", [(44, 44, 4, 2), (12, 44, 6, 2)], ids=["square", "short"])
def test_other_splits_and_an_offset(on, shape):
    queries, keys, query_heads, _ = shape
    learned = {"sinks": normal(query_heads, dtype=F32)}
    options = {"query_offset": np.int32([keys - queries, -9]), "mask": Waves(), "learned": learned}
    with ck.implementation("xla"):
        assert_right(*heads(2, *shape, 8, dtype=F32), on=on, is_causal=True, **options)


def whole_and_shared(on, function, *arrays):
    """Returns `function(attend, *arrays)` on the mesh, and on one device in float64."""
    with jax.set_mesh(on.mesh):
        got = jax.jit(functools.partial(function, on.attend))(*arrays)
    with ck.implementation("xla"):
        return got, in_float64(
            jax.jit(functools.partial(function, ck.dot_product_attention)), *arrays
        )


def squares(attend, q, k, v):
    return (attend(q, k, v, is_causal=True).astype(F32) ** 2).sum()


def mapped(attend, q, k, v):
    gradients = jax.grad(functools.partial(squares, attend), (0, 1))
    return jax.vmap(gradients, (0, None, 0))(jnp.stack([q, -q]), k, jnp.stack([v, k]))


def second_derivative(attend, q, k, v):
    return jax.jvp(jax.grad(lambda k: squares(attend, q, k, v)), [k], [v])[1]


def rematerialised(attend, q, k, v):
    policy = ck.checkpoint_policies.attention_saveable
    return jax.grad(jax.checkpoint(functools.partial(squares, attend), policy=policy), (0, 1))(
        q, k, v
    )


@pytest.mark.sampled
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [mapped, second_derivative, rematerialised])
def test_transforms(way, function):
    with ck.implementation("xla"):
        both = whole_and_shared(OnMesh(way), function, *heads(1, 16, 16, 2, 1, 8, dtype=F32))
    jax.tree.map(functools.partial(assert_close, roundings=4), *both)


@pytest.mark.emulator
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_vmap_over_an_axis_that_is_sharded_too(way):
    on, arrays = OnMesh(way, P("x", "y")), heads(2, 32, 32, 3, 1, 16, dtype=F16)

    def gradients(*arrays):
        return jax.vmap(jax.grad(functools.partial(squares, ck.dot_product_attention), 1))(*arrays)

    with jax.set_mesh(on.mesh):
        got = jax.jit(gradients)(*jax.device_put(arrays, on.spec))
    with ck.implementation("xla"):
        assert_close(got, in_float64(gradients, *arrays), roundings=8)


@pytest.mark.emulator
def test_explicit_axes_beside_auto_ones():
    arrays = heads(2, LENGTH, LENGTH, 4, 2, 8)
    assert_right(*arrays, on=OnMesh("mixed", P("y", "x")), is_causal=True, **along_keys())


def test_ids_of_64_bits_are_numbered_alike_on_every_device():
    def documents(attend, q, k, v):
        return attend(q, k, v, segment_ids=(jnp.arange(16)[None] // 3) << 40)

    with jax.enable_x64(True), ck.implementation("xla"):
        arrays = heads(1, 16, 16, 1, 1, 8, dtype=F32)
        assert_close(*whole_and_shared(OnMesh("axis_name"), documents, *arrays))


@pytest.mark.emulator
@pytest.mark.parametrize("way", ["explicit", "auto"])
def test_flax_drops_the_same_weights(way):
    on, arrays = OnMesh(way), heads(2, 32, 32, 2, 2, 16, dtype=F16)
    options = {
        "dropout_rng": jax.random.key(0),
        "dropout_rate": 0.3,
        "mask": np.tri(32, dtype=bool),
    }
    attend = functools.partial(attention_fn, **options)
    with jax.set_mesh(on.mesh):
        got = jax.jit(attend)(*jax.device_put(arrays, on.spec))
    with ck.implementation("xla"):
        assert_close(got, wide(attend(*(x.astype(F32) for x in arrays))), roundings=4)


@pytest.mark.emulator
def test_with_kernels_shares_the_sequence_of_plain_attention():
    on, arrays = OnMesh("auto"), heads(1, 32, 32, 4, 4, 16, dtype=F16)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.set_mesh(on.mesh):
        split = jax.device_put(arrays, on.spec)
        program = jax.jit(ck.with_kernels(attend)).lower(*split).compile()
        assert {x.kind for x in exchanges(program.as_text())} == {"all-to-all"}
        got = program(*split)
    assert_close(got, wide(attend(*(x.astype(F32) for x in arrays))), roundings=4)


@pytest.mark.emulator
@pytest.mark.parametrize("way", ["axis_name", "explicit"])
def test_fp8_keys(way):
    q, k, v = heads(1, 64, 64, 2, 1, 64)
    assert_right(
        q, k.astype(E4M3), v.astype(E4M3), on=OnMesh(way), derivatives=None, is_causal=True
    )


@pytest.mark.sampled
def test_fp8_gradients_are_summed_before_they_are_rounded():
    q, k, v = heads(1, 64, 64, 1, 1, 8, dtype=F16)
    on, arrays = OnMesh("axis_name"), (q, k.astype(E4M3), v.astype(E4M3))
    with jax.set_mesh(on.mesh):
        got = jax.jit(jax.grad(functools.partial(squares, on.attend), 2))(*arrays)
    want = jax.jit(jax.grad(functools.partial(squares, ck.dot_product_attention), 2))(*arrays)
    assert np.mean(wide(got) == wide(want)) > 0.95


@pytest.mark.parametrize("shape", [(0, 16, 16, 2, 1), (1, 16, 16, 0, 0)])
def test_empty_arrays(shape):
    on, arrays = OnMesh("axis_name"), heads(*shape, 8)
    with jax.set_mesh(on.mesh), ck.implementation("xla"):
        assert jax.jit(on.attend)(*arrays).shape == arrays[0].shape


@pytest.mark.sampled
@pytest.mark.parametrize("is_set", [True, False], ids=["mesh set", "no mesh set"])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_calls_with_a_mask_object_need_no_jit_or_current_mesh(wrap, is_set):
    on, arrays = OnMesh("explicit"), heads(1, 16, 16, 2, 1, 8, dtype=F32)
    attend = functools.partial(ck.dot_product_attention, mask=Prefix(3) | ck.masks.Causal())
    split = jax.device_put(arrays, jax.NamedSharding(on.mesh, on.spec))
    with ck.implementation("xla"):
        with jax.set_mesh(on.mesh) if is_set else contextlib.nullcontext():
            got = wrap(attend)(*split)
        assert got.sharding.is_equivalent_to(split[0].sharding, 4)
        assert_close(got, in_float64(attend, *arrays))


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["mix", "halo"])
def test_keys_past_their_length_may_hold_anything(force, name):
    q, k, v = heads(2, LENGTH, LENGTH, 2, 2, 16)
    lengths = np.int32([13, 30])
    is_filled = (np.arange(LENGTH) < lengths[:, None])[..., None, None]
    k, v = (np.where(is_filled, x, np.array(np.nan, BF16)) for x in (k, v))
    assert_right(q, k, v, on=OnMesh("explicit"), key_value_seq_lengths=lengths, **force(name))


@pytest.mark.emulator
def test_fused_layouts_and_repeated_heads_over_auto_axes():
    def head_major(attend, q, k, v):
        def loss(*arrays):
            q, k, v = (x.swapaxes(1, 2) for x in arrays)
            return squares(attend, q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2))

        return jax.grad(loss, (0, 1, 2))(q, k, v)

    arrays = [x.swapaxes(1, 2) for x in heads(1, 32, 32, 2, 1, 16, dtype=F16)]
    function = jax.jit(functools.partial(head_major, ck.dot_product_attention))
    with jax.set_mesh(OnMesh("auto").mesh):
        got = function(*jax.device_put(arrays, P(None, None, ("x", "y"))))
    with ck.implementation("xla"):
        jax.tree.map(
            functools.partial(assert_close, roundings=8), got, in_float64(function, *arrays)
        )


@pytest.mark.emulator
@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"local_window_size": (20, 0)}], ids=str)
def test_dq_stays_accurate_when_the_keys_share_an_offset(way, options):
    on = OnMesh(way)
    shared = offsets.dq_of(functools.partial(on.attend, return_residual=True, **options))

    def run(*arrays):
        with jax.set_mesh(on.mesh):
            return shared(*arrays)

    plain = offsets.dq_of(functools.partial(offsets.plain, **options))
    offsets.check(run, plain, 32, kinds=["shared", "one key opposite", "two clusters"])
