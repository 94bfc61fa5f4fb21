"""This module moves a call's arrays as a `Layout` says, on each device of a `shard_map`.

An array with queries arrives as a shard of them, beside all the keys if it has those too. Any other
array with keys arrives as a shard of those. Every move is linear, and a result goes back by the
transpose of the move that would bring it. So the same code serves outputs and gradients.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax._compat.sharding import in_mesh_order
from cubek_jax._core import ArrayType
from cubek_jax._ops.attention.arguments import Operand, Operands
from cubek_jax._ops.attention.context import positions
from cubek_jax._ops.attention.context.layout import Layout, choose, has_heads
from cubek_jax._ops.attention.problem import DIAGONALS, AttentionProblem
from cubek_jax._runtime.notes import noted
from cubek_jax._runtime.placement import MeshAxes

type Local = Callable[[Operands], Sequence[jax.Array]]  # It computes one call on one device.
type Pieces = list[jax.Array]


def for_shard(problem: AttentionProblem, axes: MeshAxes) -> "Exchange":
    """Plans the exchange for a problem that has the shapes of one device's arrays."""
    devices = lax.axis_size(axes)
    sizes = problem.sizes | {
        side: problem.operand(role).shape[problem.axes(role).index(side)] * devices
        for role, side in (("query", "t"), ("key", "s"))
    }
    pairs = zip(problem.signature.inputs, problem.operands, strict=True)
    operands = tuple(ArrayType(tuple(sizes[c] for c in own), x.dtype) for own, x in pairs)
    return Exchange(choose(replace(problem, operands=operands), devices), axes)


def side_of(axes: str) -> str:
    """Returns the letter along which an array is sharded, or "" if it has no length."""
    return next((c for c in "ts" if c in axes), "")


@dataclass(frozen=True)
class Exchange:
    layout: Layout
    mesh_axes: MeshAxes

    def run(
        self, local: Local, given: Operands, outputs: Sequence[str], saving: Any = None
    ) -> list[jax.Array]:
        """Returns this device's shard of each result, or its term of one that has no length.

        With the checkpoint policy `saving`, a backward pass gathers the keys again. Otherwise every
        layer would keep those of the whole sequence.
        """
        letters = {role: x.axes for role, x in given.items()}
        step: Callable[..., Any] = functools.partial(self._round, local, letters, outputs)
        if saving and self.layout.holds_all_keys:
            step = jax.checkpoint(step, policy=saving)
        dealt = {role: self._dealt(*x) for role, x in given.items()}
        results = _in_rounds(step, self.layout.rounds, dealt, letters, outputs)
        return list(map(self._returned, results, outputs))

    def _round(
        self,
        local: Local,
        letters: Mapping[str, str],
        outputs: Sequence[str],
        dealt: Mapping[str, Pieces],
    ) -> list[Pieces]:
        """Fetches the keys of the heads in `dealt`, and makes a call for each piece of queries."""
        layout, results = self.layout, []
        reached = {role: self._reaching(x, letters[role]) for role, x in dealt.items()}
        for piece in range(layout.pieces):
            given = {role: Operand(x[piece], letters[role]) for role, x in reached.items()}
            firsts = layout.first_query(self._span(), piece), self._first_key()
            with jax.named_scope(noted(str(layout))):
                results.append(local(positions.counted_from(layout.problem, given, *firsts)))
        return list(map(self._withdrawn, map(list, zip(*results, strict=True)), outputs))

    def _dealt(self, x: jax.Array, axes: str) -> Pieces:
        """Gives a device its heads of its team's span, and then its pieces of any queries."""
        layout = self.layout
        x = self._shared_by_team(x, axes) if layout.team > 1 else x
        if "t" not in axes:
            return [x]
        return [
            self._from_spans(part, {to: layout.source(to, piece) for to in range(layout.spans)})
            for piece, part in enumerate(lax.split(x, layout.piece_sizes, axes.index("t")))
        ]

    def _returned(self, pieces: Pieces, axes: str) -> jax.Array:
        """Applies the transpose of `_dealt`."""
        sizes, side = self.layout.problem.sizes, side_of(axes)
        shape = [sizes[c] // (self.layout.devices if c == side else 1) for c in axes]
        like = jnp.zeros_like(pieces[0], shape=shape)
        return jax.linear_transpose(lambda x: self._dealt(x, axes), like)(pieces)[0]

    def _shared_by_team(self, x: jax.Array, axes: str) -> jax.Array:
        layout, side = self.layout, side_of(axes)
        teams = self._groups(lambda device: device // layout.team)
        if not has_heads(axes):
            return self._gathered(x, axes.index(side), teams) if side else x
        # An option's array has no axis of key heads if there is only one.
        heads = axes.index("k" if "k" in axes else "g")
        x = _with_copies(x, axes, layout.copies) if "k" in axes else x
        if side:
            at = axes.index(side)
            return lax.all_to_all(x, self.mesh_axes, heads, at, axis_index_groups=teams, tiled=True)
        count, member = x.shape[heads] // layout.team, lax.axis_index(self.mesh_axes) % layout.team
        return lax.dynamic_slice_in_dim(x, member * count, count, heads)

    def _reaching(self, pieces: Pieces, axes: str) -> Pieces:
        """Returns what each piece's call reads of an array: its keys, or its diagonals."""
        layout, first_key = self.layout, self._first_key()
        if "t" in axes:
            if "s" not in axes or layout.keys == layout.problem.sizes["s"]:
                return pieces
            at = axes.index("s")
            return [lax.dynamic_slice_in_dim(x, first_key, layout.keys, at) for x in pieces]
        (x,) = pieces
        if DIAGONALS in axes:
            return [self._diagonals(x, axes.index(DIAGONALS), n) for n in range(layout.pieces)]
        if "s" in axes and layout.has_halo:
            x = self._with_halo(x, axes.index("s"))
        elif "s" in axes and layout.spans > 1:
            x = self._gathered(x, axes.index("s"), self._groups(lambda at: at % layout.team))
        return [x] * layout.pieces

    def _withdrawn(self, pieces: Pieces, axes: str) -> Pieces:
        """Applies the transpose of `_reaching`."""
        whole, has_queries = self.layout.problem.sizes, "t" in axes
        sizes = {"s": whole["s"] if has_queries else self.layout.span("s")}
        sizes[DIAGONALS] = whole["t"] + whole["s"] - 1
        like = [
            jnp.zeros_like(x, shape=tuple(map(sizes.get, axes, x.shape)))
            for x in (pieces if has_queries else pieces[:1])
        ]
        return jax.linear_transpose(lambda x: self._reaching(x, axes), like)(pieces)[0]

    def _diagonals(self, x: jax.Array, at: int, piece: int) -> jax.Array:
        layout, queries = self.layout, self.layout.piece_sizes[piece]
        later = layout.problem.sizes["t"] - layout.first_query(self._span(), piece) - queries
        return lax.dynamic_slice_in_dim(x, self._first_key() + later, queries + layout.keys - 1, at)

    def _with_halo(self, x: jax.Array, at: int) -> jax.Array:
        """Returns `layout.keys` keys from `_first_key` on. Those out of reach may be zeros."""
        layout, parts = self.layout, [x]
        (left, right), size = layout.halo, layout.span("s")
        for hops in range(1, math.ceil(left / size) + 1):
            last = lax.slice_in_dim(x, max(hops * size - left, 0), size, axis=at)
            sources = {to: to - hops for to in range(hops, layout.spans)}
            parts.insert(0, self._from_spans(last, sources))
        for hops in range(1, math.ceil(right / size) + 1):
            first = lax.slice_in_dim(x, 0, min(right - (hops - 1) * size, size), axis=at)
            parts.append(
                self._from_spans(first, {to: to + hops for to in range(layout.spans - hops)})
            )
        # At either end the halo hangs over the sequence, and is cut off.
        shape = *x.shape[:at], left + layout.keys + right, *x.shape[at + 1 :]
        start = self._span() * size - self._first_key()
        placed = lax.dynamic_update_slice_in_dim(
            jnp.zeros_like(x, shape=shape), lax.concatenate(parts, at), start, at
        )
        return lax.slice_in_dim(placed, left, left + layout.keys, axis=at)

    def _span(self) -> jax.Array | int:
        return lax.axis_index(self.mesh_axes) // self.layout.team if self.layout.spans > 1 else 0

    def _first_key(self) -> jax.Array | int:
        layout = self.layout
        if not (spare := layout.problem.sizes["s"] - layout.keys):
            return 0
        return jnp.clip(self._span() * layout.span("s") - layout.halo[0], 0, spare)

    def _from_spans(self, x: jax.Array, sources: Mapping[int, int]) -> jax.Array:
        """Gives each span the `x` of its source, for the same heads, or zeros if it has none."""
        if all(to == source for to, source in sources.items()):
            return x
        team = self.layout.team
        pairs = [(a * team + n, b * team + n) for b, a in sources.items() for n in range(team)]
        # `ppermute` takes axes only in the mesh's order, which numbers the devices differently.
        axes = in_mesh_order(self.mesh_axes)
        numbers = np.arange(self.layout.devices).reshape([lax.axis_size(axis) for axis in axes])
        number = numbers.transpose([axes.index(axis) for axis in self.mesh_axes]).ravel().tolist()
        return lax.ppermute(x, axes, [(number[a], number[b]) for a, b in pairs])

    def _gathered(self, x: jax.Array, at: int, groups: Any) -> jax.Array:
        return lax.all_gather(x, self.mesh_axes, axis=at, axis_index_groups=groups, tiled=True)

    def _groups(self, number_of: Callable[[int], int]) -> list[list[int]] | None:
        """Groups the devices that have the same number. None stands for one group of them all."""
        groups: dict[int, list[int]] = {}
        for device in range(self.layout.devices):
            groups.setdefault(number_of(device), []).append(device)
        return list(groups.values()) if len(groups) > 1 else None


def _with_copies(x: jax.Array, axes: str, copies: int) -> jax.Array:
    """Makes `copies` key heads of each one, which share its query heads among them."""
    heads = axes.index("k")
    if copies == 1:
        return x
    if "g" in axes:
        parts = jnp.split(x, copies, axes.index("g"))
        return lax.collapse(jnp.stack(parts, heads + 1), heads, heads + 2)
    return jnp.repeat(x, copies, heads)


def _in_rounds(
    step: Callable[[Mapping[str, Pieces]], list[Pieces]],
    rounds: int,
    dealt: Mapping[str, Pieces],
    letters: Mapping[str, str],
    outputs: Sequence[str],
) -> list[Pieces]:
    """Runs `step` on a few key heads at a time. It is a loop, so XLA cannot overlap the rounds."""
    if rounds == 1:
        return step(dealt)

    def stacked(x: jax.Array, at: int) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:at], rounds, -1, *x.shape[at + 1 :]), at, 0)

    def joined(x: jax.Array, axes: str) -> jax.Array:
        at = axes.find("k")
        return x.sum(0) if at < 0 else lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2)

    mapped = {
        role: [stacked(x, axes.index("k")) for x in dealt[role]]
        for role, axes in letters.items()
        if "k" in axes
    }
    results = lax.map(lambda own: step({**dealt, **own}), mapped)
    return [[joined(x, axes) for x in each] for each, axes in zip(results, outputs, strict=True)]
