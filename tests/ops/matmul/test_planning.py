import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import cubek_jax as ck
from cubek_jax._backends.sm90.matmul import candidates as wgmma
from support import F32, REGISTER, WGMMA, forced, forced_matmul, like, only_plan


def plan(m, n, k, strategy=None, dtype="bfloat16", **options):
    matmul = functools.partial(ck.matmul, strategy=strategy, **options)
    return only_plan(matmul, like(m, k, dtype=dtype), like(k, n, dtype=dtype), device="h100")


@pytest.fixture
def even_if_padded():
    with ck.implementation("kernel"):
        yield


@pytest.mark.parametrize("size", [4096, 8192])
def test_large_squares_get_the_tuned_recipe(size):
    expected = forced_matmul(256, stage=(2, 1, 1), pipeline_depth=4, cluster=(2, 1), band=8)
    assert plan(size, size, size).blueprint == expected.blueprint


@pytest.mark.parametrize("m", [128, 192, 256, 384, 512])
def test_one_wave_that_would_wait_for_l2_gets_a_cluster(m):
    chosen = plan(m, 4096, 4096)
    alone = plan(m, 4096, 4096, ck.Forced(dataclasses.replace(chosen.blueprint, cluster=(1, 1))))
    assert chosen.estimated_seconds * 1.2 < alone.estimated_seconds


def test_no_multicast_for_any_other_single_wave_or_a_batch():
    assert plan(512, 512, 512).blueprint.cluster == (1, 1)
    assert plan(8, 4096, 4096).blueprint.cluster == (1, 1)
    assert plan(2048, 2048, 2048).blueprint.cluster == (1, 1)
    batched = like(64, 1024, 1024)
    assert only_plan(ck.matmul, batched, batched).blueprint.cluster == (1, 1)


def test_the_tile_comes_from_find_instruction_size(monkeypatch, even_if_padded):
    monkeypatch.setattr(wgmma, "find_instruction_size", lambda *_, **__: ck.TileSize(64, 80, 16))
    assert plan(1001, 1002, 1003).blueprint.tiling.tile == (64, 80, 16)


def test_padding_is_in_the_estimate(even_if_padded):
    assert plan(4096, 4096, 4095).estimated_seconds > plan(4096, 4096, 4096).estimated_seconds * 1.1


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (forced_matmul(264), r"tile=\(64, 264, 16\).*up to 256"),
        (forced_matmul(24), r"tile=\(64, 24, 16\).*multiple of 16"),
        (forced_matmul(256, (2, 1, 4)), r"partition=\(2, 1, 4\).*256 accumulator.*192"),
        (forced_matmul(64, stage=(2, 2, 1)), r"stage=\(2, 2, 1\).*at most 2"),
        (forced_matmul(64, stage=(1, 1, 2)), r"stage=\(1, 1, 2\)"),
        (forced_matmul(64, pipeline_depth=1), "pipeline_depth=1.*from 2 to 32"),
        (forced_matmul(256, stage=(2, 1, 1), pipeline_depth=5), "depth=5.*279552.*232448"),
        (forced_matmul(64, cluster=(2, 2)), r"cluster=\(2, 2\)"),
        (forced_matmul(64, splits=9), "splits=9.*only 8 steps"),
        (forced(REGISTER, (64, 64, 16), (1, 1, 1), (8, 16, 1)), r"tile=\(64, 64, 16\).*up to 16"),
        (forced(REGISTER, (8, 8, 8), (2, 2, 1), (8, 16, 1)), "256 accumulator.*128"),
        (forced(REGISTER, (8, 8, 8), (2, 1, 8), (8, 16, 1)), "8192 FMAs.*4096"),
        (forced(REGISTER, (4, 4, 4), (1, 1, 4), (8, 8, 1)), r"stage=\(8, 8, 1\).*128 or 256"),
        (forced(REGISTER, (4, 4, 4), (1, 1, 4), (1, 128, 1)), "4x512x16.*256"),
        (forced(REGISTER, (4, 1, 4), (1, 1, 4), (32, 4, 1)), "128x4x16.*16 bytes"),
        (forced(REGISTER, (4, 4, 4), (1, 1, 4), (8, 16, 1), cluster=(2, 1)), "cluster"),
        (forced(REGISTER, (8, 8, 8), (2, 1, 4), (16, 16, 1), pipeline_depth=9), "232448"),
        (forced(REGISTER, (4, 4, 4), (1, 1, 1), (3, 1, 1), pipeline_depth=1), "divide 128"),
        (forced(REGISTER, (8, 1, 1), (1, 1, 1), (128, 1, 1), pipeline_depth=1), "512x512x512"),
        (ck.Inferred(ck.MatmulHints(splits=600)), "splits=600"),
        (ck.Inferred(ck.MatmulHints(tile=(32, None, None))), r"tile=\(32, "),
        (ck.Inferred(ck.MatmulHints(tile=(None, 256, None), partition=(2, None, None))), "192"),
        (ck.Inferred(ck.MatmulHints(tile_matmul=WGMMA, partition=(None, None, 64))), "232448"),
        (ck.Inferred(ck.MatmulHints(tile=(8, 8, 8), partition=(4, 1, 1))), "256 accumulator"),
    ],
)
@pytest.mark.parametrize("name", ["auto", "xla", "kernel"])
def test_illegal_wishes_are_refused_while_tracing(strategy, message, name):
    with ck.implementation(name), pytest.raises(ck.InvalidBlueprintError, match=message):
        jax.eval_shape(
            functools.partial(ck.matmul, strategy=strategy), like(512, 512), like(512, 512)
        )


def test_a_forced_blueprint_never_falls_back():
    with pytest.raises(ck.InvalidBlueprintError, match="complex64"):
        plan(64, 64, 64, forced_matmul(64), "complex64")
    with pytest.raises(ck.InvalidBlueprintError, match=r"float32 is \(64, n, 8\)"):
        plan(64, 64, 64, forced_matmul(64), F32)


def test_the_kind_follows_from_a_hinted_tile():
    for tile, kind in ((4, 4, 4), REGISTER), ((None, 16, None), WGMMA):
        assert (
            plan(512, 512, 512, ck.Inferred(ck.MatmulHints(tile=tile))).blueprint.tile_matmul
            is kind
        )


def test_a_hint_keeps_the_contracted_axis_whole():
    assert plan(128, 128, 2**16).blueprint.splits > 1
    assert plan(128, 128, 2**16, ck.Inferred(ck.MatmulHints(splits=1))).blueprint.splits == 1


def test_an_empty_input_does_not_excuse_an_illegal_blueprint():
    assert plan(0, 64, 64, forced_matmul(64)).blueprint is None
    with pytest.raises(ck.InvalidBlueprintError, match="tile"):
        plan(0, 64, 64, forced_matmul(7))


def test_gradients_infer_their_own_blueprints():
    strategy = forced_matmul(16)
    loss = lambda a, b: ck.matmul(a, b, strategy=strategy).astype(F32).sum()  # noqa: E731
    plans = ck.explain(jax.grad(loss, (0, 1)), like(512, 512), like(512, 512), device="h100").plans
    assert [each.reason for each in plans] == ["forced", "inferred", "inferred"]


def test_default_precision_reaches_xla_and_its_gradients():
    x = jnp.ones((4, 4))
    with jax.default_matmul_precision("highest"):
        _, pullback = jax.vjp(ck.matmul, x, x)
    with ck.implementation("xla"):
        assert jax.jit(pullback).lower(x).as_text().count("precision = [HIGHEST, HIGHEST]") == 2
