"""Attention's values and gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from ops.attention.oracle import Prefix, assert_right, blocks, heads
from support import BF16, F16, F32, assert_close, normal, wide

attend = ck.dot_product_attention


def ramp(queries, keys, dtype=F16):
    """Each output is the mean position of the keys that its query sees."""
    v = np.broadcast_to(np.arange(keys)[:, None, None], (1, keys, 1, 8)).astype(dtype)
    return np.zeros((1, queries, 1, 8), dtype), np.zeros_like(v), v


def gradients(function, *arrays):
    return jax.jit(jax.grad(lambda *x: function(*x).astype(F32).sum(), (0, 1, 2)))(*arrays)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "want"),
    [
        (192, 192, {"strategy": blocks(128, 128)}, 95.5),
        (2, 4, {"mask": np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)}, [0.5, 0]),
        (2, 5, {"is_causal": True}, [0, 0.5]),
        (2, 5, {"is_causal": True, "query_offset": 3}, [1.5, 2]),
        (4, 4, {"local_window_size": (0, 1)}, [0.5, 1.5, 2.5, 3]),
        (2, 4, {"key_value_seq_lengths": [2]}, 0.5),
        (3, 4, {"key_value_seq_lengths": [2], "query_seq_lengths": [2]}, [0.5, 0.5, 0]),
        (2, 4, {"bias": np.array([[0], [-np.inf]], F32)}, [1.5, 0]),
        (2, 3, {"bias": np.array([0, np.nan, 0], F32), "mask": np.array([1, 0, 1], bool)}, 1),
    ],
)
def test_ramps(either_way, queries, keys, options, want):
    got = attend(*ramp(queries, keys), **options)
    np.testing.assert_array_equal(got[0, :, 0].T, np.broadcast_to(want, (8, queries)))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_hidden_row_gives_no_gradient(either_way, dtype):
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)
    dq, dk, dv = gradients(functools.partial(attend, mask=mask), *ramp(2, 4, dtype))
    assert not dq.any()
    assert not dk.any()
    np.testing.assert_array_equal(dv[0, :, 0, 0], [0.5, 0.5, 0, 0])


def test_a_hidden_key_may_be_nan(either_way):
    q, k, v = ramp(1, 2)
    k[:, 1], v[:, 0] = np.nan, 1
    assert (attend(q, k, v, mask=np.array([True, False])) == 1).all()


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_caches_tail_may_hold_anything(either_way, dtype):
    q, k, v = ramp(3, 100, dtype)
    k[:, 70:] = v[:, 70:] = np.nan
    function = functools.partial(attend, key_value_seq_lengths=np.array([70]))
    np.testing.assert_allclose(function(q, k, v), 34.5, rtol=1e-6)
    assert all(np.isfinite(x).all() and not x[:, 70:].any() for x in gradients(function, q, k, v))


def test_a_visible_nan_spoils_only_its_own_row(either_way):
    q, k, v = ramp(2, 4)
    q[:, 0] = np.nan
    np.testing.assert_array_equal(attend(q, k, v)[0, :, 0, 0], [np.nan, 1.5])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("sizes", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_inputs(sizes, dtype):
    arrays = heads(*sizes, 2, 1, 8, dtype=dtype)
    out, lse = attend(*arrays, is_causal=True, return_residual=True)
    assert out.shape == arrays[0].shape
    assert not out.any()
    assert (lse == -np.inf).all()
    assert not any(x.any() for x in gradients(attend, *arrays))


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [1, 40, 72, 80, 96, 192, 256])
def test_head_dims(dim):
    assert_right(*heads(1, 130, 130, 1, 1, dim))


@pytest.mark.kernels
def test_a_bias_of_another_dtype_gets_its_own_gradient():
    bias = normal(1, 4, 128, 128, dtype=F32)
    assert_right(*heads(3, 128, 128, 4, 4, 32), bias)
    gradient = jax.eval_shape(
        jax.grad(lambda b: attend(*heads(8, 128, 128, 4, 4, 32), b).sum()), bias
    )
    assert (gradient.shape, gradient.dtype) == (bias.shape, F32)


@pytest.mark.parametrize("shape", [(2, 1, 1, 72), (1, 2, 70, 1), ()])
def test_a_bias_that_is_a_vector(either_way, shape):
    assert_right(*heads(2, 70, 72, 2, 1, 16), normal(*shape, dtype=F32), query_seq_lengths=[70, 9])


@pytest.mark.parametrize("fill", [-1e9, np.finfo(np.float32).min])
def test_a_row_that_a_finite_bias_covers_is_uniform_in_both_directions(either_way, fill):
    function = functools.partial(attend, bias=np.full((2, 4), fill, F32))
    assert (function(*ramp(2, 4)) == 1.5).all()
    np.testing.assert_allclose(gradients(function, *ramp(2, 4))[2], 0.5, rtol=1e-3)


@pytest.mark.parametrize("size", [2.0**8, 2.0**15])
@pytest.mark.parametrize("scale", [0.3, jnp.float32(-0.3)])
def test_huge_logits_neither_overflow_nor_skew_the_gradient(either_way, size, scale):
    """The products are exact, and each query has two equal favourites."""
    q, k, v = ramp(2, 130)
    q[:], k[:, [1, 129]] = size * np.sign(scale), size * 1.5
    function = functools.partial(attend, scale=scale)
    assert (function(q, k, v) == 65).all()
    np.testing.assert_allclose(gradients(function, q, k, v)[2][0, [0, 1, 129], 0, 0], [0, 1, 1])


@pytest.mark.kernels
@pytest.mark.parametrize(
    "strategy",
    [
        blocks(128, 64, pipeline_depth=1),
        blocks(128, 128, pipeline_depth=2),
        blocks(128, 64, pipeline_depth=3, splits=2),
        blocks(64, 256, splits=7),
    ],
)
def test_pipelines_wrap_under_every_kind_of_blueprint(strategy):
    q, k, v = heads(1, 136, 648, 1, 1, 32, 64)
    options = {"local_window_size": (500, 0), "query_offset": 512, "key_value_seq_lengths": [641]}
    assert_right(q, k, v, normal(136, 648), gradients=False, strategy=strategy, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "query_offset": 128},
        {"mask": ck.masks.Window(0, 3) & Prefix(999)},
        {"key_value_seq_lengths": [256]},
        {"mask": np.arange(512) < 256},
        {"segment_ids": (np.ones((1, 128), int), np.repeat([[1, 2, 3, 0]], [200, 56, 200, 56], 1))},
    ],
)
def test_hidden_blocks_are_never_read(options):
    """A masked NaN would reach the result through a matmul, so these must have been skipped."""
    q, k, v = heads(1, 128, 512, 1, 1, 16)
    k[:, 256:] = v[:, 256:] = np.nan
    assert_right(q, k, v, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_splits_the_filled_keys_and_packs_the_heads(queries):
    q, k, v = heads(2, queries, 2048, 4, 1, 64)
    lengths = np.array([700, 70])
    for example, length in enumerate(lengths):
        k[example, length:] = v[example, length:] = np.nan
    options = {"key_value_seq_lengths": lengths, "query_offset": lengths - queries}
    (plan,) = ck.explain(functools.partial(attend, is_causal=True, **options), q, k, v).plans
    assert plan.blueprint.splits > 1
    bias = normal(4, queries, 2048)
    assert_right(q, k, v, bias, gradients=False, is_causal=True, **options)


@dataclasses.dataclass(frozen=True)
class Table(ck.masks.Mask):
    def should_mask(self, row, col):
        return jnp.asarray([False, True, False])[(row + 2 * col) % 3]


@pytest.mark.parametrize("mask", [Table(), ~ck.masks.Window(2, 0)])
def test_mask_objects_count_rows_from_the_offset(either_way, mask):
    options = {"mask": mask, "query_offset": np.array([1, 5])}
    assert_right(*heads(2, 9, 20, 2, 1, 8), gradients=False, **options)


def draw(seed):
    """A call in which each option is present about one time in three."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    batch, key_heads, group = pick((1, 1, 1), (2, 1, 2), (1, 2, 1), (1, 1, 3))
    queries, keys = pick(1, 3, 40, 77, 130), pick(1, 5, 64, 100, 136, 300)
    dim, dtype = pick(8, 24, 64, 80, 128, 160), pick(BF16, F16)
    q, k, v = heads(
        batch, queries, keys, key_heads * group, key_heads, dim, pick(dim, 5, 200), dtype
    )

    def some_shape():
        return [pick(size, size, 1) for size in (batch, key_heads * group, queries, keys)]

    every = {
        "bias": normal(*some_shape(), dtype=pick(dtype, F32)),
        "mask": pick(random.random(some_shape()) < 0.7, ck.masks.Causal() | Prefix(9)),
        "is_causal": True,
        "local_window_size": tuple(map(int, random.integers(-2, 90, 2))),
        "query_offset": pick(keys - queries, random.integers(-20, keys + 1, batch)),
        "query_seq_lengths": random.integers(0, queries + 2, batch),
        "key_value_seq_lengths": random.integers(0, keys + 2, batch),
        "segment_ids": tuple(np.sort(random.integers(0, 3, (batch, n))) for n in (queries, keys)),
        "logits_soft_cap": pick(2.0, 30.0, 1000.0),
        "scale": pick(0.05, -0.1, 0.0, jnp.float32(0.1)),
        "strategy": ck.Inferred(ck.AttentionHints(splits=pick(2, 3))),
    }
    options = {name: value for name, value in every.items() if random.random() < 1 / 3}
    for example, length in enumerate(options.get("key_value_seq_lengths", ())):
        k[example, length:] = v[example, length:] = np.nan
    return (q * dtype(pick(1, 8))).astype(dtype), k, v, options


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_of_the_options(either_way, seed):
    *arrays, options = draw(seed)
    assert_right(*arrays, **options)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", [20, 22])
def test_random_mixtures_in_exact_f32(seed):
    *arrays, options = draw(seed)
    options |= {"strategy": None, "precision": "highest"}
    assert_right(*(x.astype(F32) * np.float32(1.001) for x in arrays), **options)


@pytest.mark.kernels
def test_register_tiles_serve_16_bits_too():
    hints = ck.AttentionHints().with_tile_matmul(ck.TileMatmulKind.REGISTER)
    arrays, options = heads(1, 8, 16, 2, 1, 8), {"strategy": ck.Inferred(hints)}
    plans = ck.explain(functools.partial(attend, **options), *arrays).plans
    assert {p.blueprint.tile_matmul for p in plans if p.op == "matmul"} == {hints.tile_matmul}
    assert_right(*arrays, gradients=False, **options)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_it_replaces_jaxs_function(either_way, batch):
    q, k, v = (
        normal(*batch, 64, 4, 64),
        normal(*batch, 64, 2, 64),
        normal(*batch, 64, 2, 64, seed=1),
    )
    bias, mask = normal(4, 64, 64), np.arange(64) < np.full((*batch, 1, 1, 1), 50)
    options = {"is_causal": True, "local_window_size": 30, "return_residual": True}
    out, lse = attend(q, k, v, bias, mask, **options)
    want = jax.nn.dot_product_attention(*(x.astype(F32) for x in (q, k, v, bias)), mask, **options)
    assert (out.dtype, lse.dtype) == (BF16, F32)
    assert_close(out, wide(want[0]), roundings=4)
    assert_close(lse, wide(want[1]))
