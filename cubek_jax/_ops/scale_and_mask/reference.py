"""This module computes `scale_and_mask` in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._expr import masks
from cubek_jax._ops.scale_and_mask.problem import ScaleAndMaskProblem
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast_operands


def reference(problem: ScaleAndMaskProblem, *operands: jax.Array) -> jax.Array:
    out, shape, dtype = problem.signature.output, problem.result.shape, jnp.dtype(problem.out_dtype)
    x, scale, *keep = broadcast_operands(problem, operands, out)
    wide = accumulator_dtype(dtype)
    scaled = x.astype(wide) * scale.astype(wide)
    if problem.mask:
        keep = [masks.visible(problem.mask, shape, map(out.index, problem.mask_axes))]
    if keep:
        scaled = lax.select(keep[0], scaled, lax.full_like(scaled, float.fromhex(problem.fill)))
    return scaled.astype(dtype)
