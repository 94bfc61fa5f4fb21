"""Computes attention's forward-mode derivative in one pass over the keys. A dot marks a tangent.

for each block that is not hidden:
    S = Q K^T,  S. = Q. K^T + Q K.^T       and the tangents of the bias and the terms
    P = exp(S - L)
    A += (P * S.) V + P V.,  L. += rowsum(P * S.)
O. = A - L. O                              after the kernel, in `finishing.py`
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.online_softmax import TILE, lane_sums, no_lane_sums
from cubek_jax._kernels.common.registers import fill
from cubek_jax._ops.attention.fused.consumer import Consumer, Parts, Tiles, split, transposed
from cubek_jax._ops.attention.fused.scheduler import Block
from cubek_jax._ops.attention.fused.scores import ScoreTile, unless_saturated


def consume(consumer: Consumer) -> Index:
    """Computes one tile, and returns the count of steps so far."""
    geometry = consumer.geometry
    shape = geometry.accumulator_shape("d_out")
    zeros = {name: no_lane_sums(shape[0]) for name in geometry.spec.per_query}
    zeros["d_out"] = fill(shape, 0, jnp.float32, TILE)
    steps, totals = consumer.walk(functools.partial(_step, consumer), zeros)
    consumer.store_matrix("d_out", totals.pop("d_out"))
    for name, sums in totals.items():
        consumer.store_vector(name, lax.reduce_sum(sums, [1]))
    return steps


def _step(consumer: Consumer, block: Block, totals: Tiles) -> Tiles:
    problem, operands = consumer.geometry.problem, consumer.wait_for_operands(block)
    tile = ScoreTile(consumer, block)
    s, changes = _scores(tile, operands)
    consumer.release(["key"], block.step)
    s, slope = tile.modify(s)
    p = tile.weights(s)
    changes = [slope(x, "product") for x in changes]
    for name in (x.removeprefix("d_") for x in problem.per_logit if x.startswith("d_")):
        changes.append(slope(tile.read(f"d_{name}").astype(jnp.float32), name))
    if problem.may_shift_tangent:
        changes.append(-tile.read("delta"))
    weighted = functools.reduce(lax.add, changes) * p if changes else None
    weighted, weights = tile.mask((weighted, p if "d_value" in operands else None), 0)
    pairs, totals = [], dict(totals)
    if weighted is not None:
        totals["d_lse"] = lane_sums(totals["d_lse"], weighted)
        parts = split(unless_saturated(weighted, p), problem)
        # With the very weights that multiply V, what the values have in common cancels.
        as_multiplied = functools.reduce(lax.add, (x.astype(jnp.float32) for x in parts))
        totals["rounded_d_lse"] = lane_sums(totals["rounded_d_lse"], as_multiplied)
        pairs.append((list(map(tile.drop, parts)), operands["value"]))
    if weights is not None:
        pairs.append((split(tile.drop(weights), problem), operands["d_value"]))
    tile.release()
    release = functools.partial(consumer.release, ["value"], block.step)
    return totals | consumer.accumulate({"d_out": totals["d_out"]}, {"d_out": pairs}, release)


def _scores(tile: ScoreTile, operands: dict[str, Parts]) -> tuple[jax.Array, list[jax.Array]]:
    """Returns Q K^T, and the tangent of `scale * Q K^T` if that has one."""

    def product(*pairs: tuple[str, str]) -> list[jax.Array]:
        present = [(a, b) for a, b in pairs if a in operands and b in operands]
        factors = [(operands[a], transposed(operands[b])) for a, b in present]
        return [tile.consumer.product(factors)] if factors else []

    changes = [x * tile.scale for x in product(("d_query", "key"), ("query", "d_key"))]
    changes += product(("d_scaled_query", "key"))
    changes = [functools.reduce(lax.add, changes)] if changes else []
    return product(("query", "key"))[0], changes
