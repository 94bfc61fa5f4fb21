"""Score functions, dropout, tables, caches, f32 and tangents: no spills, and linear memory."""

import functools
import re

import jax
import pytest

import cubek_jax as ck
from cubek_jax._cli.cases.attention.shapes import Stripes
from ops.attention.test_score_mod import FUNCTIONS, bucket
from support import BF16, E4M3, F32, compiled, like, main_loop, with_gradients

pytestmark = pytest.mark.compiles
attend = ck.dot_product_attention
MIB = 2**20


def scoring(function):
    return lambda q, k, v, x: attend(q, k, v, score_mod=functools.partial(function, {"x": x}))


# By name: a function of the heads and one more array, and that array's shape.
STEPS = {
    "buckets": (scoring(FUNCTIONS["buckets"][0]), (32, 4)),
    "learned cap": (scoring(FUNCTIONS["learned cap"][0]), ()),
    "any index": (scoring(lambda w, s, b, h, q, kv: s + w["x"][bucket(q + kv)]), (32,)),
    "sinks, a traced window and dropout": (
        lambda q, k, v, x: attend(
            q,
            k,
            v,
            sinks=x,
            local_window_size=x[0].astype(int),
            dropout_rate=0.1,
            dropout_rng=jax.random.key(0),
        ),
        (4,),
    ),
    "stripes": (lambda q, k, v, _: attend(q, k, v, mask=Stripes(256)), ()),
    "f32": (lambda q, k, v, _: attend(q, k, v, is_causal=True, precision="highest"), ()),
    "recognised": (
        ck.with_kernels(lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True)),
        (),
    ),
}


def temporary_bytes(name, length):
    function, shape = STEPS[name]
    x = like(1, length, 4, 64, dtype=F32 if name == "f32" else BF16)
    return compiled(with_gradients(function), x, x, x, like(*shape, dtype=F32), x).temporary_bytes


@pytest.mark.parametrize("name", STEPS)
def test_a_long_step_fits_in_256_mib(name):
    assert temporary_bytes(name, 16384) < 256 * MIB


@pytest.mark.parametrize("name", ["buckets", "stripes"])
def test_ten_times_the_length_takes_ten_times_the_memory(name):
    """The results count too, as XLA keeps temporaries in their buffers."""
    results = 4 * 16384 * 4 * 64 * 2
    short, long = (temporary_bytes(name, 16384 * n) + results * n for n in (1, 10))
    assert long < 11 * short


@pytest.mark.parametrize("dim", [64, 128])
def test_a_tangent_is_one_kernel(dim):
    x = like(1, 16384, 256 // dim, dim)
    report = compiled(lambda *x: jax.jvp(attend, x[:3], x[3:]), *[x] * 6)
    always_run = report.hlo.partition("\nENTRY ")[2]  # A branch may run the tangent's again.
    assert always_run.count('custom_call_target="mosaic_gpu') == 2
    assert report.temporary_bytes < 64 * MIB


@pytest.mark.parametrize(("queries", "dtype"), [(1, BF16), (1, E4M3), (256, E4M3)])
def test_a_paged_cache_is_read_in_place(queries, dtype):
    def serve(q, k, v, table, lengths):
        options = {"key_value_seq_lengths": lengths, "query_offset": lengths - queries}
        return attend(q, k[1], v[1], page_table=table, is_causal=True, **options)

    q, cache = like(32, queries, 32, 128), like(2, 16384, 16, 8, 128, dtype=dtype)
    report = compiled(serve, q, cache, cache, like(32, 512, dtype="int32"), like(32, dtype="int32"))
    assert report.temporary_bytes < 8 * MIB
    assert "UTMALDG" in report.kernels[0].machine_code


def test_equal_layers_share_one_table_and_full_blocks_have_no_mask():
    x, layer = like(1, 8192, 4, 128), functools.partial(attend, mask=Stripes(256))
    report = compiled(lambda x: functools.reduce(lambda x, _: layer(x, x, x), range(3), x), x)
    assert len(re.findall(r" sort\(", report.hlo)) == 1
    loop = main_loop(report.kernels[0].machine_code)
    assert sum("FSEL" in line for line in loop) < 8


def test_a_term_along_the_diagonals_takes_half_a_load_an_element():
    function, shape = STEPS["buckets"]
    x = like(1, 4096, 4, 128)
    loop = main_loop(compiled(function, x, x, x, like(*shape, dtype=F32)).kernels[0].machine_code)
    exponentials, loads = (sum(name in line for line in loop) for name in ("MUFU.EX2", "LDS"))
    assert 0 < loads <= exponentials // 2 + 2
