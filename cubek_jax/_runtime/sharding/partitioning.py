"""Runs a call as one kernel on each device of a mesh."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import custom_partitioning as custom
from jax.extend.core import Primitive

from cubek_jax._compat.sharding import spec_on
from cubek_jax._core import BlueprintStrategy, Problem, Signature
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

    def per_shard(self, split: Split, scatters: Sequence[Split], *operands: jax.Array) -> Any:
        # An epilogue's operands are sharded like the scattered result, but the problem describes
        # the product before it is scattered.
        pairs = enumerate(zip(operands, self.problem.signature.inputs, strict=True))
        avals = [
            _unscattered(*x, split, scatters[0]) if self._follows(n) else x[0] for n, x in pairs
        ]
        problem = self.operation.problem(avals, **self.problem.parameters)
        placement = self.placement.of_shard(self.executor or self.placement.executor.for_shards())
        sums = tuple(scatters), self.placement.exchanged
        shard = Shard(self.primitive, problem, split, self.strategy, placement, *sums)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return self.operation.per_shard(shard, *operands)

    def over_explicit_axes(self, mesh: Any) -> Callable[..., Any]:
        split = usable(self.problem, dict(self.placement.split), mesh.shape)
        wanted = [self.placement.wanted] * len(self.problem.results)
        scatters = self._scattered(split, wanted, mesh.shape)
        in_specs, out_specs = self._specs(split, scatters, lambda *entries: jax.P(*entries))
        return jax.shard_map(
            functools.partial(self.per_shard, split, scatters),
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
        mesh = prime_mesh(devices, axis_sizes)

        def partition(_: Any, operands: Sequence[Any], results: Any) -> tuple[Any, ...]:
            specs, wanted = (
                [spec_on(mesh, x.sharding, x.ndim) for x in arrays]
                for arrays in (operands, jax.tree.leaves(results))
            )
            specs = [() if self._follows(n) else x for n, x in enumerate(specs)]
            chosen: Split = choose_split(self.problem.signature, specs, wanted[0])
            if self.operation.choose_split:
                chosen = self.operation.choose_split(self.problem, specs, wanted[0], mesh.shape)
            split = usable(self.problem, chosen, mesh.shape)
            of_results = map(constraints, self.problem.signature.outputs, wanted)
            scatters = self._scattered(split, of_results, mesh.shape)
            ins, outs = self._specs(split, scatters, lambda *x: jax.NamedSharding(mesh, jax.P(*x)))

            def per_shard(*shards: jax.Array) -> Any:
                # XLA asks while the user's mesh is set, whose Explicit axes a shard must not see.
                with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                    return self.per_shard(split, scatters, *shards)

            return mesh, per_shard, outs, ins

        whole = custom.custom_partitioning(self._zeros)
        rule = rule_of(self.problem.signature, self.problem.whole)
        whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
        return whole

    def _zeros(self, *_: jax.Array) -> Any:
        """Gives JAX the results' types. It is only traced, and never runs on several devices."""
        return self._packed([jax.numpy.zeros(x.shape, x.dtype) for x in self.problem.results])

    def _follows(self, operand: int) -> bool:
        """Says whether an operand is an epilogue's, and so is sharded as the result is."""
        return self.operation.is_dot and operand > 1

    def _scattered(
        self, split: Split, wanted: Iterable[Any], mesh_sizes: Mapping[Any, int]
    ) -> list[Split]:
        """Chooses each result's reduce-scatters, given how each result is wanted."""
        signature = self.problem.signature
        own = "".join(x for n, x in enumerate(signature.inputs) if not self._follows(n))
        own *= self.operation.scatters
        pairs = zip(wanted, signature.outputs, strict=True)
        found = (scattered(split, [x for x in each if x[0] in own], axes) for each, axes in pairs)
        scatters = [_dividing(self.problem, x, mesh_sizes) for x in found]
        # Results that have the same axes may be made from the same sums, and so are sharded alike.
        return [scatters[signature.outputs.index(axes)] for axes in signature.outputs]

    def _specs(
        self, split: Split, scatters: Sequence[Split], make: Callable[..., Any]
    ) -> tuple[Any, Any]:
        signature, ends = self.problem.signature, [{**split, **x} for x in scatters]
        starts = (ends[0] if self._follows(n) else split for n in range(len(signature.inputs)))
        ins, outs = (
            [make(*entries_of(x, axes)) for x, axes in zip(splits, arrays, strict=True)]
            for splits, arrays in ((starts, signature.inputs), (ends, signature.outputs))
        )
        return tuple(ins), self._packed(outs)

    def _packed(self, results: list[Any]) -> Any:
        return results if self.operation.multiple_results else results[0]


def prime_mesh(devices: Sequence[Any], axis_sizes: Sequence[int]) -> jax.sharding.Mesh:
    """XLA may split an array by part of a mesh axis. Axes of prime sizes can name any part."""
    primes = [p for size in axis_sizes or [len(devices)] for p in _prime_factors(size)]
    return jax.sharding.Mesh(np.reshape(devices, primes), [f"_{n}" for n in range(len(primes))])


def rule_of(signature: Signature, whole: str) -> Any:
    """Makes XLA's sharding rule for a signature whose `whole` letters must not be split."""
    names = {c: f"i{number}" for number, c in enumerate(dict.fromkeys("".join(signature.arrays)))}
    operands, results = (
        tuple(custom.ArrayMapping(*map(names.__getitem__, axes)) for axes in arrays)
        for arrays in (signature.inputs, signature.outputs)
    )
    kept = tuple(name for letter, name in names.items() if letter in whole)
    return custom.SdyShardingRule(operands, results, need_replication_factors=kept)


def usable(problem: Problem, split: Split, mesh_sizes: Mapping[Any, int]) -> Split:
    """Keeps the letters that divide into equal shards, unless the kernel needs them whole."""
    # Where two letters share mesh axes, the operation makes its own exchange for the second.
    parted = {c: x for c, x in split.items() if c not in problem.whole or _is_shared(split, c)}
    return _dividing(problem, parted, mesh_sizes)


def entries_of(split: Split, axes: str) -> list[Any]:
    """Lists an array's mesh axes. Of two letters that share some, the first in `split` has them."""
    own = {c: x for c, x in split.items() if c in axes}
    return [None if _is_shared(own, c) else own.get(c) for c in axes]


def _is_shared(split: Split, letter: str) -> bool:
    """Says whether an earlier letter has this one's mesh axes."""
    return letter in split and next(c for c in split if split[c] == split[letter]) != letter


def _dividing(problem: Problem, split: Split, mesh_sizes: Mapping[Any, int]) -> Split:
    counts = {c: math.prod(mesh_sizes[axis] for axis in axes) for c, axes in split.items()}
    sizes = problem.sizes
    return {c: split[c] for c, n in counts.items() if c in sizes and n > 1 and sizes[c] % n == 0}


def _unscattered(x: jax.Array, axes: str, split: Split, scatter: Split) -> jax.ShapeDtypeStruct:
    counts = (jax.lax.axis_size(scatter.get(c, ())[len(split.get(c, ())) :]) for c in axes)
    return jax.ShapeDtypeStruct(tuple(map(operator.mul, x.shape, counts)), x.dtype)


def _prime_factors(n: int) -> list[int]:
    factor = next((p for p in range(2, math.isqrt(n) + 1) if n % p == 0), n)
    return [] if n == 1 else [factor, *_prime_factors(n // factor)]
