"""This module computes a matmul on one shard."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul import reference
from cubek_jax._runtime.frontend.arguments import accumulator_dtype
from cubek_jax._runtime.sharding.shard import Shard


def per_shard(shard: Shard[Any], a: jax.Array, b: jax.Array, *others: jax.Array) -> jax.Array:
    """If the contracted axis is sharded, the products are summed before epilogue and rounding."""
    problem = shard.problem
    if not (axes := shard.mesh_axes_lacking(problem.signature.output)):
        return shard.run(a, b, *others)
    wide = accumulator_dtype(problem.out_dtype)
    wide = wide if jnp.issubdtype(wide, jnp.floating) else jnp.dtype(jnp.int32)
    partial = shard.run(a, b, signature=problem.product, out_dtype=wide.name, epilogue=Epilogue())
    for letter, own in shard.scatter.items():
        at = problem.product.output.index(letter)
        partial = lax.psum_scatter(partial, own, scatter_dimension=at, tiled=True)
        axes = tuple(axis for axis in axes if axis not in own)
    return reference.apply_epilogue(problem, lax.psum(partial, axes), *others)
