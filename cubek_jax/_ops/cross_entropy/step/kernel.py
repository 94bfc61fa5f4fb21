"""Runs a step: for each chunk of tokens, three matmuls and one pass over the logits' gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cubek_jax._kernels.common import exponentials, tile_ops
from cubek_jax._kernels.common.launch import Updated
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._ops.cross_entropy import reference, statistics
from cubek_jax._ops.cross_entropy.problem import FEATURES, VOCABULARY
from cubek_jax._ops.cross_entropy.step.problem import STATISTICS, StepProblem
from cubek_jax._ops.cross_entropy.step.reference import cotangents, per_token
from cubek_jax._ops.cross_entropy.step.rescaling import rescaled
from cubek_jax._ops.cross_entropy.step.schedule import Schedule, schedule_of
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.reference import apply_epilogue
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._runtime.target import KernelPlan

type Plan = KernelPlan[StepProblem, MatmulBlueprint]
type Arrays = list[jax.Array]


def run(plan: Plan, *operands: jax.Array) -> Arrays:
    schedule = schedule_of(plan.problem, plan.device, plan.blueprint.tile_matmul)
    return _for_each_member(plan, schedule, operands)


def _for_each_member(plan: Plan, schedule: Schedule, operands: Sequence[jax.Array]) -> Arrays:
    """Loops over the problem's stack, so that one member's chunk is held at a time."""
    problem, signature = plan.problem, plan.problem.signature
    if not (letter := problem.stack[:1]):
        return _for_each_chunk(plan, schedule, operands)

    def member(number: jax.Array) -> Arrays:
        own = [
            lax.dynamic_index_in_dim(x, number, axes.index(letter), False) if letter in axes else x
            for x, axes in zip(operands, signature.inputs, strict=True)
        ]
        return _for_each_member(replace(plan, problem=problem.without(letter)), schedule, own)

    results = zip(
        lax.map(member, jnp.arange(problem.sizes[letter])), signature.outputs, strict=True
    )
    return [jnp.moveaxis(x, 0, axes.index(letter)) for x, axes in results]


def _for_each_chunk(plan: Plan, schedule: Schedule, operands: Sequence[jax.Array]) -> Arrays:
    problem, size, count = plan.problem, schedule.chunk, schedule.count
    rows, matrix, wanted = problem.row_count, (problem.rows, FEATURES), problem.wanted
    arrays = [to_view(operands[0], problem.signature.inputs[0], matrix)]
    arrays += [x.ravel() for x in per_token(problem, operands, problem.rows)]
    chunks = _Chunks.of(plan, schedule, operands[1])
    if count == 1:
        # A token of zeros would make NaNs of a weight that no real token's loss minds.
        padded = (pad_to(x, (size, *x.shape[1:]), "edge") for x in arrays)
        results, totals = chunks.run(rows, True, chunks.no_totals(), *padded)
        results = [x[:rows] for x in results]
    else:

        def step(number: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            # The first chunk overlaps the second, which overwrites its results for those tokens.
            end = rows - (count - 1 - number) * size
            start = jnp.maximum(end - size, 0)
            own = (lax.dynamic_slice_in_dim(x, start, size) for x in arrays)
            found, totals = chunks.run(end - start, number == 0, carry[1], *own)
            pairs = zip(carry[0], found, strict=True)
            return [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs], totals

        results = [lax.empty(arrays[0].shape, wanted[0][1])] if 0 in wanted else []
        results += [lax.empty((rows,), jnp.float32)] * STATISTICS
        results, totals = lax.fori_loop(0, count, step, (results, chunks.no_totals()))
    gradients = (
        {0: from_view(results[0], matrix, wanted[0][0], problem.sizes)} if 0 in wanted else {}
    )
    if 1 in wanted:
        axes, dtype = wanted[1]
        gradients[1] = totals[0][tuple(map(slice, problem.shape_of(axes)))].astype(dtype)
    vectors = zip(results[-STATISTICS:], problem.signature.outputs[-STATISTICS:], strict=True)
    return [
        *(gradients[at] for at in problem.wrt),
        *(from_view(x, (problem.rows,), axes, problem.sizes) for x, axes in vectors),
    ]


@dataclass(frozen=True)
class _Chunks:
    """Holds what every chunk shares, so that XLA copies the weight once if it must."""

    plan: Plan
    schedule: Schedule
    weights: list[Any]  # They are laid out for the logits' matmul, and for that of dx if any.
    centre: jax.Array

    @classmethod
    def of(cls, plan: Plan, schedule: Schedule, weight: jax.Array) -> "_Chunks":
        geometries = filter(None, [schedule.to_logits(plan.blueprint), schedule.to_x])
        weights = [_laid_out(x, 1, weight) for x in geometries]
        centre = reference.centre_of(weight, plan.problem.signature.inputs[1].index(VOCABULARY))
        return cls(plan, schedule, weights, centre.astype(jnp.float32))

    def no_totals(self) -> Arrays:
        """Returns dw's totals before the first chunk, which ignores what they hold."""
        schedule = self.schedule
        if schedule.totals:
            return [lax.empty(schedule.total_shape, x) for x in schedule.totals]
        return [lax.empty(x.problem.result.shape, "float32") for x in [schedule.to_weight] if x]

    def run(
        self, own: Any, is_first: Any, totals: Arrays, x: jax.Array, *vectors: jax.Array
    ) -> tuple[Arrays, Arrays]:
        """Returns a chunk's dx if any and its statistics, and dw's totals with its `own` tokens."""
        problem, schedule, (labels, *others) = self.plan.problem, self.schedule, vectors
        geometry = schedule.to_logits(self.plan.blueprint)
        *partials, kept = self._forward(geometry, x, labels)
        partials = [each[:, : schedule.chunk] for each in partials]
        found = reference.merged(*partials[:STATISTICS])
        _, chosen, row_max = found = reference.merged_over(problem.vocabulary_axes, found)
        is_other = lax.iota(jnp.int32, schedule.chunk) >= own
        every = (
            jnp.broadcast_to(y, is_other.shape) for y in cotangents(problem, [*found, *others])
        )
        changes = [tile_ops.mask(y, is_other, 0) for y in every]
        scale = reference.f16_scale(changes, 1) if schedule.is_scaled else jnp.float32(1)
        d_sum, d_chosen = (each * scale for each in changes)
        gaps = exponentials.gap(partials[2], jnp.broadcast_to(row_max, partials[2].shape))
        scales, words = jnp.exp(gaps) * d_sum, problem.sizes[VOCABULARY]
        slope = _slope(chosen, problem.soft_cap)
        at_label = reference.at_label(chosen, row_max, d_sum, d_chosen) * slope
        name, width = f"{self.plan.name}_rescale", geometry.warpgroup_tile[1]
        dz, rounded = rescaled(name, kept, scales, labels, at_label, width=width, words=words)
        if not schedule.to_x:
            return found, self._added(totals, is_first, dz, x, 1 / scale)
        dx = self._multiply(
            schedule.to_x, "dx", self._as_factor(schedule.to_x, dz), self.weights[1]
        )
        if problem.keeps_rounding_errors:  # `_times_centre`, in the reference, says why.
            exact = (scales * partials[3 if problem.soft_cap else 0]).sum(0)
            exact += tile_ops.mask(d_chosen * slope, (labels < 0) | (labels >= words), 0)
            dx += jnp.outer(exact - rounded, self.centre)
        dx, dtype = dx[: problem.row_count] / scale, problem.wanted[0][1]
        if problem.sums_dx:
            axes = problem.vocabulary_axes
            add = functools.partial(lax.psum, axis_name=axes)
            dx = reference.summed_dx(dx, 1, self.centre, axes, dtype, add)
        dx = dx.astype(dtype)
        if schedule.to_weight:
            if schedule.count == 1:  # Once dx is done, dw may take the place of a gathered weight.
                dx, dz = lax.optimization_barrier((dx, dz))
            totals = self._added(totals, is_first, dz, x, 1 / scale)
        return [dx, *found], totals

    def _forward(self, geometry: Geometry, x: jax.Array, labels: jax.Array) -> Arrays:
        kept = jax.ShapeDtypeStruct(self.schedule.kept_shape, x.dtype)
        keeper = replace(parts.epilogue(geometry, results=[kept]), dtype=x.dtype.name)
        epilogue = statistics.epilogue(geometry, labels, self.plan.problem.soft_cap, keeper)
        mainloop = parts.mainloop(geometry, _laid_out(geometry, 0, x), self.weights[0])
        return parts.gemm(geometry, self.plan.name, mainloop, epilogue)

    def _added(
        self, totals: Arrays, is_first: Any, dz: jax.Array, x: jax.Array, factor: jax.Array
    ) -> Arrays:
        schedule, planned = self.schedule, self.schedule.to_weight
        assert planned
        scalars = [factor] * schedule.is_scaled
        epilogue = _Accumulate(schedule.is_scaled) if scalars or schedule.totals else Epilogue()
        product = replace(planned.problem, epilogue=epilogue)
        geometry = Geometry(product, planned.device, planned.blueprint, planned.variant)
        factors = self._as_factor(geometry, dz), _laid_out(geometry, 1, x)
        if not schedule.totals:
            dw = self._multiply(geometry, "dw", *factors, *scalars)
            return [dw if schedule.count == 1 else dw + tile_ops.mask(totals[0], is_first, 0)]
        updated = list(map(Updated, totals))
        writer = parts.epilogue(geometry, [*scalars, jnp.float32(is_first), *updated], updated)
        mainloop = parts.mainloop(geometry, *(factors[n] for n in geometry.numbers))
        return parts.gemm(geometry, f"{self.plan.name}_dw", mainloop, writer)

    def _multiply(self, geometry: Geometry, name: str, *operands: Any) -> jax.Array:
        """Runs a matmul whose two factors are laid out already."""
        (a, b), others = (operands[n] for n in geometry.numbers), operands[2:]
        scalars = parts.lay_out_for_epilogue(geometry, others)
        (out,) = geometry.backend.kernel.matmul(geometry, f"{self.plan.name}_{name}", a, b, scalars)
        out = parts.as_product(geometry, out)
        return out if geometry.fuses_epilogue else apply_epilogue(geometry.problem, out, *others)

    def _as_factor(self, geometry: Geometry, dz: jax.Array) -> Any:
        if self.schedule.reads_as_kept(geometry, geometry.arrays[geometry.numbers.index(0)]):
            return dz
        return _laid_out(geometry, 0, dz[:, : self.plan.problem.sizes[VOCABULARY]])


def _slope(capped: jax.Array, soft_cap: float | None) -> jax.Array | float:
    """Returns a soft cap's slope from its result. Unlike `1 - (z / cap)**2`, it is 0 at the cap."""
    if not soft_cap:
        return 1.0
    room = (soft_cap - abs(capped)) / soft_cap
    return room * (2 - room)


def _laid_out(geometry: Geometry, number: int, x: jax.Array) -> Any:
    return parts.laid_out(geometry, geometry.arrays[geometry.numbers.index(number)], [x, x])


@dataclass(frozen=True)
class _Accumulate(Epilogue):
    """Adds a chunk's dw to its totals. With two, the second keeps what rounding the first drops."""

    is_scaled: bool  # If so, the first operand is a factor. Then come `is_first` and the totals.

    def apply(self, total: jax.Array, *operands: jax.Array) -> Any:
        if self.is_scaled:
            total, operands = total * operands[0], operands[1:]
        if not operands:
            return total
        is_first, *totals = operands
        total += tile_ops.mask(functools.reduce(lax.add, totals), is_first != 0, 0)
        if len(totals) == 1:
            return total
        return [total, total - total.astype(jnp.bfloat16).astype(total.dtype)]
