"""`ck.dot_product_attention`."""

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from cubek_jax import _compat
from cubek_jax._ops.attention import api_unfused
from cubek_jax._ops.attention.api_arguments import Arguments
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.attention.problem import OUT, PER_QUERY
from cubek_jax._plan.signature import Signature
from cubek_jax._plan.strategy import BlueprintStrategy
from cubek_jax._primitive.arguments import as_array
from cubek_jax._primitive.define import OPERATIONS, call
from cubek_jax.masks import Mask


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    logits_soft_cap: float | None = None,
    precision: lax.PrecisionLike = None,
    strategy: BlueprintStrategy | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, fused for bfloat16 and float16.

    Logits are scaled, capped, biased, then masked. A query that sees nothing gives zeros and zero
    gradients. Keys and values past `key_value_seq_lengths` may hold anything; other hidden
    queries, keys and values must be finite.

    Args:
        query: `[batch, queries, heads, dim]`. All three arrays may lack the batch.
        key: `[batch, keys, key heads, dim]`. Neighbouring query heads share a key head.
        value: As `key`, with any last dim. The kernels take dims up to 256.
        bias: Added to the logits. It broadcasts to `[batch, heads, queries, keys]`.
        mask: A boolean array that broadcasts likewise and keeps where it is True, or a
            `ck.masks.Mask`.
        scale: A scalar, which may be traced. The default is `dim ** -0.5`.
        is_causal: Whether a query sees only the keys up to its own position.
        query_seq_lengths: `[batch]` integers. Later queries see nothing.
        key_value_seq_lengths: `[batch]` integers. Later keys are hidden.
        local_window_size: How far a query sees to its `(left, right)`, or one int for both.
        return_residual: Whether to return the logsumexp too, `[batch, queries, heads]`. It is
            f32 and differentiable.
        query_offset: The position of the first query, for causality, the window and mask objects:
            an integer, or one for each example. `keys - queries` aligns their ends.
        segment_ids: `[batch, length]` integers, or a pair of them for the queries and the keys.
            A query sees only keys with its own id.
        logits_soft_cap: A constant `c`, which turns logits into `c * tanh(logits / c)`.
        precision: As in `ck.matmul`, for f32 inputs. They are not fused, and take memory for
            every logit.
        strategy: `ck.Forced` with an `AttentionBlueprint`, or `ck.Inferred` with `AttentionHints`.

    Returns:
        `[batch, queries, heads, value dim]`, or that and the logsumexp.
    """
    named = {"query": query, "key": key, "value": value}
    query, key, value = (as_array("dot_product_attention", *pair) for pair in named.items())
    arguments = Arguments()
    arguments.take_heads(query, key, value)
    arguments.take_scale(scale)
    arguments.take_offset(query_offset)
    arguments.narrow((None, 0 if is_causal else None))
    for take, argument in [
        (arguments.take_bias, bias),
        (arguments.take_mask, mask),
        (arguments.take_window, local_window_size),
        (arguments.take_query_lengths, query_seq_lengths),
        (arguments.take_key_lengths, key_value_seq_lengths),
        (arguments.take_segments, segment_ids),
        (arguments.take_soft_cap, logits_soft_cap),
    ]:
        if argument is not None:
            take(argument)
    out, lse = _attend(arguments, precision, strategy, with_lse=return_residual)
    out = out.reshape(*query.shape[:-1], value.shape[-1])
    if not return_residual:
        return out
    return out, lse.transpose([PER_QUERY.index(c) for c in OUT[:-1]]).reshape(query.shape[:-1])


def _attend(
    arguments: Arguments, precision: Any, strategy: object, *, with_lse: bool
) -> tuple[jax.Array, Any]:
    operation, arrays = OPERATIONS[attention_p], arguments.arrays
    strategy, dtype = operation.checked_strategy(strategy), arrays["query"].dtype
    _compat.resolve_precision(precision)
    params = {
        "signature": Signature(tuple(arguments.axes.values()), OUT, (PER_QUERY,) * 3),
        "roles": tuple(arrays),
        "out_dtype": dtype.name,
        "scale": arguments.scale,
        "soft_cap": arguments.soft_cap,
        "reach": arguments.reach,
        "mask": arguments.mask,
    }
    if api_unfused.serves(dtype, strategy):
        problem = operation.problem(list(arrays.values()), **params)
        return api_unfused.attend(
            problem, arrays, precision=precision, strategy=strategy, with_lse=with_lse
        )
    out, lse, *_ = call(attention_p, *arrays.values(), strategy=strategy, **params)
    return out, lse
