"""This module reduces one shard, and combines the results if a reduced axis is sharded."""

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._core import Signature
from cubek_jax._ops.reduce.definitions import REDUCTIONS
from cubek_jax._ops.reduce.problem import POSITIONS, ReduceProblem
from cubek_jax._runtime.sharding.shard import Shard, from_every_shard


def per_shard(shard: Shard[ReduceProblem], *operands: jax.Array) -> jax.Array:
    problem, name = shard.problem, shard.problem.reduction
    if not (axes := shard.mesh_axes_lacking(problem.signature.output)):
        return shard.run(*operands)
    if name in POSITIONS:
        return _position(shard, *operands)
    reduction, wide = REDUCTIONS[name], problem.partial_dtypes[0]
    if name in ("sum", "mean"):
        total = lax.psum(shard.run(*operands, reduction="sum", out_dtype=wide), axes)
        total = reduction.finish(total, problem.count * lax.axis_size(axes))
    else:
        # An extreme is exact in its own dtype, whose limits stand for "everything is masked".
        own = wide if name in ("prod", "logsumexp") else problem.out_dtype
        parts = from_every_shard(shard.run(*operands, out_dtype=own).astype(wide), axes)
        total = reduction.plain(parts, (0,))
    return total.astype(problem.out_dtype)


def _position(shard: Shard[ReduceProblem], x: jax.Array) -> jax.Array:
    problem = shard.problem
    (letter,) = set(problem.axes) - set(problem.kept)
    at, wide = problem.axes.index(letter), problem.partial_dtypes[0]
    index = shard.run(x, signature=Signature((problem.axes,), problem.kept), out_dtype="int32")
    value = jnp.take_along_axis(x, jnp.expand_dims(index, at), at).squeeze(at).astype(wide)
    # The value travels as its bits, so that one exchange carries it and its index.
    pair = jnp.stack([value.view(jnp.int32), index + shard.start(letter)])
    values, indices = from_every_shard(pair, shard.mesh_axes(letter)).swapaxes(0, 1)
    winner = REDUCTIONS[problem.reduction].plain(values.view(wide), (0,))
    result = jnp.take_along_axis(indices, winner[None], 0)[0].astype(problem.out_dtype)
    return result.transpose([problem.kept.index(c) for c in problem.signature.output])
