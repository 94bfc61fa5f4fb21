"""Leaves a sum across devices undone, where `reduced` and `unreduced` shardings ask for that.

A sharded letter is cut in two, and the outer part counts the devices. A `reduced` operand is
broadcast along that part, so each device keeps its own gradient, and JAX's transpose of the
broadcast marks those as `unreduced`. To the primitive this is only one more `vmap`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._core import Signature
from cubek_jax._runtime.placement import MeshAxes, choose_split


def with_deferred_sums(
    bind: Callable[..., Any],
    operands: Sequence[jax.Array],
    unreduced: Collection[Any],
    *,
    signature: Signature,
    result_spec: Sequence[Any] = (),
    **params: Any,
) -> Any:
    """Calls `bind`. The result stays unreduced over `unreduced`, if those axes shard a sum."""
    specs = [jax.typeof(x).sharding.spec for x in operands]
    found = (unreduced or any(x.reduced for x in specs)) and _deferred_letter(
        signature, specs, result_spec, unreduced
    )
    if not found:
        return bind(*operands, signature=signature, result_spec=result_spec, **params)
    letter, axes = found
    mesh = next(x for x in (jax.typeof(x).sharding.mesh for x in operands) if x.explicit_axes)
    pairs = zip(operands, signature.inputs, strict=True)
    cut, positions = zip(*(_cut(x, own.find(letter), mesh, axes) for x, own in pairs), strict=True)
    spec = [None if c == letter else x for c, x in zip(signature.output, result_spec, strict=False)]
    # The new letter stands just before the old one in every array, so no reshape is a copy.
    batched = signature.batched(positions)
    new = batched.output[0]
    first, *further = (x.replace(letter, new + letter) for x in signature.outputs)
    at = max(first.find(new), 0)
    inner = Signature(batched.inputs, first, tuple(further)) if new in first else batched
    params |= {"signature": inner, "result_spec": (*spec[:at], axes, *spec[at:]) if spec else ()}
    results = with_deferred_sums(bind, cut, set(unreduced) - set(axes), **params)
    if new in first:
        leaves, tree = jax.tree.flatten(results)
        places = (x.index(letter) for x in signature.outputs)
        return jax.tree.unflatten(tree, list(map(_joined, leaves, places)))
    old = jax.typeof(results).sharding.spec
    total = jax.P(*old.partitions[1:], unreduced={*old.unreduced, *axes})
    return lax.reduce_sum(results, [0], out_sharding=jax.NamedSharding(mesh, total))


def addable(bias: jax.Array, total: jax.Array) -> jax.Array:
    """Broadcasts a `reduced` bias, which JAX refuses to add, so that its gradient still waits."""
    own, sharding = jax.typeof(bias).sharding, jax.typeof(total).sharding
    if not own.spec.reduced or own.spec.reduced == sharding.spec.reduced:
        return bias
    axes = {axis for entry in sharding.spec.partitions for axis in _without(entry, ()) or ()}
    is_within = jnp.broadcast_shapes(bias.shape, total.shape) == total.shape
    waiting = own.spec.reduced & axes if is_within else frozenset()
    bias = jax.sharding.reshard(bias, own.update(spec=own.spec.update(reduced=waiting)))
    return jnp.broadcast_to(bias, total.shape, out_sharding=sharding) if waiting else bias


def _deferred_letter(
    signature: Signature, specs: Sequence[Any], result_spec: Any, unreduced: Collection[Any]
) -> tuple[str, MeshAxes] | None:
    """Finds a letter whose sum should wait, in the result or in an operand's gradient."""
    if any(x.unreduced for x in specs):
        return None
    for letter, axes in choose_split(signature, [x.partitions for x in specs], result_spec).items():
        pairs = list(zip(signature.inputs, specs, strict=True))
        lacking = [spec for own, spec in pairs if letter not in own]
        is_kept = all(letter in x for x in signature.outputs)
        waits = any(set(axes) <= x.reduced for x in lacking) if is_kept else False
        if waits or (set(axes) <= set(unreduced) and not lacking):
            return letter, axes
    return None


def _cut(x: jax.Array, at: int, mesh: Any, axes: MeshAxes) -> tuple[jax.Array, int | None]:
    """Gives `x` an axis that counts the devices, if it needs one, and says where that is."""
    old, count = jax.typeof(x).sharding.spec, math.prod(mesh.shape[axis] for axis in axes)
    if at < 0 and not set(axes) <= old.reduced:
        return x, None
    entries = [_without(entry, axes) for entry in old.partitions]
    entries += [None] * (x.ndim - len(entries))
    before, after = entries[: max(at, 0)], entries[max(at, 0) :]
    sharding = jax.NamedSharding(
        mesh, jax.P(*before, axes, *after, reduced=old.reduced - set(axes))
    )
    if at < 0:
        return lax.broadcast(x, [count], out_sharding=sharding), 0
    shape = *x.shape[:at], count, x.shape[at] // count, *x.shape[at + 1 :]
    return lax.reshape(x, shape, out_sharding=sharding), at


def _without(entry: Any, axes: MeshAxes) -> MeshAxes | None:
    own = entry if isinstance(entry, tuple) else (entry,)
    return tuple(axis for axis in own if axis not in (None, *axes)) or None


def _joined(x: jax.Array, at: int) -> jax.Array:
    """Undoes `_cut`."""
    sharding = jax.typeof(x).sharding
    entries = sharding.spec.partitions
    spec = sharding.spec.update(partitions=(*entries[: at + 1], *entries[at + 2 :]))
    shape = *x.shape[:at], x.shape[at] * x.shape[at + 1], *x.shape[at + 2 :]
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))
