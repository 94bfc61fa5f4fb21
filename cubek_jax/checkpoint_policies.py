"""Policies for `jax.checkpoint` (remat) that can save the results of cubek_jax operations.

JAX's own policies recompute them all. Pass one of these as `policy=`, or combine it with another
through `jax.checkpoint_policies.save_from_both_policies`.
"""

from typing import Any

import jax

from cubek_jax._ops.attention.derivatives import key_offsets
from cubek_jax._ops.attention.primitive import attention_p
from cubek_jax._ops.mixture_of_experts.calls import Call
from cubek_jax._runtime.define import OPERATIONS

__all__ = ["attention_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable"]

_is_centre = jax.checkpoint_policies.save_only_these_names(key_offsets.SAVED_NAME)


def attention_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves fused attention's output and residuals, so that its forward kernel runs once."""
    return primitive is attention_p or _is_centre(primitive, *avals, **params)


def dots_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves what JAX's `dots_saveable` does, and each of our operations that holds a matmul.

    Those are the matmuls, `gated_linear`, `ragged_dot`, `mixture_of_experts`, attention and
    cross-entropy. The last two save their results and a few numbers for each row, and never their
    logits.
    """
    is_ours = attention_saveable(primitive, *avals, **params) or _is_dot(primitive, params)
    return is_ours or jax.checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: Any, *avals: Any, **params: Any) -> bool:
    """Saves what `dots_saveable` does, but not attention, nor a matmul with a batch axis."""
    if isinstance(primitive, Call):
        return True
    if _is_dot(primitive, params):
        signature = params["signature"]
        return not set(signature.output).intersection(*signature.inputs[:2])
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)


def _is_dot(primitive: Any, params: dict[str, Any]) -> bool:
    """Says whether a call of ours is built on the matmul. Only those have a precision."""
    return isinstance(primitive, Call) or (primitive in OPERATIONS and "precision" in params)
