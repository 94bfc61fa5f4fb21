"""Runs a call as one kernel on each device of a mesh."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import custom_partitioning as custom
from jax.extend.core import Primitive

from cubek_jax._compat.sharding import spec_on
from cubek_jax._core import BlueprintStrategy, Problem
from cubek_jax._runtime.execution.executors import Executor
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.placement import Placement, Split, choose_split, constraints, scattered
from cubek_jax._runtime.sharding.shard import Shard
from cubek_jax._runtime.target import Target

_USE_SHARD_MAP = "make them all Explicit, or call it inside a jax.shard_map over all of them"


@dataclass(frozen=True)
class Spread:
    """A spread says whether a call is sharded over devices, or why its kernel cannot be."""

    is_split: bool = False
    is_auto: bool = False  # Over Auto axes, only the compiler will know how it is sharded.
    obstacle: str | None = None

    def limiting(self, target: Target) -> Target:
        return replace(target, obstacle=target.obstacle or self.obstacle)


def spread_of(mesh: Any, devices: int, placement: Placement, *, is_export: bool = False) -> Spread:
    """Decides how a call is sharded, from its result's mesh and the program's device count."""
    free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    unknown = [a for a in free if a not in placement.explicit_axes and mesh.shape[a] > 1]
    if not (unknown or (mesh.empty and devices > 1)):
        return Spread(is_split=bool(free) and (mesh.size > 1 or bool(mesh.manual_axes)))
    if mesh.manual_axes:
        return Spread(obstacle=f"the mesh has Auto axes beside Manual ones; {_USE_SHARD_MAP}")
    if is_export:
        return Spread(obstacle=f"an export cannot split a kernel over Auto axes; {_USE_SHARD_MAP}")
    return Spread(is_split=True, is_auto=True)


@dataclass(frozen=True)
class SplitCall:
    primitive: Primitive
    operation: Operation[Any, Any, Any]
    problem: Problem
    strategy: BlueprintStrategy
    placement: Placement
    executor: Executor | None = None  # If this is set, it runs the shards.

    def per_shard(self, split: Split, scatter: Split, *operands: jax.Array) -> Any:
        inputs = self.problem.signature.inputs
        # An epilogue's operands are sharded like the scattered result, but the problem describes
        # the product before it is scattered.
        others = (_unscattered(*x, scatter) for x in zip(operands[2:], inputs[2:], strict=True))
        problem = self.operation.problem([*operands[:2], *others], **self.problem.parameters)
        executor = self.executor or self.placement.executor.for_shards()
        placement = replace(
            self.placement, executor=executor, explicit_axes=(), split=(), wanted=()
        )
        shard = Shard(self.primitive, problem, split, self.strategy, placement, scatter)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return self.operation.per_shard(shard, *operands)

    def over_explicit_axes(self, mesh: Any) -> Callable[..., Any]:
        split = usable(self.problem, dict(self.placement.split), mesh.shape)
        scatter = self._scattered(split, self.placement.wanted, mesh.shape)
        in_specs, out_specs = self._specs(split, scatter, lambda *entries: jax.P(*entries))
        return jax.shard_map(
            functools.partial(self.per_shard, split, scatter),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )

    def over_auto_axes(
        self, devices: Sequence[Any], axis_sizes: Sequence[int]
    ) -> Callable[..., Any]:
        """Wraps the call in `custom_partitioning`, with the signature as its sharding rule."""
        # XLA may split an array by part of a mesh axis. Axes of prime sizes can name any part.
        primes = [p for size in axis_sizes or [len(devices)] for p in _prime_factors(size)]
        mesh = jax.sharding.Mesh(np.reshape(devices, primes), [f"_{n}" for n in range(len(primes))])

        def partition(_: Any, operands: Sequence[Any], results: Any) -> tuple[Any, ...]:
            arrays = *operands, jax.tree.leaves(results)[0]
            *specs, wanted = (spec_on(mesh, x.sharding, x.ndim) for x in arrays)
            if self.operation.is_dot:  # An epilogue's operands follow the product.
                specs[2:] = [()] * len(specs[2:])
            chosen = choose_split(self.problem.signature, specs, wanted)
            split = usable(self.problem, chosen, mesh.shape)
            of_result = constraints(self.problem.signature.output, wanted)
            scatter = self._scattered(split, of_result, mesh.shape)
            ins, outs = self._specs(split, scatter, lambda *x: jax.NamedSharding(mesh, jax.P(*x)))

            def per_shard(*shards: jax.Array) -> Any:
                # XLA asks while the user's mesh is set, whose Explicit axes a shard must not see.
                with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                    return self.per_shard(split, scatter, *shards)

            return mesh, per_shard, outs, ins

        whole = custom.custom_partitioning(self._zeros)
        whole.def_partition(partition, decode_shardings=False, sharding_rule=self._rule())
        return whole

    def _zeros(self, *_: jax.Array) -> Any:
        """Gives JAX the results' types. It is only traced, and never runs on several devices."""
        return self._packed([jax.numpy.zeros(x.shape, x.dtype) for x in self.problem.results])

    def _rule(self) -> Any:
        signature = self.problem.signature
        present = (c for c in self.problem.sizes if c in "".join(signature.arrays))
        names = {letter: f"i{number}" for number, letter in enumerate(present)}
        operands, results = (
            tuple(custom.ArrayMapping(*map(names.__getitem__, axes)) for axes in arrays)
            for arrays in (signature.inputs, signature.outputs)
        )
        whole = tuple(name for letter, name in names.items() if letter in self.problem.whole)
        return custom.SdyShardingRule(operands, results, need_replication_factors=whole)

    def _scattered(self, split: Split, wanted: Any, mesh_sizes: Mapping[Any, int]) -> Split:
        if not self.operation.is_dot:
            return {}
        signature = self.problem.signature
        of_product = [x for x in wanted if x[0] in "".join(signature.inputs[:2])]
        return usable(self.problem, scattered(split, of_product, signature.output), mesh_sizes)

    def _specs(self, split: Split, scatter: Split, make: Callable[..., Any]) -> tuple[Any, Any]:
        signature = self.problem.signature
        factors = (make(*map(split.get, axes)) for axes in signature.inputs[:2])
        others, outs = (
            [make(*map({**split, **scatter}.get, axes)) for axes in arrays]
            for arrays in (signature.inputs[2:], signature.outputs)
        )
        return (*factors, *others), self._packed(outs)

    def _packed(self, results: list[Any]) -> Any:
        return results if self.operation.multiple_results else results[0]


def usable(problem: Problem, split: Split, mesh_sizes: Mapping[Any, int]) -> Split:
    """Keeps the letters that divide into equal shards, unless the kernel needs them whole."""
    sizes, whole = problem.sizes, problem.whole
    counts = {c: math.prod(mesh_sizes[axis] for axis in axes) for c, axes in split.items()}
    return {
        c: axes
        for c, axes in split.items()
        if c in sizes and c not in whole and counts[c] > 1 and sizes[c] % counts[c] == 0
    }


def _unscattered(x: jax.Array, axes: str, scatter: Split) -> jax.ShapeDtypeStruct:
    counts = (jax.lax.axis_size(scatter[c]) if c in scatter else 1 for c in axes)
    return jax.ShapeDtypeStruct(tuple(map(operator.mul, x.shape, counts)), x.dtype)


def _prime_factors(n: int) -> list[int]:
    factor = next((p for p in range(2, math.isqrt(n) + 1) if n % p == 0), n)
    return [] if n == 1 else [factor, *_prime_factors(n // factor)]
