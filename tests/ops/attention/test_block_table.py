"""Every mask skips its hidden blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._cli.cases.attention.shapes import Stripes
from cubek_jax._ops.attention.fused import inputs
from cubek_jax._ops.attention.planning.geometry import Geometry
from cubek_jax._runtime.define import OPERATIONS
from ops.attention.oracle import Prefix, assert_right, dense_mask, heads
from support import F32, normal

LENGTH = 768
RUNS = [200, 30, 346, 100, 92]


def segments(*ids):
    return {"segment_ids": np.repeat(ids, RUNS)[None].astype(np.int32)}


MASKS = {
    "stripes": {"mask": Stripes(128)},
    "either": {"mask": ck.masks.Window(70, 0) | Prefix(130), "query_offset": np.int32(-90)},
    "inverse": {"mask": ~(ck.masks.Window(300, 300) & Prefix(600))},
    "dense": {"mask": np.tri(LENGTH, dtype=bool)},
    "keys with a hole": {"mask": np.repeat([True, True, False, False, True], RUNS)},
    "queries": {"mask": np.repeat([True, True, False, False, True], RUNS)[:, None]},
    "sorted": segments(1, 2, 3, 4, 0),
    "far apart": segments(0, 128, 256, 384, -1),
    "unsorted": segments(7, 2, 7, -3, 2),
    "causal stripes": {"mask": Stripes(128), "is_causal": True},
}


def tables(options):
    """For each kernel of a training step, its geometry and the table that it would get."""
    x = jnp.asarray(normal(1, LENGTH, 1, 16))

    def loss(*qkv):
        return ck.dot_product_attention(*qkv, **options).sum(dtype=F32)

    jaxpr, found = jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(x, x, x), []
    calls = [each for each in jaxpr.eqns if each.primitive in OPERATIONS]
    for call in calls:
        operands = jax.extend.core.jaxpr_as_fun(jaxpr.replace(outvars=call.invars))(x, x, x)
        problem = OPERATIONS[call.primitive].problem(operands, **call.params)
        geometry = Geometry(problem, H100, ck.AttentionBlueprint(block_queries=128, block_keys=64))
        lay_out = jax.jit(functools.partial(inputs.laid_out, geometry))
        given = dict(zip(problem.roles, operands, strict=True))
        found.append((geometry, np.asarray(lay_out(given, given)["blocks"])))
    assert len(found) == 3
    return found


@pytest.mark.sampled
@pytest.mark.parametrize("name", MASKS)
def test_a_table_lists_exactly_the_blocks_that_are_seen_and_the_full_ones_first(name):
    keep = dense_mask((1, 1, LENGTH, LENGTH), **MASKS[name])[0, 0].reshape(
        -1, 128, LENGTH // 64, 64
    )
    for geometry, table in tables(MASKS[name]):
        seen, full = (
            x.T if geometry.spec.holds_keys else x for x in (keep.any((1, 3)), keep.all((1, 3)))
        )
        for tile, (count, full_count, *numbers) in enumerate(table):
            assert sorted(numbers[:count]) == list(np.flatnonzero(seen[tile]))
            assert numbers[:full_count] == list(np.flatnonzero(full[tile]))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["stripes", "dense", "unsorted"])
def test_values_and_gradients(name):
    options = MASKS[name] | {"is_causal": name == "unsorted"}
    assert_right(*heads(1, LENGTH, LENGTH, 1, 1, 16), **options)


@pytest.mark.kernels
def test_a_hidden_block_is_never_read():
    q, k, v = heads(1, 64, 1024, 1, 1, 16)
    keep = np.arange(1024) // 256 % 2 == 0
    spoiled = (np.where(keep[:, None, None], x, np.nan).astype(x.dtype) for x in (k, v))
    attend = functools.partial(ck.dot_product_attention, mask=np.tile(keep, (64, 1)))
    np.testing.assert_array_equal(attend(q, *spoiled), attend(q, k, v))


@pytest.mark.kernels
def test_a_bias_has_its_gradient_under_a_table():
    bias = normal(264, 264, dtype=F32)
    assert_right(*heads(2, 264, 264, 1, 1, 16), bias, mask=Stripes(64))
