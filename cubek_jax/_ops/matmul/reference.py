"""This module computes a matmul and its epilogue in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast


def reference(problem: MatmulProblem, a: jax.Array, b: jax.Array, *others: jax.Array) -> jax.Array:
    lhs, rhs, out = problem.product.arrays
    a, b = as_given(problem, 0, a), as_given(problem, 1, b)
    batch = [c for c in out if c in lhs and c in rhs]
    contracted = [c for c in lhs if c not in out]
    result = lax.dot_general(
        a,
        b,
        (
            ([lhs.index(c) for c in contracted], [rhs.index(c) for c in contracted]),
            ([lhs.index(c) for c in batch], [rhs.index(c) for c in batch]),
        ),
        precision=problem.precision,
        preferred_element_type=product_dtype(problem),
    )
    axes = [*batch, *(c for c in lhs if c not in rhs), *(c for c in rhs if c not in lhs)]
    return apply_epilogue(problem, result.transpose([axes.index(c) for c in out]), *others)


def product_dtype(problem: MatmulProblem) -> Any:
    dtype = jnp.dtype(problem.out_dtype)
    if problem.epilogue != Epilogue():
        return accumulator_dtype(dtype)
    a, b = map(jnp.dtype, problem.casts or (x.dtype for x in problem.operands[:2]))
    # Given two dtypes, JAX would round both to the result's first.
    return dtype if a == b else holding_dtype(a, b, dtype)


def as_given(problem: MatmulProblem, number: int, x: jax.Array) -> jax.Array:
    """Applies to A or B the slice and the cast that were fused into the call."""
    x = x[part.box] if (part := problem.slice_of(number)) else x
    return x.astype(problem.casts[number]) if problem.casts else x


def apply_epilogue(problem: MatmulProblem, product: jax.Array, *others: jax.Array) -> Any:
    """Applies the epilogue to an unrounded product, and rounds to the result's dtype."""
    epilogue = problem.epilogue
    if jnp.issubdtype(problem.out_dtype, jnp.floating) and product.dtype.kind in "iu":
        product = product.astype(jnp.float32)
    arrays = product, *others
    sizes = problem.sizes | dict(zip(problem.product.output, product.shape, strict=True))
    out = problem.signature.output
    product, *operands = (
        broadcast(x.astype(product.dtype), axes, out, tuple(sizes[c] for c in out))
        for x, axes in zip(arrays, (problem.product.output, *problem.epilogue_axes), strict=True)
    )
    results = epilogue.plain(epilogue.added(product, *operands), *operands)
    return jax.tree.map(lambda x: x.astype(problem.out_dtype), results)


def holding_dtype(*dtypes: Any) -> Any:
    """Promotes as JAX does, but also accepts 8-bit floats and integers under 8 bits."""

    def promotable(dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
            return jnp.bfloat16
        is_sub_byte = jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8
        return jnp.int8 if is_sub_byte else dtype

    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(promotable, dtypes))
