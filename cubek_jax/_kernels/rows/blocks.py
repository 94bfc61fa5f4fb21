"""This module launches blocks over an array's rows, and folds (reduces) along each row."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import indexing, launch, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import Registers, Starts
from cubek_jax._kernels.common.tile_ops import State
from cubek_jax._kernels.rows.geometry import Pass
from cubek_jax._kernels.rows.iterator import FlatRowIterator, RowIterator, RowTile


@dataclass(frozen=True)
class Fold:
    """A fold reduces a row to a state, which is a list of arrays."""

    identity: Sequence[tuple[Any, Any]]  # Each array of the state starts at a (value, dtype).
    read: Callable[[RowTile], State]
    combine: Callable[[State, State], State]
    along: Callable[..., State]


@dataclass(frozen=True)
class RowBlocks:
    each: Pass

    @cached_property
    def registers(self) -> Registers:
        return Registers(self.each.tile)

    def launch(
        self,
        visit: Callable[..., None],
        operands: Sequence[jax.Array],
        outs: Sequence[jax.ShapeDtypeStruct],
        name: str,
    ) -> Sequence[jax.Array]:
        """Launches a kernel whose blocks call `visit(iterator, split, *operands, *outs)`."""

        def body(*gmems: Ref) -> None:
            split, *numbers = indexing.unravel(lax.axis_index(launch.BLOCK), self.each.grid)
            self.registers.visit_own(
                dict(zip(self.each.rows.kept, numbers, strict=True)),
                lambda starts: visit(self._iterator(starts), split, *gmems),
            )

        blocks = math.prod(self.each.grid)
        arrays = launch.launch(body, *operands, *outs, name=name, blocks=blocks, approximate=True)
        return arrays[len(operands) :]

    def shape(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape in which the kernel takes an array that has these axes."""
        shape = tuple(self.each.rows.extents[axis] for axis in axes)
        is_flat = self.each.reads_flat_rows and self.each.rows.axis in axes
        return (math.prod(shape),) if is_flat else shape

    def arrange(self, x: jax.Array, operand: int) -> jax.Array:
        """Reshapes an operand for the kernel, and repeats it if `FlatRowIterator` needs that."""
        each, axes = self.each, self.each.rows.axes_of(operand)
        x = x.reshape(self.shape(axes))
        if each.reads_flat_rows and axes == [each.rows.axis]:
            return jnp.tile(x, min(each.tile.vector, each.rows.extents[0]))
        return x

    def fold(self, fold: Fold, iterator: RowIterator, split: Index) -> State:
        """Reduces this split's share of each row. Threads exchange values only at the end."""
        first, count, has_ends = iterator.split_range(self.each.blueprint.splits, split)

        def step(number: Index, state: State) -> State:
            parts = self._parts(fold.read(iterator.tile(first + number)))
            return list(functools.reduce(fold.combine, parts, state))

        def finish(registers: Registers, state: State) -> State:
            if iterator.axis not in registers.axes:
                return state
            size = state[0].shape[registers.axes.index(iterator.axis)]
            reduce = functools.partial(registers.reduce, axis=iterator.axis)
            return fold.along(state, reduce, lambda x: registers.broadcast(x, iterator.axis, size))

        start = self._parts([self.registers.full(*constant) for constant in fold.identity])[0]
        middle = finish(self.registers, lax.fori_loop(0, count, step, list(start)))
        ends = [
            [
                tile_ops.select(jnp.asarray(is_own), value, jnp.asarray(*constant))
                for value, constant in zip(
                    finish(end.registers, fold.read(end)), fold.identity, strict=True
                )
            ]
            for end, is_own in zip(iterator.ends(), has_ends, strict=False)
        ]
        return functools.reduce(fold.combine, [*ends[:1], middle, *ends[1:]])

    def store_per_row(
        self, gmem: Ref, iterator: RowIterator, split: Index, value: jax.Array
    ) -> None:
        self.registers.store(gmem.at[split], iterator.starts, self.each.rows.kept, value)

    def _parts(self, state: State) -> list[State]:
        """Cuts a state of several arrays into pieces one load wide, which saves registers."""
        tile, axis = self.each.tile, self.each.rows.axis
        if len(state) == 1 or tile.repeats[axis] == 1:
            return [state]
        at, size = self.registers.axes.index(axis), tile.shape[axis] // tile.repeats[axis]
        return list(zip(*(tile_ops.cut(x, at, size) for x in state), strict=True))

    def _iterator(self, starts: Starts) -> RowIterator:
        rows = self.each.rows
        if self.each.reads_flat_rows:
            return FlatRowIterator(self.registers, rows.axis, starts, rows.length)
        return RowIterator(self.registers, rows.axis, starts)
