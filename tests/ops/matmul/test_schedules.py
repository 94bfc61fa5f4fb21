"""Ping-pong, and the kernels that convert and store in place of XLA's copies."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._runtime import implementation
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    WGMMA,
    assert_close,
    compiled,
    emulated_on,
    forced,
    in_float64,
    like,
    normal,
    only_plan,
    wide,
    xla_copies,
)


def blueprint(n, partition, stage=(1, 1, 1), *, itemsize=2, **fields):
    return forced(WGMMA, (64, n, 32 // itemsize), partition, stage, **fields)


def on_three_sms(function, *operands):
    device = dataclasses.replace(H100, sm_count=3)
    with implementation.restored(dataclasses.replace(implementation.current(), device=device)):
        return jax.jit(function)(*operands)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "fields", [{"pipeline_depth": 3}, {"pipeline_depth": 2, "cluster": (2, 1)}, {"splits": 2}]
)
def test_ping_pong(fields):
    a, b, bias = normal(392, 320), normal(320, 136), normal(136)
    strategy = blueprint(64, (1, 1, 4), ping_pong=True, **fields)
    got = on_three_sms(functools.partial(ck.linear, strategy=strategy), a, b, bias)
    assert_close(got, wide(a) @ wide(b) + wide(bias))


@pytest.mark.emulator
@pytest.mark.parametrize("ping_pong", [False, True])
def test_a_residual_is_fetched_for_tile_after_tile(ping_pong):
    a, b, residual = normal(264, 128), normal(128, 392), normal(264, 392)
    strategy = blueprint(
        192, (1, 1, 4), (2 - ping_pong, 1, 1), ping_pong=ping_pong, pipeline_depth=2
    )

    def function(a, b, residual):
        return ck.matmul(a, b, strategy=strategy) + residual

    with ck.implementation("emulate"):
        assert len(only_plan(function, a, b, residual).problem.operands) == 3
        assert_close(on_three_sms(function, a, b, residual), wide(a) @ wide(b) + wide(residual))


def values(shape, dtype, seed):
    """Of few enough bits that every route multiplies them exactly."""
    x = normal(*shape, dtype=F32, seed=seed)
    return (x * 30).astype(dtype) if dtype == jnp.int8 else x.astype(E4M3).astype(dtype)


CONVERSIONS = [  # The dtypes as stored, the one that is multiplied, and the subscripts.
    (BF16, jnp.int8, BF16, "mk,kn->mn"),
    (BF16, jnp.int8, BF16, "mk,nk->mn"),
    (F16, jnp.int8, F16, "km,kn->mn"),
    (BF16, F32, BF16, "mk,kn->mn"),
    (F32, BF16, BF16, "km,nk->mn"),
    (BF16, E4M3, BF16, "mk,kn->mn"),
    (E5M2, F16, F16, "mk,nk->mn"),
    (F32, F32, F32, "mk,kn->mn"),
    (F32, F32, F32, "km,kn->mn"),
    (F32, BF16, F32, "mk,kn->mn"),
    (E4M3, E4M3, E4M3, "mk,kn->mn"),
    (jnp.int8, jnp.int8, jnp.int8, "km,kn->mn"),
]


@pytest.mark.kernels
@pytest.mark.parametrize(("a", "b", "dtype", "subscripts"), CONVERSIONS)
def test_operands_are_converted_on_chip(a, b, dtype, subscripts):
    sizes, itemsize = {"m": 96, "n": 160, "k": 384}, jnp.dtype(dtype).itemsize
    shapes = [[sizes[c] for c in axes] for axes in subscripts[:5].split(",")]
    operands = [values(*each) for each in zip(shapes, (a, b), (0, 1), strict=True)]
    stage = (1, 2, 1) if itemsize == 2 else (1, 1, 1)
    strategy = blueprint(64, (1, 1, 4), stage, itemsize=itemsize, in_place=True, pipeline_depth=2)

    def function(a, b):
        out = jnp.int32 if dtype == jnp.int8 else F32
        cast = a.astype(dtype), b.astype(dtype)
        return ck.einsum(subscripts, *cast, preferred_element_type=out, strategy=strategy)

    stored = only_plan(function, *operands).problem.operands
    assert [x.dtype for x in stored] == [x.dtype.name for x in operands]
    got, want = on_three_sms(function, *operands), np.einsum(subscripts, *map(wide, operands))
    assert_close(got.astype(F32), want)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("n", "dtype", "ping_pong"), [(131, BF16, True), (70, F32, False), (5, F16, False)]
)
def test_rows_of_any_length_are_stored_in_place(n, dtype, ping_pong):
    a, b = normal(2, 133, 64), normal(n, 64)
    strategy = blueprint(64, (1, 1, 4), in_place=True, ping_pong=ping_pong)
    function = functools.partial(
        ck.einsum, "bmk,nk->bmn", preferred_element_type=dtype, strategy=strategy
    )
    with ck.implementation("emulate"):
        assert_close(on_three_sms(function, a, b), wide(a) @ wide(b).T)
    assert not xla_copies(compiled(function, a, b))


@pytest.mark.emulator
@pytest.mark.parametrize(("subscripts", "in_place"), [("mk,nk->mn", True), ("km,kn->mn", False)])
def test_a_conversion_or_a_copy_rounds_to_tf32(subscripts, in_place):
    a = np.full((64, 64), 1 + 0.75 * 2.0**-10, np.float32)
    a[0, 0] = np.array(0x7FFFFFFF, np.int32).view(np.float32)  # Adding to its bits would give -0.
    strategy = blueprint(64, (1, 1, 4), itemsize=4, in_place=in_place)
    with ck.implementation("emulate"):
        got = np.asarray(ck.einsum(subscripts, a, a, strategy=strategy))
    assert np.isnan(got[0]).all()
    np.testing.assert_allclose(got[1:, 1:], 64 * (1 + 2.0**-10) ** 2, rtol=1e-6)


def test_the_selector_converts_on_chip_only_where_memory_is_the_limit():
    def in_place(rows):
        return only_plan(ck.matmul, like(rows, 4096, dtype=F32), like(4096, 14336, dtype=F32))

    assert in_place(64).blueprint.in_place
    assert not in_place(8192).blueprint.in_place


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (blueprint(64, (1, 1, 4), (2, 1, 1), ping_pong=True), r"stage=\(2, 1, 1\): with ping_pong"),
        (blueprint(64, (1, 1, 4), ping_pong=True, pipeline_depth=17), "from 2 to 16"),
        (blueprint(32, (1, 1, 4), itemsize=4, in_place=True), "in_place=True: a worker converts"),
    ],
)
def test_limits(strategy, message):
    x = like(256, 256, dtype=F32 if strategy.blueprint.in_place else BF16)
    with pytest.raises(ck.InvalidBlueprintError, match=message):
        jax.eval_shape(functools.partial(ck.matmul, strategy=strategy), x, x)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("m", "stage", "sms", "fields"),
    [
        (392, (1, 1, 1), 6, {"ping_pong": True}),
        (520, (2, 1, 1), 4, {}),
        (392, (1, 2, 1), 6, {"cluster": (2, 1)}),
        (200, (1, 1, 1), 7, {"splits": 2}),
    ],
)
def test_the_last_wave_is_shared_out_and_summed_in_a_fixed_order(m, stage, sms, fields):
    a, b, bias = normal(m, 448), normal(448, 56), normal(56)
    strategy = blueprint(64, (1, 1, 4), stage, tail_splits=3, **fields)
    function = functools.partial(ck.linear, preferred_element_type=F32, strategy=strategy)
    plan, device = only_plan(function, a, b, bias), H100.with_sms(sms)
    assert Geometry(plan.problem, device, plan.blueprint).tail_parts > 1
    first, *others = (emulated_on(device, function, a, b, bias, seed=x) for x in range(3))
    assert_close(first, wide(a) @ wide(b) + wide(bias))
    assert all((x == first).all() for x in others)


def test_the_selector_shares_out_only_a_long_last_wave_that_is_mostly_empty():
    def tail_splits(m, k):
        return only_plan(ck.matmul, like(m, k), like(k, 4096)).blueprint.tail_splits

    assert tail_splits(1152, 14336) > 1
    assert tail_splits(1152, 64) == tail_splits(4096, 4096) == 1


@pytest.mark.emulator
def test_ragged_rows_under_a_block_that_is_too_tall_for_one_copy():
    a, b = normal(8, 64), normal(389, 64)
    strategy = blueprint(192, (1, 1, 4), (1, 2, 1), pipeline_depth=2)
    with ck.implementation("emulate"):
        got = ck.einsum("mk,nk->mn", a, b, strategy=strategy)
    assert_close(got, wide(a) @ wide(b).T)


@pytest.mark.emulator
@pytest.mark.parametrize("splits", [1, 2])
def test_a_single_wave_of_clusters_with_an_idle_block_and_a_gated_epilogue(splits):
    """Three blocks of rows leave half a cluster idle. The sigmoid narrows the subtiles."""
    strategy = ck.Inferred(
        ck.MatmulHints(tile_matmul=WGMMA, tile=(64, 64, 16), stage=(1, 1, 1), splits=splits)
    )

    def gated(matmul, a, b, up):
        return jax.nn.silu(matmul(a, b)) * up

    ours = functools.partial(gated, functools.partial(ck.matmul, strategy=strategy))
    arrays = normal(184, 2048), (normal(2048, 192) / 32).astype(BF16), normal(184, 192)
    assert only_plan(ours, *arrays).blueprint.cluster == (2, 1)
    want = in_float64(functools.partial(gated, jnp.matmul), *arrays)
    assert_close(jax.jit(ours)(*arrays), want, roundings=2)
