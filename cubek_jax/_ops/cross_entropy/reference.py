"""Cross-entropy and its derivatives, a chunk of the vocabulary at a time.

They are written over `multiply`, which is plain JAX's matmul here, and ours in a kernel's place.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._compat.sharding import vary_alike
from cubek_jax._kernels.common import activations, exponentials, tile_ops
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.cross_entropy.problem import CHUNK, VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.matmul import epilogues
from cubek_jax._ops.matmul import reference as matmul
from cubek_jax._runtime.arguments import accumulator_dtype, broadcast, summed_to

type Multiply = Callable[..., jax.Array]  # (MatmulProblem, *operands)

_ADD, _TIMES = (
    epilogues.Elementwise((epilogues.Step(op, (epilogues.SUM, epilogues.operand(0))),))
    for op in ("add", "mul")
)
_F16_EXPONENT = 14


@dataclass(frozen=True)
class LogitsGradient(Epilogue):
    """`softmax(z) * d_lse + one_hot(label) * d_chosen`, through any cap."""

    soft_cap: float | None

    def apply(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        cap = self.soft_cap
        tanh = activations.tanh(total, 1 / cap, magnified_by=cap) if cap else None
        return self._gradient(exponentials.exp, total, tanh, *operands)

    def plain(self, total: jax.Array, *operands: jax.Array) -> jax.Array:
        tanh = jnp.tanh(total / self.soft_cap) if self.soft_cap else None
        return self._gradient(jnp.exp, total, tanh, *operands)

    def _gradient(self, exp: Any, z: jax.Array, tanh: Any, *operands: jax.Array) -> jax.Array:
        lse, d_lse, d_chosen, label, column = operands
        z = z if tanh is None else tanh * self.soft_cap
        dz = exp(z - lse) * d_lse + tile_ops.mask(d_chosen, column != label, 0)
        return dz if tanh is None else dz * (1.0 - tanh * tanh)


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
            lse = jnp.logaddexp(totals[0], jax.nn.logsumexp(z, -1))
            return [lse, totals[1] + self._chosen(z, start)]

        return self._per_token(step, -jnp.inf)

    def tangent(self) -> list[jax.Array]:
        problem, lse = self.problem, self._for_tokens(3)[..., None]

        def step(start: Any, size: int, totals: list[jax.Array]) -> list[jax.Array]:
            pairs = enumerate(problem.wrt, problem.fixed)
            terms = [self._logits(start, size, (0, at) if wrt else (at, 1)) for at, wrt in pairs]
            z, dz = jax.jvp(self._capped, [self._logits(start, size)], [sum(terms[1:], terms[0])])
            return [
                totals[0] + (jnp.exp(z - lse) * dz).sum(-1),
                totals[1] + self._chosen(dz, start),
            ]

        return self._per_token(step, 0)

    def gradient(self) -> list[jax.Array]:
        problem, (x, *_) = self.problem, self.operands
        wanted = dict(zip(problem.wrt, problem.signature.outputs, strict=True))
        lse, *changes = map(self._for_tokens, (3, 4, 5))
        pairs = (problem.signature.inputs[1 - at] + axes for at, axes in wanted.items())
        # So many may be summed before they are rounded again.
        terms = max(
            math.prod(problem.sizes[c] for c in problem.tokens if c not in x) for x in pairs
        )
        scale = _lifting(changes, terms) if problem.dtype == "float16" else None
        changes = changes if scale is None else [each * scale for each in changes]

        def step(start: Any, size: int, totals: dict[int, jax.Array]) -> dict[int, jax.Array]:
            weight, totals = self._columns(1, start, size), dict(totals)
            label = jnp.clip(self._labels(start), -1, size).astype(lse.dtype)
            if 0 in wanted:  # Or XLA may hold two chunks' gradients at once.
                label, totals[0] = lax.optimization_barrier((label, totals[0]))
            first = replace(problem.first_matmul(size), epilogue=LogitsGradient(problem.soft_cap))
            dz = self.multiply(first, x, weight, lse, *changes, label, lax.iota(lse.dtype, size))
            if 0 in wanted:
                totals[0] = self._times(dz, 1, weight, wanted[0], lse.dtype, totals[0])
            if 1 in wanted:
                unscale = None if scale is None else 1 / scale
                part = self._times(dz, 0, x, wanted[1], totals[1].dtype, unscale)
                axis = wanted[1].index(VOCABULARY)
                totals[1] = lax.dynamic_update_slice_in_dim(totals[1], part, start, axis)
            return totals

        totals = {
            at: self._varying(lax.empty(y.shape, y.dtype) if at else jnp.zeros(y.shape, lse.dtype))
            for at, y in zip(problem.wrt, problem.results, strict=True)
        }
        totals = self._fold(step, totals)
        return [y if at or scale is None else y / scale for at, y in totals.items()]

    def _fold[T](self, step: Callable[[Any, int, T], T], totals: T) -> T:
        size = self.problem.sizes[VOCABULARY]
        whole, rest = divmod(size, CHUNK) if isinstance(size, int) else (0, None)
        if whole:  # In pairs, so that two buffers can take turns to hold a total.
            totals = lax.fori_loop(
                0, whole, lambda n, x: step(n * CHUNK, CHUNK, x), totals, unroll=2
            )
        return totals if rest == 0 else step(whole * CHUNK, size - whole * CHUNK, totals)

    def _per_token(self, step: Any, first: float) -> list[jax.Array]:
        problem, dtype = self.problem, accumulator_dtype(self.problem.dtype)
        shape = problem.shape_of((*problem.tokens,))
        totals = self._fold(step, [self._varying(jnp.full(shape, x, dtype)) for x in (first, 0)])
        pairs = zip(totals, problem.signature.outputs, strict=True)
        return [summed_to(x, problem.tokens, axes) for x, axes in pairs]

    def _logits(self, start: Any, size: int, numbers: tuple[int, int] = (0, 1)) -> jax.Array:
        """The product of two operands, as `[*tokens, size]`."""
        problem = self.problem
        product = problem.logits(size, numbers=numbers)
        z = self.multiply(
            product, self.operands[numbers[0]], self._columns(numbers[1], start, size)
        )
        shape = *problem.shape_of((*problem.tokens,)), size
        return broadcast(z, product.signature.output, problem.tokens + VOCABULARY, shape)

    def _times(
        self, dz: jax.Array, number: int, other: jax.Array, axes: str, dtype: Any, extra: Any
    ) -> jax.Array:
        """`dz` times operand `number`, plus an `extra` that is an array, or times a scalar one."""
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
        product = problem.matmul(dz.shape[-1], inputs, (axes, dtype.name))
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
        axes, shape = problem.signature.inputs[number], problem.shape_of((*problem.tokens,))
        return broadcast(self.operands[number], axes, problem.tokens, shape)

    def _varying(self, x: jax.Array) -> jax.Array:
        return vary_alike(x, *self.operands)[0]


def _lifting(changes: Sequence[jax.Array], terms: int) -> jax.Array:
    """A power of two that lifts the logits' gradient into f16's range."""
    largest = lax.stop_gradient(sum(map(jnp.abs, changes), jnp.float32(0))).max(initial=0) * terms
    return jnp.ldexp(jnp.float32(1), jnp.clip(_F16_EXPONENT - jnp.frexp(largest)[1], -100, 100))
