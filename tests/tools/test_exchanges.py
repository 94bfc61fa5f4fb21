"""`bench --compile-only` counts the bytes that a device sends, and holds a case to its limits."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

from cubek_jax._arch import H100
from cubek_jax._cli.cases.case import OURS, XLA, BenchCase, Sharded
from cubek_jax._cli.timed import counts, meshes
from cubek_jax._cli.timed.exchanges import bytes_sent, exchanges
from support import like

pytestmark = pytest.mark.compiles
SHARD = 1024 * 1024 * 2


def case_of(ours, theirs=None, **limits):
    mapped = {
        name: [jax.shard_map(function, in_specs=P("x"), out_specs=P("x"), check_vma=False)]
        for name, function in {OURS: ours, XLA: theirs or ours}.items()
    }
    sharded, explicit = (
        Sharded({"y": 2, "x": 4}, [P("x")], **limits),
        jax.sharding.AxisType.Explicit,
    )
    return BenchCase("case", (like(4096, 1024),), mapped, axis_type=explicit, sharded=sharded)


def summed(x):
    return lax.psum(x, "x")


def looped(function, times):
    return lambda x: lax.fori_loop(0, times, lambda _, x: jnp.sin(function(x)), x)


def ragged(x):
    sizes = jnp.full(4, 256)
    return lax.ragged_all_to_all(x, -x, sizes, sizes, sizes, sizes, axis_name="x")


SHARDS_SENT = {
    "nothing": (jnp.sin, 0),
    "all-reduce": (summed, 1.5),
    "all-reduce of two": (lambda x: lax.psum(x, "y"), 1),
    "all-reduce of eight": (lambda x: lax.psum(x, ("x", "y")), 1.75),
    "merged all-reduces": (lambda x: jnp.multiply(*summed((x, jnp.sin(x)))), 3),
    "gather": (lambda x: lax.all_gather(x, "x"), 3),
    "reduce-scatter": (lambda x: lax.psum_scatter(x, "x", tiled=True), 0.75),
    "all-to-all": (lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True), 0.75),
    "ragged all-to-all": (ragged, 0.75),
    "permute": (lambda x: lax.ppermute(x, "x", [(0, 1), (1, 2)]), 1),
    "nested loops": (looped(looped(summed, 5), 3), 22.5),
    "the dearer branch": (
        lambda x: lax.cond(x[0, 0] > 0, lambda y: lax.psum(y, "y"), summed, x),
        1.5,
    ),
}


@pytest.mark.parametrize("name", SHARDS_SENT)
def test_the_bytes_sent(name):
    function, shards = SHARDS_SENT[name]
    assert bytes_sent(meshes.compiled(case_of(function), OURS, H100).as_text()) == shards * SHARD


def test_a_loop_of_unknown_length_counts_once_and_says_so():
    case = case_of(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, summed, x))
    (found,) = exchanges(meshes.compiled(case, OURS, H100).as_text())
    assert found == ("all-reduce", ("bf16[1024,1024]",), 1.5 * SHARD, 1, True)
    assert "in one turn" in counts.count(case, H100)


def test_a_case_fails_if_it_sends_or_holds_too_much():
    def holds(x):
        return lax.optimization_barrier(jnp.tile(jnp.sin(x), (8, 1)))[:1024] + 1

    assert "sends 9 MiB" in counts.count(case_of(looped(summed, 3)), H100)
    with pytest.raises(RuntimeError, match="we send 12 MiB, and XLA 9 MiB"):
        counts.count(case_of(looped(summed, 4), looped(summed, 3)), H100)
    with pytest.raises(RuntimeError, match="we hold 16 MiB, and XLA 0 bytes"):
        counts.count(case_of(holds, jnp.sin, most_temporaries=0.7), H100)
    with pytest.raises(RuntimeError, match="we hold 16 MiB, and the limit is 8 MiB"):
        counts.count(case_of(holds, most_temporary_bytes=2**23), H100)
