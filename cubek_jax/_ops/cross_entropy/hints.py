"""This module holds the public hints of `ck.linear_cross_entropy`."""

from dataclasses import dataclass
from typing import Any

from cubek_jax._core import BlueprintStrategy, Inferred
from cubek_jax._ops.matmul.blueprint import MatmulHints


@dataclass(frozen=True, kw_only=True)
class CrossEntropyHints(MatmulHints):
    """These hints add a choice of routine to the `MatmulHints` of the forward kernel.

    Attributes:
        memory_bytes: The most that a loss with its gradients may hold, in place of 4% of the GPU's
            memory. Below what it can do with, it takes whichever routine holds less.
        recompute: If True, the gradient computes the logits again, 4,096 words at a time. That
            is a fourth matmul, and its memory grows with the tokens.
    """

    memory_bytes: int | None = None
    recompute: bool | None = None


def taken_apart(strategy: BlueprintStrategy | None) -> dict[str, Any]:
    """Returns the primitive's parameters. A tuning's key holds only the `strategy` among them."""
    if not (isinstance(strategy, Inferred) and isinstance(strategy.hints, CrossEntropyHints)):
        return {"strategy": strategy, "room": None, "recomputes": False}
    fields = strategy.hints.constraints()
    own = {"room": fields.pop("memory_bytes", None), "recomputes": fields.pop("recompute", False)}
    return {"strategy": Inferred(MatmulHints(**fields) if fields else None), **own}
