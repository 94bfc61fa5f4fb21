"""What is particular to register tiles. Their cross product is in `test_matrix.py`."""

import functools
import re

import numpy as np
import pytest

import cubek_jax as ck
from support import (
    F16,
    F32,
    REGISTER,
    assert_close,
    compiled,
    forced,
    like,
    main_loop,
    normal,
    wide,
)

direct = functools.partial(forced, REGISTER, pipeline_depth=1)

DIRECT_CASES = [
    ("mk,kn->mn", (1003, 3), (3, 3), direct((4, 3, 3), (2, 1, 1), (32, 1, 1))),
    ("km,kn->mn", (1003, 3), (1003, 3), direct((3, 3, 2), (1, 1, 2), (1, 1, 64), splits=3)),
    ("bmk,bkn->bmn", (70, 5, 8), (70, 8, 12), direct((2, 4, 4), (1, 1, 1), (2, 2, 1))),
    ("abkm,bnk->abmn", (5, 2, 6, 4), (2, 7, 6), direct((2, 3, 1), (1, 1, 2), (2, 1, 2))),
    ("k,kn->n", (70,), (70, 264), direct((1, 8, 1), (1, 1, 4), (1, 32, 4))),
    ("smk,sk->m", (3, 9, 520), (3, 520), direct((1, 1, 8), (1, 2, 1), (1, 4, 32), splits=2)),
    ("k,k->", (1,), (1,), direct((1, 1, 1), (1, 1, 1), (1, 1, 1))),
]


@pytest.mark.parametrize(
    "how", [pytest.param(m, marks=getattr(pytest.mark, m)) for m in ("kernels", "compiles")]
)
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("subscripts", "a", "b", "strategy"), DIRECT_CASES)
def test_direct_tiles_with_ragged_edges(subscripts, a, b, strategy, dtype, how):
    a, b = normal(*a, dtype=dtype), normal(*b, dtype=dtype, seed=1)
    einsum = functools.partial(ck.einsum, subscripts, strategy=strategy)
    if how == "compiles":
        assert "UTMA" not in compiled(einsum, a, b).kernels[0].machine_code
    else:
        assert_close(einsum(a, b), np.einsum(subscripts, wide(a), wide(b)))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("tile", "partition", "stage", "fmas"),
    [
        ((4, 4, 4), (1, 1, 4), (16, 16, 1), 256),
        ((4, 8, 4), (1, 1, 4), (16, 16, 1), 512),
        ((4, 4, 8), (1, 1, 4), (16, 16, 1), 512),
        ((4, 4, 4), (3, 1, 4), (16, 16, 1), 768),
        ((4, 4, 4), (1, 1, 4), (8, 16, 1), 256),
    ],
)
def test_tile_partition_and_stage_shape_the_code(tile, partition, stage, fmas):
    strategy, x = forced(REGISTER, tile, partition, stage), like(1024, 1024, dtype=F32)
    (kernel,) = compiled(functools.partial(ck.matmul, strategy=strategy), x, x).kernels
    loop = main_loop(kernel.machine_code, "FFMA")
    releases = [at for at, line in enumerate(loop) if "SYNCS.ARRIVE" in line]
    assert sum("FFMA" in line for line in loop) == fmas * len(releases)
    # A slot is released only after a fence that follows its last load.
    assert re.search(r"FENCE\.VIEW\.ASYNC.*SYNCS\.ARRIVE", " ".join(loop).rpartition("LDS")[2])
    # Three warpgroups start with a third of the registers each, and two with what they ask for.
    assert kernel.registers == {256: 168, 128: 232}[stage[0] * stage[1]]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("mk,kn->mn", (10**6, 3), (3, 3)),
        ("km,kn->mn", (10**6, 3), (10**6, 3)),
        ("bmk,bkn->bmn", (70_000, 4, 4), (70_000, 4, 4)),
        ("mk,k->m", (8191, 8200), (8200,)),
    ],
)
def test_thin_matrices_are_read_in_place_128_bits_at_a_time(subscripts, a, b):
    a, b = like(*a, dtype=F32), like(*b, dtype=F32)
    report = compiled(functools.partial(ck.einsum, subscripts), a, b)
    loads = re.findall(r"\bLDG?\.E(\.128)?", report.kernels[0].machine_code)
    assert loads.count(".128") >= max(4, len(loads) - 1)
    assert report.temporary_bytes < a.size / 10


@pytest.mark.compiles
def test_misaligned_rows_get_no_wide_load():
    strategy = direct((1, 4, 4), (1, 1, 1), (4, 32, 1))
    a, b = like(64, 1025, dtype=F32), like(1025, 1025, dtype=F32)
    (kernel,) = compiled(functools.partial(ck.matmul, strategy=strategy), a, b).kernels
    assert not re.search(r"\bSTG?\.E\.(64|128)", kernel.machine_code)
    # Only every fourth row of the right operand is aligned, and the left one's row is not known.
    loads = re.findall(r"\bLDG?\.E(\.128)?", kernel.machine_code)
    assert loads.count(".128") < len(loads) / 10
