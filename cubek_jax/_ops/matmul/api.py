"""`ck.matmul`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from cubek_jax import _compat
from cubek_jax._ops.matmul.primitive import matmul_p
from cubek_jax._plan.signature import Signature, letters
from cubek_jax._plan.strategy import BlueprintStrategy
from cubek_jax._primitive.arguments import as_array, conform, drop_broadcast_axes, result_of
from cubek_jax._primitive.define import call


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    strategy: BlueprintStrategy | None = None,
) -> jax.Array:
    """`jnp.matmul`: vectors, batches, broadcasting and type promotion included.

    The kernel serves bfloat16 and float16, and accumulates in f32. It reads broadcast operands,
    and the transposed operands of a gradient, in place. `matmul(x, w.T)` does make a copy, because
    XLA transposes `w` first. Neither operand is padded when both have a multiple of 8 rows and
    of 16 columns.

    Args:
        a: The left operand.
        b: The right operand.
        precision: As in `jnp.matmul`. The kernel satisfies every `lax.Precision`.
        preferred_element_type: The result's dtype. The gradient of an f32 result is a matmul with
            an f32 operand, which has no kernel.
        strategy: `ck.Forced` with a `MatmulBlueprint`, or `ck.Inferred` with `MatmulHints`.
    """
    a, b = as_array("matmul", "a", a), as_array("matmul", "b", b)
    precision = _compat.resolve_precision(precision)
    result = result_of(
        jnp.matmul, a, {"b": b}, precision=precision, preferred_element_type=preferred_element_type
    )
    m, n = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    batch_shape = result.shape[: result.ndim - len(m + n)]
    batch = letters(len(batch_shape), avoid="mnk")
    dtype = a.dtype if a.dtype == b.dtype else jnp.result_type(a, b, result)
    a, lhs = drop_broadcast_axes(a, batch + m + "k", batch_shape + a.shape[-2:])
    b, rhs = drop_broadcast_axes(b, batch + "k" + n, batch_shape + b.shape[-2:])
    product = call(
        matmul_p,
        a.astype(dtype),
        b.astype(dtype),
        signature=Signature((lhs, rhs), batch + m + n),
        out_dtype=result.dtype,
        strategy=strategy,
        precision=precision,
    )
    return conform(product, result)
