"""Matmul, its bias and its activation in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._ops.matmul.problem import MatmulProblem
from cubek_jax._runtime.arguments import accumulator_dtype, broadcast

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


def reference(problem: MatmulProblem, a: jax.Array, b: jax.Array, *bias: jax.Array) -> jax.Array:
    lhs, rhs, out = problem.product.arrays
    batch = [c for c in out if c in lhs and c in rhs]
    contracted = [c for c in lhs if c not in out]
    dtype = jnp.dtype(problem.out_dtype)
    if bias or problem.activation:
        dtype = accumulator_dtype(dtype)
    elif a.dtype != b.dtype:  # JAX would round both to the result's dtype first.
        dtype = holding_dtype(a.dtype, b.dtype, dtype)
    result = lax.dot_general(
        a,
        b,
        (
            ([lhs.index(c) for c in contracted], [rhs.index(c) for c in contracted]),
            ([lhs.index(c) for c in batch], [rhs.index(c) for c in batch]),
        ),
        precision=problem.precision,
        preferred_element_type=dtype,
    )
    axes = [*batch, *(c for c in lhs if c not in rhs), *(c for c in rhs if c not in lhs)]
    return finish(problem, result.transpose([axes.index(c) for c in out]), *bias)


def finish(problem: MatmulProblem, product: jax.Array, *bias: jax.Array) -> jax.Array:
    """Adds the bias to a product that has not been rounded, activates, and rounds."""
    signature, shape = problem.signature, problem.result.shape
    total = broadcast(product, problem.product.output, signature.output, shape)
    for x, axes in zip(bias, signature.inputs[2:], strict=True):
        total += broadcast(x.astype(total.dtype), axes, signature.output, shape)
    return ACTIVATIONS[problem.activation](total).astype(problem.out_dtype)


def holding_dtype(*dtypes: Any) -> Any:
    """JAX's promotion, extended to the floats and integers that are too narrow to take part."""

    def promotable(dtype: Any) -> Any:
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
            return jnp.bfloat16
        is_sub_byte = jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8
        return jnp.int8 if is_sub_byte else dtype

    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*map(promotable, dtypes))
