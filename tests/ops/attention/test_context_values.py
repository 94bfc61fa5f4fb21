"""Context parallelism gives the values and derivatives of the whole sequence."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._ops.attention.context import exchange, layout
from ops.attention.on_mesh import WAYS, OnMesh
from ops.attention.oracle import Prefix, heads
from ops.attention.written_out import assert_right
from support import BF16, F32, normal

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
