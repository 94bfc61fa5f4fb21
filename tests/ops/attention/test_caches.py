"""Paged and fp8 keys and values."""

import numpy as np
import pytest

import cubek_jax as ck
from ops.attention.oracle import blocks, heads
from ops.attention.written_out import assert_right, paged
from support import BF16, E4M3, E5M2, F16, F32

LENGTHS = np.array([290, 37, 0])


@pytest.mark.parametrize(
    ("queries", "page_size", "dtype", "stored"),
    [
        (1, 16, BF16, BF16),
        (136, 48, BF16, BF16),
        (4, 192, F16, E5M2),
        (136, 16, BF16, E4M3),
        (1, 12, BF16, BF16),
        (1, 16, F32, F32),
    ],
)
def test_a_paged_cache(queries, page_size, dtype, stored, either_way):
    q, k, v = heads(3, queries, 384, 4, 2, 64, dtype=dtype)
    k, v, table = paged(k.astype(stored), v.astype(stored), page_size, LENGTHS)
    options = {"is_causal": True, "query_offset": LENGTHS - queries, "derivatives": None}
    assert_right(q, k, v, page_table=table, key_value_seq_lengths=LENGTHS, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(("dim", "keys"), [(128, 333), (80, 72), (32, 5)])
def test_an_fp8_cache(dim, keys):
    q, k, v = heads(1, 2, keys, 4, 2, dim)
    assert_right(q, k.astype(E4M3), v.astype(E4M3), derivatives=None)


@pytest.mark.emulator
@pytest.mark.parametrize("stored", [BF16, E4M3])
def test_a_block_that_persists_reads_pages(stored):
    q, k, v = heads(3, 1, 384, 48, 48, 32)
    k, v, table = paged(k.astype(stored), v.astype(stored), 32, LENGTHS)
    options = {"strategy": blocks(64, 64, persistent=True), "derivatives": None}
    with ck.implementation("emulate"):
        assert_right(q, k, v, page_table=table, key_value_seq_lengths=LENGTHS, **options)


def test_wrong_pages_are_clamped_and_shared_ones_sum_their_gradients(either_way):
    (q, *_), (_, k, v) = heads(2, 8, 1, 2, 1, 16), heads(5, 1, 16, 2, 1, 16)
    table = np.array([[1, -7, 2], [1, 2**31 - 1, 0]], np.int32)
    assert_right(q, k, v, page_table=table)
    assert_right(q, k, v, page_table=table, derivatives=None)


@pytest.mark.parametrize(
    "table", [np.zeros((2, 3)), np.zeros(3, int), np.zeros((2, 3, 1), int), np.zeros((3, 3), int)]
)
def test_a_bad_table_is_named(table):
    with pytest.raises(ValueError, match="page_table"):
        ck.dot_product_attention(*heads(2, 1, 16, 2, 2, 16), page_table=table)


def test_fp8_needs_a_16_bit_query():
    q, k, v = heads(2, 1, 16, 2, 2, 16, dtype=F32)
    with pytest.raises(ValueError, match="16-bit query"):
        ck.dot_product_attention(q, k.astype(E4M3), v.astype(E4M3))
