"""`ragged_dot` whose rows and groups share a mesh axis moves rows, and never matrices."""

import jax
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.case import OURS, BenchCase, Sharded
from cubek_jax._cli.timed import meshes
from cubek_jax._cli.timed.exchanges import bytes_sent
from ops.ragged_dot.test_values import arrays, both
from support import assert_close, in_float64, like, with_gradients

AXIS_TYPES = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
SPECS = P(), P("x"), P("x"), P("x")


def step(sizes, *arrays):
    return with_gradients(lambda a, b: ck.ragged_dot(a, b, sizes))(*arrays)


@pytest.mark.emulator
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_values_and_gradients(axis_type):
    sizes, given = np.int32([0, 0, 37, 1, 0, 9, 0, 11]), arrays(64, 16, 24, 8)
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), ck.implementation("emulate"):
        got = jax.device_get(jax.jit(step)(*map(jax.device_put, (sizes, *given), SPECS)))
    for pair in zip(*map(jax.tree.leaves, (got, in_float64(both(sizes)[1], *given))), strict=True):
        assert_close(*pair)


@pytest.mark.compiles
@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_only_rows_are_sent(axis_type):
    inputs = like(64, dtype="int32"), like(8192, 2048), like(64, 2048, 1024), like(8192, 1024)
    sharded = Sharded({"x": 8}, SPECS, (P("x"), (P("x"), P("x"))))
    case = BenchCase("", inputs, {OURS: [step]}, axis_type=axis_type, sharded=sharded)
    # Each side's rows are gathered, and scattered as a result or as a gradient.
    rows = 2 * (inputs[1].size + inputs[3].size) * 2 * 7 / 8
    assert bytes_sent(meshes.compiled(case, OURS, H100).as_text()) == pytest.approx(rows, 0.001)
