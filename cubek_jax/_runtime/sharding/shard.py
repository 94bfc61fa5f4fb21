"""Runs one device's share of a sharded call, and combines the devices' results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
    scatters: tuple[Split, ...] = ()  # Reduce-scatters shard each result's letters like this.
    exchanged: str = ""  # If this is set, the call is a product whose sums travel in this dtype.

    def run(self, *operands: jax.Array, **changes: Any) -> Any:
        """Binds the primitive on this shard alone, with `changes` to its parameters."""
        placement, outputs = self.placement, self.problem.signature.outputs
        if placement.tuning.entries and any(map(self.mesh_axes_lacking, outputs)):
            tuning = replace(placement.tuning, is_for_partial_sums=True)
            placement = replace(placement, tuning=tuning)
        return self.primitive.bind(
            *operands,
            strategy=self.strategy,
            placement=placement,
            **self.problem.parameters | changes,
        )

    def mesh_axes(self, letters: str) -> MeshAxes:
        return tuple(axis for c in letters for axis in self.split.get(c, ()))

    def mesh_axes_lacking(self, letters: str) -> MeshAxes:
        """Returns the mesh axes over which a result with these letters must still be combined."""
        return self.mesh_axes("".join(c for c in self.split if c not in letters))

    def partial_dtype(self, number: int, travelling: str) -> str:
        """Returns `travelling` if result `number` must still be summed, and else its own dtype."""
        is_summed = self.mesh_axes_lacking(self.problem.signature.outputs[number])
        return travelling if is_summed else self.problem.result_dtypes[number]

    def summed(self, x: jax.Array, number: int = 0, axes: str | None = None) -> jax.Array:
        """Adds up the devices' partial sums `x` of result `number`, whose letters may be `axes`."""
        output = self.problem.signature.outputs[number]
        left = self.mesh_axes_lacking(output)
        for at, own in self._scattered(number, axes or output):
            x = lax.psum_scatter(x, own, scatter_dimension=at, tiled=True)
            left = tuple(axis for axis in left if axis not in own)
        return lax.psum(x, left)

    def own_part(self, x: jax.Array, number: int) -> jax.Array:
        """Shards result `number` as `summed` would, where every device already has the total."""
        for at, own in self._scattered(number, self.problem.signature.outputs[number]):
            size = x.shape[at] // lax.axis_size(own)
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(own) * size, size, at)
        return x

    def _scattered(self, number: int, axes: str) -> list[tuple[int, MeshAxes]]:
        scatter = self.scatters[number] if self.scatters else {}
        return [(axes.index(c), own[len(self.mesh_axes(c)) :]) for c, own in scatter.items()]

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
    """Runs a shard, and sums each result over the sharded axes that the result lacks.

    The results travel in the call's `exchanged` dtype, or else in f32.
    """
    numbers = range(len(shard.problem.results))
    first, *further = (shard.partial_dtype(n, shard.exchanged or "float32") for n in numbers)
    changes = {"further_dtypes": tuple(further)} if further else {}
    parts, tree = jax.tree.flatten(shard.run(*operands, out_dtype=first, **changes))
    pairs = enumerate(zip(parts, shard.problem.result_dtypes, strict=True))
    return jax.tree.unflatten(tree, [shard.summed(x, n).astype(to) for n, (x, to) in pairs])


def exchange_dtype(dtype: Any) -> str:
    """Names the dtype in which a product of `dtype` travels. It is never a float of 8 bits."""
    dtype = jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype.name if dtype.itemsize > 1 else "bfloat16"
    return dtype.name if dtype.kind in "iu" else "int32"


def combined(combine: Callable[..., jax.Array], axes: MeshAxes, *parts: jax.Array) -> jax.Array:
    """Reduces the devices' `parts` by any rule, and sends as many bytes as an all-reduce.

    `combine` takes each of `parts` from every device, in order along axis 0. Each device does that
    for its own piece of the elements, and the pieces are then gathered.
    """
    count, shape, size = lax.axis_size(axes), parts[0].shape, parts[0].size
    if size < count:
        return combine(*(lax.all_gather(x, axes) for x in parts))
    pieces = (jnp.pad(x.ravel(), (0, -size % count)).reshape(count, -1) for x in parts)
    own = combine(*(lax.all_to_all(x, axes, 0, 0, tiled=True) for x in pieces))
    return lax.all_gather(own, axes, tiled=True)[:size].reshape(shape)


def largest(row_max: jax.Array, axes: MeshAxes) -> tuple[jax.Array, jax.Array]:
    """Returns the devices' largest `row_max`, and this one's gap to it.

    `pmax` may drop a NaN, but the gap keeps it, and so does any sum that the gap weighs.
    """
    top = lax.pmax(row_max, axes)
    return top, jnp.where(row_max == top, 0, row_max - top)


def from_every_shard(x: jax.Array, axes: MeshAxes) -> jax.Array:
    """Stacks every shard's `x` in order, for results that no collective can combine.

    A maximum is one of those, because `pmax` may drop a NaN. This pads each `x` with zeros and uses
    an all-reduce, which XLA can merge with its neighbours.
    """
    place = lax.broadcasted_iota(jnp.int32, (lax.axis_size(axes), *x.shape), 0)
    zero = jnp.asarray(-0.0, x.dtype)  # Adding it keeps the sign of a zero.
    return lax.psum(jnp.where(place == lax.axis_index(axes), x[None], zero), axes)
