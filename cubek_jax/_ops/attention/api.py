"""`ck.dot_product_attention`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from cubek_jax._compat.tracing import resolve_precision
from cubek_jax._core import BlueprintStrategy, Signature
from cubek_jax._ops.attention import arguments, unfused
from cubek_jax._ops.attention.arguments import Operand
from cubek_jax._ops.attention.masking import Masking
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.attention.problem import OUT, PER_QUERY, ROLES
from cubek_jax._runtime.arguments import as_array
from cubek_jax._runtime.define import OPERATIONS, call
from cubek_jax._runtime.dispatch import jitted
from cubek_jax.masks import Mask


def _is_constant(name: str, number: Any) -> bool:
    """These make simpler kernels."""
    return name == "scale" or (name == "query_offset" and number == 0)


@functools.partial(jitted, is_constant=_is_constant)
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
    return attend(
        query,
        key,
        value,
        bias=bias,
        scale=scale,
        soft_cap=logits_soft_cap,
        return_residual=return_residual,
        precision=precision,
        strategy=strategy,
        mask=mask,
        is_causal=is_causal,
        local_window_size=local_window_size,
        query_offset=query_offset,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        segment_ids=segment_ids,
    )


def attend(
    *heads: ArrayLike,
    bias: ArrayLike | None,
    precision: lax.PrecisionLike,
    scale: Any = None,
    soft_cap: float | None = None,
    return_residual: bool = False,
    strategy: BlueprintStrategy | None = None,
    adjust_weights: Callable[[jax.Array], jax.Array] | None = None,
    **hiding: Any,
) -> Any:
    """`hiding` goes to `Masking.parse`. `adjust_weights` forbids fusing."""
    named = zip(("query", "key", "value"), heads, strict=True)
    query, key, value = (as_array(arguments.FUNCTION, *pair) for pair in named)
    operands, sizes = arguments.parse_heads(query, key, value)
    if isinstance(scale := arguments.parse_scale(scale, query), Operand):
        operands["scale"], scale = scale, None
    if bias is not None:
        operands["bias"] = arguments.parse_bias(bias, query.dtype, sizes)
    masking = Masking.parse(sizes, **hiding)
    operands |= masking.operands
    roles = tuple(role for role in ROLES if role in operands)
    arrays, axes = zip(*map(operands.__getitem__, roles), strict=True)
    parameters: dict[str, Any] = dict(
        signature=Signature(axes, OUT, (PER_QUERY,) * 3),
        roles=roles,
        out_dtype=query.dtype.name,
        scale=scale,
        soft_cap=None if soft_cap is None else arguments.parse_soft_cap(soft_cap),
        window=masking.window,
        mask=masking.program,
    )
    strategy = OPERATIONS[attention_p].checked_strategy(strategy)
    resolve_precision(precision)
    if adjust_weights or unfused.serves(query.dtype, strategy):
        problem = OPERATIONS[attention_p].problem(arrays, **parameters)
        given = dict(zip(roles, arrays, strict=True))
        out, lse = unfused.attend(
            problem, given, precision, strategy, adjust_weights, with_lse=return_residual
        )
    else:
        out, lse, *_ = call(attention_p, *arrays, strategy=strategy, **parameters)
    out = out.reshape(*query.shape[:-1], value.shape[-1])
    if not return_residual:
        return out
    return out, lse.transpose([PER_QUERY.index(c) for c in OUT[:-1]]).reshape(query.shape[:-1])
