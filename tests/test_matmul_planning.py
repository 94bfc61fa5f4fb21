import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._ops.matmul import selector
from support import F32, forced_matmul, like, only_plan


def plan(m, n, k, strategy=None, dtype="bfloat16", **options):
    matmul = functools.partial(ck.matmul, strategy=strategy, **options)
    return only_plan(matmul, like(m, k, dtype=dtype), like(k, n, dtype=dtype), device="h100")


@pytest.mark.parametrize("size", [4096, 8192])
def test_large_squares_get_the_tuned_recipe(size):
    expected = forced_matmul(256, stage=(2, 1, 1), pipeline_depth=4, cluster=(2, 1), band=8)
    assert plan(size, size, size).blueprint == expected.blueprint


def test_no_multicast_for_one_wave_or_a_batch():
    assert plan(2048, 2048, 2048).blueprint.cluster == (1, 1)
    batched = like(64, 1024, 1024)
    assert only_plan(ck.matmul, batched, batched).blueprint.cluster == (1, 1)


def test_the_tile_comes_from_find_instruction_size(monkeypatch):
    monkeypatch.setattr(selector, "find_instruction_size", lambda *_, **__: ck.TileSize(64, 80, 16))
    assert plan(1001, 1002, 1003).blueprint.tiling.tile == (64, 80, 16)


def test_padding_is_in_the_estimate():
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
        (forced_matmul(64, tile_matmul=ck.TileMatmulKind.REGISTER), "tile_matmul=.*REGISTER"),
        (ck.Inferred(ck.MatmulHints(tile=(32, None, None))), r"tile=\(32, "),
        (ck.Inferred(ck.MatmulHints(tile=(None, 256, None), partition=(2, None, None))), "192"),
        (ck.Inferred(ck.MatmulHints(partition=(None, None, 64))), "232448"),
        (ck.Inferred(ck.MatmulHints(tile_matmul=ck.TileMatmulKind.REGISTER)), "REGISTER"),
    ],
)
@pytest.mark.parametrize("name", ["auto", "xla", "kernel"])
def test_illegal_wishes_are_refused_while_tracing(strategy, message, name):
    with ck.implementation(name), pytest.raises(ck.InvalidBlueprintError, match=message):
        jax.eval_shape(
            functools.partial(ck.matmul, strategy=strategy), like(512, 512), like(512, 512)
        )


def test_a_forced_blueprint_never_falls_back():
    with pytest.raises(ck.InvalidBlueprintError, match="float32"):
        plan(64, 64, 64, forced_matmul(64), F32)


def test_an_empty_input_does_not_excuse_an_illegal_blueprint():
    assert plan(0, 64, 64, forced_matmul(64)).blueprint is None
    with pytest.raises(ck.InvalidBlueprintError, match="tile"):
        plan(0, 64, 64, forced_matmul(7))


def test_gradients_infer_their_own_blueprints():
    strategy = forced_matmul(16)
    loss = lambda a, b: ck.matmul(a, b, strategy=strategy).astype(F32).sum()  # noqa: E731
    plans = ck.explain(jax.grad(loss, (0, 1)), like(512, 512), like(512, 512), device="h100").plans
    assert [each.reason for each in plans] == ["forced", "inferred", "inferred"]


def test_precision_is_honoured_or_left_to_xla():
    assert plan(64, 64, 64, precision="highest").blueprint
    assert plan(64, 64, 64, precision="BF16_BF16_F32").blueprint
    assert "BF16_BF16_F32" in plan(64, 64, 64, precision="F32_F32_F32").reason
    assert plan(64, 64, 64, precision="F32_F32_F32").blueprint is None


def test_default_precision_reaches_xla_and_its_gradients():
    x = jnp.ones((4, 4))
    with jax.default_matmul_precision("highest"):
        _, pullback = jax.vjp(ck.matmul, x, x)
    with ck.implementation("xla"):
        assert jax.jit(pullback).lower(x).as_text().count("precision = [HIGHEST, HIGHEST]") == 2


def test_random_hints_are_obeyed_or_truly_unsatisfiable():
    random = np.random.default_rng(0)
    pick = lambda *values: values[random.integers(len(values))]  # noqa: E731
    outcomes = set()
    for _ in range(150):
        size = [pick(1, 5, 64, 77, 197, 768, 4096, 50257) for _ in range(3)]
        wishes = dict(
            tile=(None, pick(None, None, 16, 40, 80, 256), pick(None, 16)),
            partition=(
                pick(None, None, 1, 2, 6),
                pick(None, None, 1, 3),
                pick(None, None, 1, 3, 12),
            ),
            stage=(pick(None, None, 1, 2), pick(None, None, 1, 2), None),
        )
        try:
            inferred = plan(*size, ck.Inferred(ck.MatmulHints(**wishes)))
        except ck.InvalidBlueprintError:
            outcomes.add("refused")
            smallest = {name: [n or 1 for n in wish] for name, wish in wishes.items()}
            tile_n = wishes["tile"][1] or 16
            with pytest.raises(ck.InvalidBlueprintError):
                plan(
                    *size,
                    forced_matmul(
                        tile_n, smallest["partition"], smallest["stage"], pipeline_depth=2
                    ),
                )
            continue
        outcomes.add("obeyed")
        for name, axis in itertools.product(wishes, range(3)):
            assert wishes[name][axis] in (None, getattr(inferred.blueprint.tiling, name)[axis])
        forced = plan(*size, ck.Forced(inferred.blueprint))
        assert forced.estimated_seconds == inferred.estimated_seconds
    assert outcomes == {"obeyed", "refused"}
