"""Runs one device's share of a sharded call, and combines the devices' results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from cubek_jax._core import ArrayType, BlueprintStrategy, Problem, Signature
from cubek_jax._expr import masks
from cubek_jax._runtime.placement import MeshAxes, Placement, Split


@dataclass(frozen=True)
class Shard[P: Problem]:
    """Describes one device's share of a call. `per_shard` calls `run`, and combines the results."""

    primitive: Primitive
    problem: P  # It has this shard's shapes.
    split: Split
    strategy: BlueprintStrategy
    placement: Placement
    scatter: Split = field(default_factory=dict)  # A reduce-scatter shards these letters.

    def run(self, *operands: jax.Array, **changes: Any) -> Any:
        """Binds the primitive on this shard alone, with `changes` to its parameters."""
        return self.primitive.bind(
            *operands,
            strategy=self.strategy,
            placement=self.placement,
            **self.problem.parameters | changes,
        )

    def mesh_axes(self, letters: str) -> MeshAxes:
        return tuple(axis for c in letters for axis in self.split.get(c, ()))

    def mesh_axes_lacking(self, letters: str) -> MeshAxes:
        """Returns the mesh axes over which a result with these letters must still be combined."""
        return self.mesh_axes("".join(c for c in self.split if c not in letters))

    def start(self, letter: str) -> jax.Array | int:
        """Returns the global index of this shard's first element along `letter`."""
        axes = self.mesh_axes(letter)
        return lax.axis_index(axes) * self.problem.sizes[letter] if axes else 0

    def with_local_mask(self, operands: Sequence[jax.Array]) -> tuple[Self, tuple[jax.Array, ...]]:
        """Turns a mask over sharded axes into an array, since a kernel counts indices from zero."""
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
        keep = ~masks.evaluate_outside(problem.mask, *indices)
        return replace(self, problem=local), (*operands, keep)


def summed_over_shards(shard: Shard[Any], *operands: jax.Array) -> Any:
    """Runs a shard, and sums each result in f32 over the sharded axes that the result lacks."""
    problem = shard.problem
    summed = list(map(shard.mesh_axes_lacking, problem.signature.outputs))
    pairs = list(zip(summed, problem.result_dtypes, strict=True))
    first, *further = ("float32" if axes else dtype for axes, dtype in pairs)
    changes = {"further_dtypes": tuple(further)} if further else {}
    parts, tree = jax.tree.flatten(shard.run(*operands, out_dtype=first, **changes))
    sums = (lax.psum(x, axes).astype(to) for x, (axes, to) in zip(parts, pairs, strict=True))
    return jax.tree.unflatten(tree, sums)


def from_every_shard(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """Stacks every shard's `x` in order, for results that no collective can combine.

    A maximum is one of those, because `pmax` may drop a NaN. This pads each `x` with zeros and uses
    an all-reduce, which XLA can merge with its neighbours.
    """
    place = lax.broadcasted_iota(jnp.int32, (lax.axis_size(axes), *x.shape), 0)
    zero = jnp.asarray(-0.0, x.dtype)  # Adding it keeps the sign of a zero.
    return lax.psum(jnp.where(place == lax.axis_index(axes), x[None], zero), axes)
