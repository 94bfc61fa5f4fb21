"""This kernel computes a norm or its gradient. Rows that fit in registers are read once.

shift = mean(x)                                     only if it centres
c = x - shift,  g = dy * scale                      and the sums of c, c^2, g and g c
normal = (c - mean(c)) * rstd                       mean(c) is what the shift's rounding left
dx = (g - mean(g) - normal * mean(g * normal)) * rstd
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from cubek_jax._kernels.common import indexing, launch, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref
from cubek_jax._kernels.common.registers import Registers, Starts
from cubek_jax._kernels.common.views import from_view
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint
from cubek_jax._kernels.rows.iterator import RowIterator, RowTile
from cubek_jax._ops.norm.geometry import Geometry
from cubek_jax._ops.norm.problem import FEATURES, NormProblem
from cubek_jax._ops.norm.reference import reference
from cubek_jax._runtime.frontend.arguments import broadcast, summed_to
from cubek_jax._runtime.target import KernelPlan

type Named = Mapping[str, jax.Array]

_ROWS, _COLUMNS = range(2)
_LARGEST = float(jnp.finfo(jnp.float32).max)


def run(plan: KernelPlan[NormProblem, ReduceBlueprint], *operands: jax.Array) -> list[jax.Array]:
    problem, geometry = plan.problem, Geometry(plan.problem, plan.blueprint)
    every, view = problem.outer + problem.inner + FEATURES, (problem.outer, *problem.rows.view)
    roles = zip((*problem.roles, "dy"), operands, problem.signature.inputs, strict=False)
    arrays = {
        role: _in_view(problem, x, axes, view if role in ("x", "dy") else view[::2])
        for role, x, axes in roles
        if not (role == "bias" and problem.is_gradient)
    }
    wanted = dict(zip(problem.moving or ["x"], problem.signature.outputs, strict=True))
    outs = dict.fromkeys(geometry.summed, jax.ShapeDtypeStruct(geometry.partial_shape, "float32"))
    if "x" in wanted:
        dtype = problem.out_dtype if len(wanted["x"]) == len(every) else "float32"
        outs["x"] = jax.ShapeDtypeStruct(problem.shape_of(view), dtype)
    name, blocks = plan.name.replace("norm", problem.kind, 1), math.prod(geometry.grid)
    body = functools.partial(_body, geometry)
    written: Named = {}
    if outs:
        _, written = launch.launch(body, arrays, outs, name=name, blocks=blocks, approximate=True)

    def result(at: int, role: str) -> jax.Array:
        if role not in written:
            return reference(problem, *operands)[at]
        x, own = written[role], view if role == "x" else view[::2]
        x = x if role == "x" else x.reshape(geometry.grid[0], -1, problem.rows.length).sum(1)
        x = from_view(x, own, axes := "".join(own), problem.sizes)
        return summed_to(x, axes, wanted[role]).astype(problem.result_dtypes[at])

    return [result(*each) for each in enumerate(wanted)]


def _in_view(problem: NormProblem, x: jax.Array, axes: str, view: tuple[str, ...]) -> jax.Array:
    every = "".join(view)
    return broadcast(x, axes, every, problem.shape_of(every)).reshape(problem.shape_of(view))


def _body(geometry: Geometry, arrays: Mapping[str, Ref], outs: Mapping[str, Ref]) -> None:
    registers, block = Registers(geometry.tile), lax.axis_index(launch.BLOCK)
    outer, number = indexing.unravel(block, geometry.grid)
    arrays = {role: x.at[outer] for role, x in arrays.items()}
    out = outs["x"].at[outer] if "x" in outs else None

    def rows(starts: Starts) -> _Rows:
        return _Rows(geometry, arrays, RowIterator(registers, _COLUMNS, starts))

    def visit(starts: Starts) -> None:
        rows(starts).write(out, None, ())

    if not geometry.summed:
        return registers.visit_own({_ROWS: number}, visit)
    down, origin = RowIterator(registers, _ROWS, {}), RowIterator(registers, _COLUMNS, {_ROWS: 0})
    first, count, _ = down.split_range(geometry.blueprint.splits, number)

    def step(done: Index, sums: Sequence[Named]) -> Sequence[Named]:
        tile = down.tile(first + done)
        return rows(tile.starts).write(out, tile.repeated, sums)

    zeros = [dict.fromkeys(geometry.summed, registers.full(0, jnp.float32))] * origin.tiles
    for across, sums in enumerate(lax.fori_loop(0, count, step, zeros)):
        for role, total in sums.items():
            origin.tile(across).store(outs[role].at[block], total)


@dataclass(frozen=True)
class _Rows:
    """Normalises one tile's rows. Each sweep reads them from registers, or else from memory."""

    geometry: Geometry
    arrays: Mapping[str, Ref]
    iterator: RowIterator

    def write(self, out: Ref, repeated: jax.Array | None, sums: Sequence[Named]) -> list[Named]:
        """Stores y or dx, and adds the rows that are not `repeated` to each tile's `sums`."""
        stats = self._statistics()

        def visit(tile: RowTile, given: Named) -> Named:
            results = self._results(tile, given, stats)
            if out is not None:
                tile.store(out, results["x"])
            return results

        if not self.geometry.holds_rows:
            # This goes backwards, since what was read last is the likeliest to be in the cache.
            tiles = self.iterator.tiles

            @pl.loop(0, tiles)
            def _(done: Index) -> None:
                visit(*self._load(tiles - 1 - done))

            return []
        results = [visit(*each) for each in self._held]
        return [
            {role: x + tile_ops.mask(new[role], repeated, 0) for role, x in old.items()}
            for old, new in zip(sums, results, strict=False)
        ]

    def _statistics(self) -> Named:
        problem = self.geometry.problem
        shift = self._means(lambda tile, given: {"shift": given["x"]}) if problem.centres else {}

        def terms(tile: RowTile, given: Named) -> Named:
            c = given["x"] - self._repeated(shift["shift"]) if shift else given["x"]
            found = {"c": c} if shift else {}
            if "x" in problem.moving:
                g = self._weighed(tile, given["dy"])
                found |= {"gc": g * c} | ({"g": g} if shift else {})
            return found | {"cc": c * c}

        means = dict(self._means(terms))
        if shift:
            square = jnp.minimum(means["c"] * means["c"], _LARGEST)  # Avoid inf - inf below.
            means["cc"] = jnp.maximum(means["cc"] - square, 0.0)
        rstd = lax.rsqrt(means.pop("cc") + problem.epsilon)
        if "gc" in means:
            means["gc"] = (means["gc"] - means["g"] * means["c"] if shift else means["gc"]) * rstd
        return {**means, **shift, "rstd": rstd}

    def _results(self, tile: RowTile, given: Named, per_row: Named) -> Named:
        problem, stats = self.geometry.problem, jax.tree.map(self._repeated, per_row)
        centred = given["x"] - stats["shift"] - stats["c"] if problem.centres else given["x"]
        normal = centred * stats["rstd"]
        if not problem.is_gradient:
            y = self._weighed(tile, normal)
            return {"x": y + self._weight(tile, "bias") if "bias" in self.arrays else y}
        results = {"scale": given["dy"] * normal, "bias": given["dy"]}
        if "x" in problem.moving:
            g = self._weighed(tile, given["dy"]) - normal * stats["gc"]
            results["x"] = (g - stats["g"] if problem.centres else g) * stats["rstd"]
        return results

    def _means(self, terms: Callable[[RowTile, Named], Named]) -> Named:
        def counted(tile: RowTile, given: Named) -> Named:
            return {k: tile_ops.mask(x, tile.repeated, 0) for k, x in terms(tile, given).items()}

        add = functools.partial(jax.tree.map, lax.add)
        if self.geometry.holds_rows:
            totals = functools.reduce(add, (counted(*each) for each in self._held))
        else:
            totals = lax.fori_loop(
                1,
                self.iterator.tiles,
                lambda number, totals: add(totals, counted(*self._load(number))),
                counted(*self._load(0)),
            )
        registers, share = self.iterator.registers, 1 / self.geometry.problem.rows.length
        return {k: registers.reduce(lax.reduce_sum, x, _COLUMNS) * share for k, x in totals.items()}

    def _load(self, number: Index) -> tuple[RowTile, Named]:
        tile, roles = self.iterator.tile(number), ("x", "dy")[: self.geometry.inputs]
        return tile, {x: tile.load(self.arrays[x], (_ROWS, _COLUMNS), jnp.float32) for x in roles}

    @functools.cached_property
    def _held(self) -> list[tuple[RowTile, Named]]:
        return list(map(self._load, range(self.iterator.tiles)))

    def _weighed(self, tile: RowTile, x: jax.Array) -> jax.Array:
        return x * self._weight(tile, "scale") if "scale" in self.arrays else x

    def _weight(self, tile: RowTile, role: str) -> jax.Array:
        return tile.load(self.arrays[role], (_COLUMNS,), jnp.float32)

    def _repeated(self, per_row: jax.Array) -> jax.Array:
        return self.iterator.registers.broadcast(per_row, _COLUMNS)
