"""The problems of attention and of its derivatives.

Axes have fixed letters: `b` the batch, `k` the key heads, `g` the query heads that share one, `t`
the queries, `s` the keys, `d` the head dim and `e` the value dim. `vmap` adds others.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from cubek_jax._core import FLOATS, HALVES, ArrayType, MaskProgram, Problem
from cubek_jax._ops.attention.band import CAUSAL, MAX_LENGTH, UNLIMITED, Window

LETTERS = "bkgtsde"
LOGITS = "bkgts"
OUT, PER_QUERY = "btkge", "bkgt"
MAX_HEAD_DIM = 256

# What the backward kernels keep from the forward one. A logit's score is the logit itself if
# there is a bias or a cap, and else the logit over |scale|. `row_max` is a row's largest score, and
# `log_row_sum` its logsumexp less its largest logit. Their sum would lose `log_row_sum` to rounding
# in a row of large logits, such as one that a bias of -1e9 covers. The remainder is in
# `remainder.py`.
RESIDUALS = ("out", "row_max", "log_row_sum", "remainder")

# The `wrt` of a backward pass that is one kernel.
ALL_THREE: tuple[str, ...] = ("key", "value", "query")

# Stored tuning keys list the operands, so their order and these spellings must not change.
ROLES = (
    *("query", "key", "value", "scale", "offset", "bias", "keep"),
    *("query_lengths", "key_lengths", "query_segments", "key_segments"),
)
_IN_TUNING_KEYS = {"row_max": "top", "log_row_sum": "log_total"}


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """The results are the output, the logsumexp, `row_max`, `log_row_sum` and any remainder."""

    roles: tuple[str, ...]  # A name for each operand.
    scale: float | None  # Positive. Any other scale is an operand.
    soft_cap: float | None
    window: Window  # `is_causal` makes its right side 0.
    mask: MaskProgram | None

    def __str__(self) -> str:
        query, key = self.operand("query"), self.operand("key")
        heads = f"{self.sizes['k'] * self.sizes['g']}/{self.sizes['k']} heads"
        window = {UNLIMITED: "", CAUSAL: "causal"}.get(self.window, f"window {tuple(self.window)}")
        cap = f"cap {self.soft_cap}" if self.soft_cap else ""
        options = window, *(role for role in self.roles if role in _OPTIONS), cap, self.mask
        return ", ".join([f"q {query}", f"k {key}", heads, *map(str, filter(None, options))])

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        wide = "float64" if self.dtype == "float64" else "float32"
        return (self.out_dtype, wide, wide, wide, *[self.out_dtype] * self.has_remainder)

    @property
    def has_remainder(self) -> bool:
        """Only a call that is differentiated pays for one."""
        return len(self.signature.outputs) == 5

    @property
    def tuned_as(self) -> Self:
        further = self.signature.further_outputs[:3]
        return replace(self, signature=replace(self.signature, further_outputs=further))

    @property
    def whole(self) -> str:
        return "des" if self.mask else "de"  # A mask object counts keys from zero.

    @property
    def dtype(self) -> str:
        return self.operand("query").dtype

    @property
    def scores_are_logits(self) -> bool:
        return self.has("bias") or self.soft_cap is not None

    @property
    def variant(self) -> str:
        roles = ",".join(_IN_TUNING_KEYS.get(role, role) for role in self.roles)
        flags = (" cap" if self.soft_cap else "") + (" mask" if self.mask else "")
        return f"{roles} reach {tuple(self.window)}{flags}"

    @property
    def typical_values(self) -> dict[int, float]:
        queries, keys = self.sizes["t"], self.sizes["s"]
        values = {"query_lengths": queries, "key_lengths": keys, "offset": max(keys - queries, 0)}
        values |= {"query_segments": 0, "key_segments": 0, "row_max": 0}
        every = values | {"scale": self.sizes["d"] ** -0.5, "log_row_sum": math.log(keys)}
        return {at: every[role] for at, role in enumerate(self.roles) if role in every}

    def has(self, role: str) -> bool:
        return role in self.roles

    def operand(self, role: str) -> ArrayType:
        return self.operands[self.roles.index(role)]

    def axes(self, role: str) -> str:
        return self.signature.inputs[self.roles.index(role)]

    def why_no_kernel(self) -> str | None:
        if self.dtype not in HALVES:
            return f"there is no attention kernel for {self.dtype}; use one of {', '.join(FLOATS)}"
        if reason := super().why_no_kernel():
            return reason
        if (dim := max(self.sizes["d"], self.sizes["e"])) > MAX_HEAD_DIM:
            return f"the attention kernels take head dims up to {MAX_HEAD_DIM}, and this is {dim}"
        if (length := max(self.sizes["t"], self.sizes["s"])) > MAX_LENGTH:
            return f"the attention kernels take lengths up to {MAX_LENGTH}, and this is {length}"
        return None


_OPTIONS = ("bias", "keep", "offset", "query_lengths", "key_lengths", "key_segments")


@dataclass(frozen=True, kw_only=True)
class DerivativeProblem(AttentionProblem):
    """A linear map between changes in `wrt` and changes in the output and the logsumexp.

    The operands are attention's own, then `RESIDUALS`, then what is mapped. Besides operands,
    `wrt` may name "scaled_query", through which a change in the scale acts.
    """

    wrt: tuple[str, ...]
    further_dtypes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{' and '.join(self.wrt)} of {super().__str__()}"

    @property
    def result_dtypes(self) -> tuple[str, ...]:
        return (self.out_dtype, *self.further_dtypes)

    @property
    def tuned_as(self) -> Self:
        kept = [at for at, role in enumerate(self.roles) if role != "remainder"]
        inputs = tuple(self.signature.inputs[at] for at in kept)
        return replace(
            self,
            operands=tuple(self.operands[at] for at in kept),
            roles=tuple(self.roles[at] for at in kept),
            signature=replace(self.signature, inputs=inputs),
        )
