import dataclasses

import pytest

import cubek_jax as ck
from support import forced_matmul, like

BLUEPRINT = forced_matmul(64).blueprint
HINTS = ck.MatmulHints(tile=(None, 64, None))


def test_constructors():
    assert ck.BlueprintStrategy.maybe_forced_default(BLUEPRINT) == ck.Forced(BLUEPRINT)
    assert ck.BlueprintStrategy.maybe_forced_default(None) == ck.Inferred()
    assert ck.BlueprintStrategy.maybe_forced_or(BLUEPRINT, HINTS) == ck.Forced(BLUEPRINT)
    assert ck.BlueprintStrategy.maybe_forced_or(None, HINTS) == ck.Inferred(HINTS)


def test_attributes_and_names():
    forced, inferred = ck.Forced(BLUEPRINT), ck.Inferred(HINTS)
    assert (forced.blueprint, forced.hints, str(forced)) == (BLUEPRINT, None, "_forced")
    assert (inferred.blueprint, inferred.hints, str(inferred)) == (None, HINTS, str(HINTS))
    assert str(HINTS) == "_tile_Ax64xA"
    assert str(ck.Inferred()) == ""
    assert isinstance(forced, ck.BlueprintStrategy)
    assert isinstance(inferred, ck.BlueprintStrategy)


def test_strategies_are_frozen_and_hashable():
    from_list = ck.Inferred(ck.MatmulHints(tile=[None, 64, None]))
    assert len({from_list, ck.Inferred(HINTS), ck.Forced(BLUEPRINT), forced_matmul(64)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        from_list.hints = None


def test_tiling_args_copies():
    assert isinstance(HINTS, ck.TilingArgs)
    assert not isinstance(ck.ReduceHints(), ck.TilingArgs)
    changed = HINTS.with_tile_matmul(ck.TileMatmulKind.WGMMA)
    assert (changed.tile_matmul, changed.tile) == (ck.TileMatmulKind.WGMMA, HINTS.tile)
    assert HINTS.tile_matmul is None


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: ck.MatmulHints(tile=(64, 64)), "tile"),
        (lambda: ck.MatmulHints(partition=(1, 0, 1)), "partition"),
        (lambda: ck.MatmulHints(stage=(1.0, 1, 1)), "stage"),
        (lambda: ck.MatmulHints(tile_matmul="wgmma"), "tile_matmul"),
        (lambda: ck.TilingScheme(tile=(64, None, 16), partition=(1,) * 3, stage=(1,) * 3), "tile"),
        (lambda: ck.MatmulBlueprint(tiling=(64, 64, 16)), "tiling"),
        (lambda: dataclasses.replace(BLUEPRINT, band=0), "band"),
        (lambda: dataclasses.replace(BLUEPRINT, cluster=2), "cluster"),
        (lambda: ck.ReduceHints(routine="warp"), "routine"),
        (lambda: ck.ReduceBlueprint(routine="unit", splits=-1), "splits"),
        (lambda: ck.ScaleAndMaskHints(loads=True), "loads"),
    ],
)
def test_malformed_fields_are_named(make, field):
    with pytest.raises(ck.InvalidBlueprintError, match=f"^{field}="):
        make()


def test_another_operations_strategy_is_refused():
    x = like(8, 8)
    with pytest.raises(ck.InvalidBlueprintError, match="ReduceBlueprint"):
        ck.explain(lambda x: ck.sum(x, strategy=ck.Forced(BLUEPRINT)), x)
    with pytest.raises(ck.InvalidBlueprintError, match="ScaleAndMaskHints"):
        ck.explain(lambda x: ck.scale_and_mask(x, 2.0, strategy=ck.Inferred(HINTS)), x)
    with pytest.raises(TypeError, match=r"ck\.Forced\(MatmulBlueprint"):
        ck.explain(lambda x: ck.matmul(x, x, strategy=BLUEPRINT), x)
