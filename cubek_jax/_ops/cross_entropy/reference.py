"""This module computes cross-entropy and its derivatives, a chunk of the vocabulary at a time.

Every matmul goes through `multiply`: plain JAX by default, and our kernel when `kernel.py` calls.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._core import HALVES
from cubek_jax._expr import activations
from cubek_jax._kernels.common import exponentials, tile_ops
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.cross_entropy.problem import CHUNK, FEATURES, VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.matmul import epilogues
from cubek_jax._ops.matmul import reference as matmul
from cubek_jax._runtime.frontend.arguments import accumulator_dtype, broadcast, summed_to
from cubek_jax._runtime.placement import MeshAxes
from cubek_jax._runtime.rounding import rounded, shared_offset
from cubek_jax._runtime.sharding.shard import largest

type Multiply = Callable[..., Any]  # It takes (MatmulProblem, *operands).

_ADD, _TIMES = map(epilogues.Elementwise.binary, ("add", "mul"))
_F16_EXPONENT = 14
_SAMPLE = 64  # This many of the weight's columns are sampled to find their common offset.
_LOST = 2  # The loop's totals hold dx at 0, dw at 1, and each row's rounding error here.


@dataclass(frozen=True)
class LogitsGradient(Epilogue):
    """Computes `exp(z - row_max) * d_sum`, or `at_label` at the label, times a soft cap's slope."""

    soft_cap: float | None
    rounds_to: str | None  # If set, a second result holds the error of rounding to this dtype.

    def apply(self, total: jax.Array, *operands: jax.Array) -> Any:
        cap, (row_max, *others) = self.soft_cap, operands
        tanh: Any = activations.tanh(total * (1 / cap)) if cap else None
        gap = lax.min((tanh * cap if cap else total) - row_max, 0.0)
        dz = _through_softmax(exponentials.exp, gap, tanh, *others)
        return [dz, dz - dz.astype(self.rounds_to).astype(dz.dtype)] if self.rounds_to else dz

    def plain(self, total: jax.Array, *operands: jax.Array) -> Any:
        cap, (row_max, *others) = self.soft_cap, operands
        tanh: Any = jnp.tanh(total / cap) if cap else None
        gap = _not_positive((tanh * cap if cap else total) - row_max)
        dz = _through_softmax(jnp.exp, gap, tanh, *others)
        if not self.rounds_to:
            return dz
        kept = rounded(dz, self.rounds_to)
        return [kept, dz - kept]


def _through_softmax(exp: Any, gap: jax.Array, tanh: Any, *operands: jax.Array) -> jax.Array:
    d_sum, own, label, column = operands
    dz = tile_ops.select(column == label, own, exp(gap) * d_sum)
    return dz if tanh is None else dz * (1.0 - tanh * tanh)


def _not_positive(gap: jax.Array) -> jax.Array:
    """Clamps a recomputed logit that exceeds its row's maximum, but keeps its derivative."""
    return gap - lax.stop_gradient(jnp.maximum(gap, 0))


def merged(row_sums: jax.Array, chosen: jax.Array, row_maxes: jax.Array) -> list[jax.Array]:
    """Combines the statistics of the vocabulary's chunks, which lie along axis 0."""
    row_max = row_maxes.max(0)
    gaps = exponentials.gap(row_maxes, jnp.broadcast_to(row_max, row_maxes.shape))
    return [(row_sums * jnp.exp(gaps)).sum(0), chosen.sum(0), row_max]


def merged_over(axes: MeshAxes, statistics: list[jax.Array]) -> list[jax.Array]:
    """Combines the statistics of the devices among which `axes` divide the vocabulary."""
    if not axes:
        return statistics
    row_sum, chosen, row_max = statistics
    row_max, gap = largest(row_max, axes)
    return [*lax.psum((row_sum * jnp.exp(gap), chosen), axes), row_max]


def summed_dx(
    dx: jax.Array, at: int, centre: jax.Array, axes: MeshAxes, dtype: str, add: Callable[..., Any]
) -> jax.Array:
    """Sums with `add` the f32 parts of dx from the devices among which `axes` divide the words.

    The parts travel in `dtype`. Along the weight's `centre` they may be large and cancel, so that
    component travels apart, in f32. The features lie along axis `at`.
    """
    if not axes or dtype not in HALVES:
        return add(dx)
    centre = lax.psum(centre.astype(dx.dtype), axes)
    unit = centre * lax.rsqrt(jnp.square(centre).sum())
    unit = jnp.where(jnp.isfinite(unit).all(), unit, 0)
    unit = lax.broadcast_in_dim(unit, [n if a == at else 1 for a, n in enumerate(dx.shape)], [at])
    along = (dx * unit).sum(at, keepdims=True)
    return add((dx - along * unit).astype(dtype)).astype(dx.dtype) + add(along) * unit


def at_label(
    chosen: jax.Array, row_max: jax.Array, d_sum: jax.Array, d_chosen: jax.Array
) -> jax.Array:
    """Returns the gradient of each label's logit, without a soft cap's slope.

    Its two terms cancel for a confident label, so both come from the forward pass.
    """
    return jnp.exp(_not_positive(chosen - row_max)) * d_sum + d_chosen


def centre_of(weight: jax.Array, axis: int) -> jax.Array:
    """Returns the offset that the weight's columns share. The vocabulary lies along `axis`."""
    sample = lax.slice_in_dim(weight, 0, min_dim(weight.shape[axis], _SAMPLE), axis=axis)
    return shared_offset(sample, axis)


def reference(
    problem: CrossEntropyProblem, *operands: jax.Array, multiply: Multiply = matmul.reference
) -> list[jax.Array]:
    chunks = _Chunks(problem, operands, multiply)
    routine = chunks.tangent if problem.is_tangent else chunks.statistics
    results = chunks.gradient() if problem.is_gradient else routine()
    return [x.astype(dtype) for x, dtype in zip(results, problem.result_dtypes, strict=True)]


@dataclass(frozen=True)
class _Chunks:
    problem: CrossEntropyProblem
    operands: Sequence[jax.Array]
    multiply: Multiply

    def statistics(self) -> list[jax.Array]:
        def step(start: Any, size: int, totals: list[jax.Array]) -> list[jax.Array]:
            z = self._capped(self._logits(start, size))
            row_max = z.max(-1, keepdims=True)
            gaps = exponentials.gap(z, jnp.broadcast_to(row_max, z.shape))
            own = jnp.exp(gaps).sum(-1), self._chosen(z, start), row_max[..., 0]
            return merged(*map(jnp.stack, zip(totals, own, strict=True)))

        return self._per_token(step, 0, 0, -jnp.inf)

    def tangent(self) -> list[jax.Array]:
        problem, row_max = self.problem, self._for_tokens(4)[..., None]

        def step(start: Any, size: int, totals: list[jax.Array]) -> list[jax.Array]:
            pairs = enumerate(problem.wrt, problem.fixed)
            terms = [self._logits(start, size, (0, at) if wrt else (at, 1)) for at, wrt in pairs]
            z, dz = jax.jvp(self._capped, [self._logits(start, size)], [sum(terms[1:], terms[0])])
            weights = jnp.exp(_not_positive(z - row_max))
            return [totals[0] + (weights * dz).sum(-1), totals[1] + self._chosen(dz, start)]

        return self._per_token(step, 0, 0)

    def gradient(self) -> list[jax.Array]:
        problem, (x, *_) = self.problem, self.operands
        wanted = dict(zip(problem.wrt, problem.signature.outputs, strict=True))
        chosen, row_max, *changes = map(self._for_tokens, range(3, 7))
        pairs = (problem.signature.inputs[1 - at] + axes for at, axes in wanted.items())
        # At most this many entries of the logits' gradient are summed before the next rounding.
        terms = max(
            math.prod(problem.sizes[c] for c in problem.tokens if c not in x) for x in pairs
        )
        scale = f16_scale(changes, terms) if problem.dtype == "float16" else None
        d_sum, d_chosen = changes if scale is None else [each * scale for each in changes]
        vectors, wide = (row_max, d_sum, at_label(chosen, row_max, d_sum, d_chosen)), row_max.dtype
        rounds_to = problem.dtype if problem.keeps_rounding_errors else None
        epilogue = LogitsGradient(problem.soft_cap, rounds_to)

        def step(start: Any, size: int, totals: dict[int, jax.Array]) -> dict[int, jax.Array]:
            weight, totals = self._columns(1, start, size), dict(totals)
            label = jnp.clip(self._labels(start), -1, size).astype(wide)
            if 0 in wanted:  # Without this barrier, XLA may hold two chunks' gradients at once.
                label, totals = lax.optimization_barrier((label, totals))
            first = replace(problem.first_matmul(size), epilogue=epilogue)
            dz = self.multiply(first, x, weight, *vectors, label, lax.iota(wide, size))
            if rounds_to:
                dz, errors = dz
                totals[_LOST] += errors.sum(-1, dtype=wide)
            if 0 in wanted:
                totals[0] = self._times(dz, 1, weight, wanted[0], wide, totals[0])
            if 1 in wanted:
                unscale = None if scale is None else 1 / scale
                part = self._times(dz, 0, x, wanted[1], totals[1].dtype, unscale)
                axis = wanted[1].index(VOCABULARY)
                totals[1] = lax.dynamic_update_slice_in_dim(totals[1], part, start, axis)
            return totals

        totals = {
            at: self._varying(lax.empty(y.shape, y.dtype) if at else jnp.zeros(y.shape, wide))
            for at, y in zip(problem.wrt, problem.results, strict=True)
        }
        if rounds_to:
            totals[_LOST] = self._varying(jnp.zeros_like(row_max))
        totals = self._fold(step, totals)
        if rounds_to:
            totals[0] += self._times_centre(totals.pop(_LOST), wanted[0])
        return [y if at or scale is None else y / scale for at, y in totals.items()]

    def _times_centre(self, lost: jax.Array, axes: str) -> jax.Array:
        """Returns the correction to dx, given what each row of the logits' gradient `lost`.

        A row sums to zero, so an offset common to the weight's columns cancels. The row's rounding
        errors do not sum to zero, and the offset multiplies them.
        """
        problem, own = self.problem, self.problem.signature.inputs[1]
        centre = centre_of(self.operands[1], own.index(VOCABULARY)).astype(lost.dtype)
        every = problem.tokens + FEATURES
        a, b = (
            broadcast(*pair, every, problem.shape_of(every))
            for pair in ((lost, problem.tokens), (centre, own.replace(VOCABULARY, "")))
        )
        return summed_to(a * b, every, axes)

    def _fold[T](self, step: Callable[[Any, int, T], T], totals: T) -> T:
        size = self.problem.sizes[VOCABULARY]
        whole, rest = divmod(size, CHUNK) if isinstance(size, int) else (0, None)
        if whole:  # Unrolling by two lets two buffers take turns to hold a total.
            totals = lax.fori_loop(
                0, whole, lambda n, x: step(n * CHUNK, CHUNK, x), totals, unroll=2
            )
        return totals if rest == 0 else step(whole * CHUNK, size - whole * CHUNK, totals)

    def _per_token(self, step: Any, *firsts: float) -> list[jax.Array]:
        problem, dtype = self.problem, accumulator_dtype(self.problem.dtype)
        shape = problem.shape_of(problem.tokens)
        totals = self._fold(step, [self._varying(jnp.full(shape, x, dtype)) for x in firsts])
        pairs = zip(totals, problem.signature.outputs, strict=True)
        return [summed_to(x, problem.tokens, axes) for x, axes in pairs]

    def _logits(self, start: Any, size: int, numbers: tuple[int, int] = (0, 1)) -> jax.Array:
        """Multiplies the operands at `numbers`, giving `[*tokens, size]`."""
        problem = self.problem
        product = problem.logits(size, numbers=numbers)
        z = self.multiply(
            product, self.operands[numbers[0]], self._columns(numbers[1], start, size)
        )
        shape = *problem.shape_of(problem.tokens), size
        return broadcast(z, product.signature.output, problem.tokens + VOCABULARY, shape)

    def _times(
        self, dz: jax.Array, number: int, other: jax.Array, axes: str, dtype: Any, extra: Any
    ) -> jax.Array:
        """Multiplies `dz` by operand `number`. An array `extra` is added, and a scalar scales."""
        problem, every = self.problem, self.problem.tokens + VOCABULARY
        own = problem.signature.inputs[number]
        kept = "".join(c for c in every if c in own + axes)
        if kept != every:
            dz = summed_to(dz.astype(accumulator_dtype(dz.dtype)), every, kept).astype(dz.dtype)
        inputs, operands = [(kept, problem.dtype), (own, problem.dtype)], [dz, other]
        epilogue = Epilogue()
        if extra is not None:
            inputs.append((axes if extra.ndim else "", extra.dtype.name))
            operands.append(extra)
            epilogue = _ADD if extra.ndim else _TIMES
        product = problem.matmul(dz.shape[-1], *inputs, (axes, dtype.name))
        return self.multiply(replace(product, epilogue=epilogue), *operands)

    def _columns(self, number: int, start: Any, size: int) -> jax.Array:
        axis = self.problem.signature.inputs[number].index(VOCABULARY)
        return lax.dynamic_slice_in_dim(
            self.operands[number], start, size, axis, allow_negative_indices=False
        )

    def _capped(self, z: jax.Array) -> jax.Array:
        cap = self.problem.soft_cap
        return cap * jnp.tanh(z / cap) if cap else z

    def _chosen(self, z: jax.Array, start: Any) -> jax.Array:
        columns = lax.broadcasted_iota(jnp.int32, z.shape, z.ndim - 1)
        return jnp.where(columns == self._labels(start)[..., None], z, 0).sum(-1)

    def _labels(self, start: Any) -> jax.Array:
        return jnp.maximum(self._for_tokens(2), -1) - start

    def _for_tokens(self, number: int) -> jax.Array:
        problem = self.problem
        axes, shape = problem.signature.inputs[number], problem.shape_of(problem.tokens)
        return broadcast(self.operands[number], axes, problem.tokens, shape)

    def _varying(self, x: jax.Array) -> jax.Array:
        """Casts a loop's first carry to vary over the operands' mesh axes, as JAX requires."""
        return vary_alike(x, *self.operands)[0]


def f16_scale(changes: Sequence[jax.Array], terms: int) -> jax.Array:
    """Returns a power of two that lifts the logits' gradient into f16's range."""
    largest = lax.stop_gradient(sum(map(jnp.abs, changes), jnp.float32(0))).max(initial=0) * terms
    return jnp.ldexp(jnp.float32(1), jnp.clip(_F16_EXPONENT - jnp.frexp(largest)[1], -100, 100))
