"""This module applies attention's options to the logits and the weights, in plain JAX."""

import functools
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._expr import masks
from cubek_jax._expr.xla import evaluator
from cubek_jax._ops.attention import definitions
from cubek_jax._ops.attention.definitions import Named
from cubek_jax._ops.attention.options import dropout
from cubek_jax._ops.attention.options.band import UNLIMITED
from cubek_jax._ops.attention.problem import (
    BAND,
    DIAGONALS,
    LETTERS,
    LOGITS,
    TERM,
    AttentionProblem,
)
from cubek_jax._ops.attention.score_mod.program import TABLES


@dataclass(frozen=True)
class Logits:
    """Applies the options to `count` queries from `first` on. No operand has a `vmap` axis."""

    problem: AttentionProblem
    given: Named
    first: jax.Array | int
    count: int

    def of(self, role: str, like: str | None = None) -> jax.Array:
        """Slices an operand down to these queries. `like` names an operand with the same axes."""
        x, axes = self.given[role], self._axes(like or role)
        queries, keys = self.problem.sizes["t"], self.problem.sizes["s"]
        if self.count == queries:
            return x
        if DIAGONALS in axes:
            start = queries - self.count - self.first
            return lax.dynamic_slice_in_dim(x, start, self.count + keys - 1, x.ndim - 1)
        if "t" in axes:
            return lax.dynamic_slice_in_dim(x, self.first, self.count, axes.index("t"))
        return x

    def aligned(self, role: str) -> jax.Array:
        """Returns an operand with the logits' five axes, ready to broadcast against them."""
        x, axes = self.of(role), self._axes(role)
        if DIAGONALS in axes:
            x, axes = _toeplitz(x, self.count, self.problem.sizes["s"]), axes[:-1] + "ts"
        return lax.expand_dims(x, [at for at, c in enumerate(LOGITS) if c not in axes])

    @cached_property
    def visible(self) -> jax.Array | None:
        """Returns a mask that broadcasts to the logits, or None if every logit is visible."""
        problem = self.problem
        row = lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.count, 1), 3) + self.first
        column = lax.broadcasted_iota(jnp.int32, (1, 1, 1, 1, problem.sizes["s"]), 4)
        scalars = {role: self.aligned(role) for role in BAND if problem.has(role)}
        keeps = [self.aligned("keep")] if problem.has("keep") else []
        if problem.window != UNLIMITED or {"query_lengths", "key_lengths"} & set(scalars):
            band = definitions.band_of(problem, scalars)
            keeps.append(~band.hides(row, column, clips_rows="query_lengths" in scalars))
        if problem.mask:
            indices = jnp.broadcast_arrays(row + scalars.get("offset", 0), column)
            keeps.append(~masks.evaluate_outside(problem.mask, *indices))
        if problem.has("key_segments"):
            keeps.append(self.aligned("query_segments") == self.aligned("key_segments"))
        return functools.reduce(jnp.logical_and, keeps) if keeps else None

    def modified(self, logits: jax.Array) -> jax.Array:
        """Applies the soft cap, the bias and the score function, in that order."""
        problem = self.problem
        if cap := problem.soft_cap:
            logits = cap * jnp.tanh(logits / cap)
        if problem.has("bias"):
            logits += self.aligned("bias").astype(logits.dtype)
        if not problem.score_mod:
            return logits
        inputs = {x: self.aligned(x) for x in problem.roles if x.startswith(TERM)}
        inputs = {name: self._guarded(x) for name, x in (inputs | {"score": logits}).items()}
        inputs |= {x: self.given[x].reshape(1, 1, 1, 1, 1, -1) for x in TABLES if problem.has(x)}
        steps = problem.score_mod.definition
        return jnp.broadcast_to(evaluator(steps, inputs, len(LOGITS))(len(steps) - 1), logits.shape)

    def with_sinks(self, logits: jax.Array) -> jax.Array:
        """Appends any sink's logit as one more key."""
        if not self.problem.has("sinks"):
            return logits
        sinks = jnp.broadcast_to(self.aligned("sinks"), (*logits.shape[:-1], 1))
        return jnp.concatenate([logits, sinks], -1)

    def dropped(self, weights: jax.Array) -> jax.Array:
        if not (rate := self.problem.dropout_rate):
            return weights
        if self.problem.has("kept"):
            return jnp.where(self.aligned("kept"), weights / (1 - rate), 0)
        drops = dropout.drops(self.aligned("query_seeds"), self.aligned("key_seeds"), rate)
        return jnp.where(drops, 0, weights / (1 - rate))

    def _guarded(self, x: jax.Array) -> jax.Array:
        """Stops the gradient at masked logits, where the score function's may be NaN."""
        return x if self.visible is None else jnp.where(self.visible, x, lax.stop_gradient(x))

    def _axes(self, role: str) -> str:
        return "".join(c for c in self.problem.axes(role) if c in LETTERS)


def _toeplitz(diagonals: jax.Array, rows: int, columns: int) -> jax.Array:
    """Expands diagonals to a matrix by reshaping, as a gather's gradient is not deterministic."""
    *outer, count = diagonals.shape
    padded = jnp.pad(diagonals, [(0, 0)] * len(outer) + [(0, 1)])
    flat = jnp.tile(padded, rows)[..., rows - 1 : rows - 1 + rows * count]
    return flat.reshape(*outer, rows, count)[..., :columns]
