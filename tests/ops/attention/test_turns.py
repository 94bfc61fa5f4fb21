"""The order in which tiles of keys add to dQ, from the kernel's own scheduler run on a CPU."""

import collections
import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import H100
from cubek_jax._backends.sm90.attention import dq_limits
from cubek_jax._ops.attention.derivatives import one_pass
from cubek_jax._ops.attention.fused import block_table
from cubek_jax._ops.attention.fused.scheduler import Scheduler
from cubek_jax._ops.attention.planning.geometry import Geometry
from support import like, with_gradients


@pytest.fixture(autouse=True)
def one_kernel(monkeypatch):
    monkeypatch.setattr(one_pass, "is_better", lambda *_: True)


def geometry_of(function, q, k):
    plan = ck.explain(with_gradients(function), q, k, k, q).plans[-1]
    return Geometry(plan.problem, H100, plan.blueprint)


@functools.partial(jax.jit, static_argnums=0)
def _walks(geometry, operands):
    if geometry.has_table:
        operands = operands | {"blocks": block_table.table(geometry, operands)}
    scheduler = Scheduler(geometry=geometry, operands=operands)
    most = geometry.tiles("t") * geometry.extent(geometry.repeated)

    def note(block, steps):
        matrix = 0
        for axis in geometry.stack:
            matrix = matrix * geometry.extent(axis) + block.work.position[axis]
        return steps.at[block.step].set(jnp.array([matrix, block.number, scheduler.turn(block)]))

    def walk(ticket):
        state = jnp.int32(0), jnp.zeros((most, 3), jnp.int32)
        return scheduler.for_each_block(scheduler.locate(ticket), note, state)

    return jax.lax.map(walk, jnp.arange(geometry.work_tiles))


def walks(geometry, **operands):
    """For each ticket, the (matrix, block, turn) of each step."""
    counts, steps = jax.device_get(_walks(geometry, operands))
    return [own[:count].tolist() for count, own in zip(counts, steps, strict=True)]


def replayed(tiles, *, waits):
    """The steps until the last SM is done, if each takes one unit of time."""
    free, added = [0] * H100.sm_count, {}
    for steps in tiles:
        now = heapq.heappop(free)
        for matrix, block, turn in steps:
            before = added[matrix, block, turn - 1] if turn and waits else 0
            now = added[matrix, block, turn] = max(now + 1, before)
        heapq.heappush(free, now)
    return max(free)


def slowdown(tiles):
    return replayed(tiles, waits=True) / replayed(tiles, waits=False)


def documents(batch, length, mean):
    starts = np.random.default_rng(0).random((batch, length)) < 1 / mean
    return starts.cumsum(-1).astype(np.int32)


@pytest.mark.parametrize(
    ("heads", "window", "is_packed"),
    [(8, None, False), (32, None, False), (64, None, False), (32, 1024, False), (32, None, True)],
)
def test_turns_cost_little_time(heads, window, is_packed):
    ids = documents(2, 4096, 1000) if is_packed else None
    options = {"is_causal": True, "local_window_size": window, "segment_ids": ids}
    attend = functools.partial(ck.dot_product_attention, **options)
    geometry = geometry_of(attend, like(2, 4096, heads, 128), like(2, 4096, 8, 128))
    operands = {"query_segments": ids, "key_segments": ids} if is_packed else {}
    assert slowdown(walks(geometry, **operands)) <= 1.05
    assert dq_limits.slowdown(geometry) == 1


def test_the_estimate_knows_the_wait_where_matrices_that_share_keys_have_their_own_masks():
    def attend(q, k, v):
        def one(q, offset):
            return ck.dot_product_attention(q, k, v, is_causal=True, query_offset=offset)

        return jax.vmap(one)(q, jnp.zeros(4, jnp.int32))

    geometry = geometry_of(attend, like(4, 2, 4096, 8, 128), like(2, 4096, 8, 128))
    tiles = walks(geometry, offset=np.zeros(4, np.int32))
    assert dq_limits.slowdown(geometry) == pytest.approx(slowdown(tiles), rel=0.2)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_blocks_turns_count_up_from_zero_under_any_band(is_packed):
    """A gap would hang the GPU, and a repeat would lose a sum. Unvisited blocks must be zeroed."""
    batch, random = 64, np.random.default_rng(0)
    operands = {"offset": random.integers(-700, 700, batch, np.int32)}
    operands |= {
        f"{x}_lengths": random.integers(-9, 999, batch, np.int32) for x in ("query", "key")
    }
    ids = random.integers(0, 3, (batch, 9), np.int32).repeat(128, 1)
    if is_packed:
        operands |= {"query_segments": ids[:, 50:754], "key_segments": ids[:, 9:905]}

    def attend(q, k, v):
        return ck.dot_product_attention(
            *(q, k, v),
            local_window_size=(jnp.int32(0) + 0, jnp.int32(0) + 0),
            query_offset=operands["offset"],
            query_seq_lengths=operands["query_lengths"],
            key_value_seq_lengths=operands["key_lengths"],
            segment_ids=(ids[:, :700], ids[:, :890]) if is_packed else None,
        )

    geometry = geometry_of(attend, like(batch, 700, 1, 128), like(batch, 890, 1, 128))
    assert geometry.problem.has("left")
    for left, right in [(0, 0), (300, 20), (-5, 1), (-100, 30), (-200, 400), (2**30, -130)]:
        given = operands | {"left": np.int32(left), "right": np.int32(right)}
        turns = collections.defaultdict(list)
        for steps in walks(geometry, **given):
            for matrix, block, turn in steps:
                turns[matrix, block].append(turn)
        assert all(x == list(range(len(x))) for x in turns.values())
        visited = block_table.visited(geometry, jax.tree.map(jnp.asarray, given))
        assert set(turns) == set(map(tuple, np.argwhere(visited).tolist()))
