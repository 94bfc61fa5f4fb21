"""Policies for `jax.checkpoint` (remat) that can save the results of cubek_jax operations.

JAX's own policies recompute them all. Pass one of these as `policy=`, or combine it with another
through `jax.checkpoint_policies.save_from_both_policies`.
"""

from typing import Any

import jax

from cubek_jax._ops.attention.derivatives import key_offsets
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.gated_linear.primitive import gated_linear_p
from cubek_jax._ops.matmul.quantised.primitive import quantised_p
from cubek_jax._runtime.define import OPERATIONS

__all__ = ["attention_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable"]

_is_centre = jax.checkpoint_policies.save_only_these_names(key_offsets.SAVED_NAME)


def attention_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves fused attention's output and residuals, so that its forward kernel runs once."""
    return primitive is attention_p or _is_centre(primitive, *avals, **params)


def dots_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves our matmuls, `linear` and attention, and what JAX's `dots_saveable` does."""
    is_ours = attention_saveable(primitive, *avals, **params) or _is_dot(primitive)
    return is_ours or jax.checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves the results of JAX's matmuls and ours, if their operands share no batch axis."""
    if _is_dot(primitive):
        signature = params["signature"]
        return not set(signature.output).intersection(*signature.inputs[:2])
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)


def _is_dot(primitive: Any) -> bool:
    is_ours = primitive in OPERATIONS and OPERATIONS[primitive].is_dot
    return is_ours or primitive in (gated_linear_p, quantised_p)
