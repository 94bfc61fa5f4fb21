"""One device's part of a call that is split over a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from cubek_jax._core import ArrayType, BlueprintStrategy, Problem, Signature
from cubek_jax._kernels.common import mask_tracing
from cubek_jax._runtime.placement import MeshAxes, Placement, Split


@dataclass(frozen=True)
class Shard[P: Problem]:
    """An operation's `per_shard(shard, *operands)` calls `run`, and combines the results."""

    primitive: Primitive
    problem: P  # With this shard's shapes.
    split: Split
    strategy: BlueprintStrategy
    placement: Placement
    scatter: Split = field(default_factory=dict)  # Letters of the result that its sum splits.

    def run(self, *operands: jax.Array, **changes: Any) -> Any:
        """The primitive on this shard alone, with `changes` to its parameters."""
        return self.primitive.bind(
            *operands,
            strategy=self.strategy,
            placement=self.placement,
            **self.problem.parameters | changes,
        )

    def mesh_axes(self, letters: str) -> MeshAxes:
        return tuple(axis for c in letters for axis in self.split.get(c, ()))

    def mesh_axes_lacking(self, letters: str) -> MeshAxes:
        """Those over which a result with these letters is still to be combined."""
        return self.mesh_axes("".join(c for c in self.split if c not in letters))

    def start(self, letter: str) -> jax.Array | int:
        """The index of this shard's first element."""
        axes = self.mesh_axes(letter)
        return lax.axis_index(axes) * self.problem.sizes[letter] if axes else 0

    def with_local_mask(self, operands: Sequence[jax.Array]) -> tuple[Self, tuple[jax.Array, ...]]:
        """A kernel counts rows and columns from zero. Where they are split, it gets an array."""
        problem: Any = self.problem
        if not (problem.mask and self.mesh_axes(letters := problem.mask_axes)):
            return self, tuple(operands)
        shape, signature = problem.shape_of(tuple(letters)), problem.signature
        indices = (
            lax.broadcasted_iota(jnp.int32, shape, axis) + self.start(c)
            for axis, c in enumerate(letters)
        )
        local = replace(
            problem,
            operands=(*problem.operands, ArrayType(shape, "bool")),
            signature=Signature((*signature.inputs, letters), signature.output),
            mask=None,
            mask_axes="",
        )
        keep = ~mask_tracing.evaluate_outside(problem.mask, *indices)
        return replace(self, problem=local), (*operands, keep)


def summed_over_shards(shard: Shard[Any], *operands: jax.Array) -> Any:
    """A `per_shard`. Each result is summed, in f32, over the split letters that it lacks."""
    problem = shard.problem
    summed = list(map(shard.mesh_axes_lacking, problem.signature.outputs))
    pairs = list(zip(summed, problem.result_dtypes, strict=True))
    first, *further = ("float32" if axes else dtype for axes, dtype in pairs)
    changes = {"further_dtypes": tuple(further)} if further else {}
    parts, tree = jax.tree.flatten(shard.run(*operands, out_dtype=first, **changes))
    sums = (lax.psum(x, axes).astype(to) for x, (axes, to) in zip(parts, pairs, strict=True))
    return jax.tree.unflatten(tree, sums)


def from_every_shard(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """Every shard's `x`, stacked in order, for what no collective combines by itself.

    A maximum is among those, as a collective's may drop a NaN. This adds zeros to each `x` in an
    all-reduce, which XLA can merge with its neighbours.
    """
    place = lax.broadcasted_iota(jnp.int32, (lax.axis_size(axes), *x.shape), 0)
    zero = jnp.asarray(-0.0, x.dtype)  # Adding it keeps the sign of a zero.
    return lax.psum(jnp.where(place == lax.axis_index(axes), x[None], zero), axes)
