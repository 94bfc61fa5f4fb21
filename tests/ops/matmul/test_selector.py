"""The selector on real models' shapes, and on random problems and hints."""

import functools
import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.matmul.shapes import MODEL_SHAPES
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from support import REGISTER, WGMMA, assert_stores_are_clipped, compiled, forced, like, only_plan

TABLE = Path(__file__).with_name("plans.txt")
each_shape = pytest.mark.parametrize("shape", MODEL_SHAPES, ids=lambda shape: shape.name)


def geometry_for(function, *args):
    with ck.implementation("kernel"):  # "auto" leaves a padded call to XLA.
        plan = only_plan(function, *args, device="h100")
    return Geometry(plan.problem, H100, plan.blueprint)


def model_geometry(shape):
    return geometry_for(shape.through(ck.einsum), *shape.inputs)


def test_the_table_of_blueprints_is_current(request):
    lines = ["# What the selector picks for an H100. `--update-plans` rewrites this file."]
    for shape in MODEL_SHAPES:
        geometry = model_geometry(shape)
        lines += ["", f"{shape.name}: {geometry.problem}", f"    {geometry.blueprint}"]
    table = "\n".join(lines) + "\n"
    if request.config.getoption("--update-plans"):
        TABLE.write_text(table)
    assert TABLE.read_text() == table


@each_shape
def test_a_model_shape_fills_the_device(shape):
    geometry = model_geometry(shape)
    tiles, _ = geometry.backend.occupancy
    if geometry.blueprint.pipeline_depth == 1:
        assert math.prod(geometry.backend.threads.lanes + geometry.backend.threads.warps) == 128
    # Under a GFLOP, more blocks would only read the same operands more often.
    is_brief = shape.flops < 1e9 and not shape.is_memory_bound
    assert tiles >= (0.5 if is_brief else 0.7) * H100.sm_count


@pytest.mark.compiles
@each_shape
@pytest.mark.slow
def test_a_model_shape_compiles_and_if_aligned_needs_only_its_partial_sums(shape):
    geometry, report = model_geometry(shape), compiled(shape.through(ck.einsum), *shape.inputs)
    assert len(report.kernels) == 1
    if shape.dtype == "bfloat16" and not {197, 50257} & {*shape.a, *shape.b}:
        splits = geometry.blueprint.splits
        partials = 4 * splits * math.prod(geometry.problem.result.shape) if splits > 1 else 0
        assert report.temporary_bytes <= partials * 1.1


def random_call(random):
    def pick(*values):
        return values[random.integers(len(values))]

    sizes = {c: pick(1, 3, 8, 64, 77, 197, 768, 4096, 50257) for c in "mnk"} | {"b": pick(2, 70)}
    lhs, rhs = pick("mk", "km", "bmk", "mbk", "kbm"), pick("kn", "nk", "bkn", "nbk")
    out = pick("bmn", "mbn", "bnm", "mnb") if "b" in lhs + rhs else pick("mn", "nm")
    dtype, out_dtype = pick(
        *((name, None) for name in ("bfloat16", "float16", "float32", "int32", "uint8")),
        ("bfloat16", "float32"),
        ("int8", "int32"),
        ("float8_e4m3fn", "bfloat16"),
    )
    often_open = functools.partial(pick, None, None, None, None)
    hints = ck.MatmulHints(
        tile_matmul=pick(None, None, WGMMA, REGISTER),
        tile=pick(None, (often_open(2, 64), often_open(1, 8, 16, 40, 256), often_open(4, 16))),
        partition=pick(None, (often_open(1, 2, 6), often_open(1, 3), often_open(1, 3, 12))),
        stage=pick(None, (often_open(1, 2, 16), often_open(1, 2, 32), often_open(1, 4))),
        splits=often_open(1, 5),
    )
    einsum = functools.partial(
        ck.einsum,
        f"{lhs},{rhs}->{out}",
        precision=pick(None, "highest"),
        preferred_element_type=out_dtype,
    )
    return einsum, hints, [like(*map(sizes.get, axes), dtype=dtype) for axes in (lhs, rhs)]


def geometry_under(strategy, einsum, args):
    try:
        return geometry_for(functools.partial(einsum, strategy=strategy), *args)
    except ck.InvalidBlueprintError:
        return None


def smallest_blueprints(hints, itemsize):
    """For each kernel, what obeys the hints and asks for the least."""
    for kind, tile, depth in (WGMMA, (64, 16, 32 // itemsize), 2), (REGISTER, (1, 1, 1), 1):
        levels = zip(
            (hints.tile, hints.partition, hints.stage), (tile, (1, 1, 1), (1, 1, 1)), strict=True
        )
        sizes = [
            [a or b for a, b in zip(wish or least, least, strict=True)] for wish, least in levels
        ]
        if hints.tile_matmul in (None, kind):
            yield forced(kind, *sizes, pipeline_depth=depth, splits=hints.splits or 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_random_hints_are_obeyed_or_truly_unsatisfiable(seed):
    random, outcomes = np.random.default_rng(seed), set()
    for _ in range(100):
        einsum, hints, args = random_call(random)
        assert geometry_under(None, einsum, args)
        inferred = geometry_under(ck.Inferred(hints), einsum, args)
        outcomes.add(inferred and type(inferred.backend))
        if not inferred:
            for strategy in smallest_blueprints(hints, args[0].dtype.itemsize):
                assert not geometry_under(strategy, einsum, args)
            continue
        blueprint = inferred.blueprint
        assert hints.tile_matmul in (None, blueprint.tile_matmul)
        assert hints.splits in (None, blueprint.splits)
        for name, axis in itertools.product(("tile", "partition", "stage"), range(3)):
            wish = getattr(hints, name)
            assert not wish or wish[axis] in (None, getattr(blueprint.tiling, name)[axis])
        hinted, again = (
            only_plan(functools.partial(einsum, strategy=strategy), *args, device="h100")
            for strategy in (ck.Inferred(hints), ck.Forced(blueprint))
        )
        assert (again.blueprint, again.estimated_seconds) == (blueprint, hinted.estimated_seconds)
    assert len(outcomes) == 4  # Each kernel, and a refusal.


@pytest.mark.compiles
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_random_plans_compile_within_our_shared_memory_figure(seed):
    random, geometry = np.random.default_rng([1, seed]), None
    while not geometry:
        einsum, hints, args = random_call(random)
        geometry = geometry_under(ck.Inferred(hints), einsum, args)
    hinted = functools.partial(einsum, strategy=ck.Inferred(hints))
    (kernel,) = ck.testing.compile_for(hinted, *args).kernels
    assert_stores_are_clipped(hinted, *args, machine_code=kernel.machine_code)
    assert kernel.shared_memory_bytes <= geometry.shared_memory_bytes(
        geometry.blueprint.pipeline_depth
    )
