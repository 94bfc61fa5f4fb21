"""Lays the arrays out for an attention kernel, runs it, and finishes what it leaves."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._kernels.common import exponentials, launch, tile_ops
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.launch import Ref, Sliced
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.sm90.pipeline import LEAN_REGISTERS, specialise
from cubek_jax._kernels.sm90.tile_queue import Assignment, TicketQueue, TileQueue
from cubek_jax._ops.attention import definitions, remainder
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.reference import Named
from cubek_jax._ops.attention.sm90 import backward, block_ranges, forward
from cubek_jax._ops.attention.sm90.arrays import FIELD, SPLIT
from cubek_jax._ops.attention.sm90.dq import DqExchange
from cubek_jax._ops.attention.sm90.geometry import Geometry
from cubek_jax._ops.attention.sm90.producer import Producer
from cubek_jax._ops.attention.sm90.scheduler import Scheduler
from cubek_jax._ops.attention.sm90.shared import Consumer, SharedStorage
from cubek_jax._ops.attention.sm90.specs import FORWARD
from cubek_jax._runtime.arguments import broadcast
from cubek_jax._runtime.rounding import rounded
from cubek_jax._runtime.target import KernelPlan


def run(
    plan: KernelPlan[AttentionProblem, AttentionBlueprint], *operands: jax.Array
) -> list[jax.Array]:
    problem, geometry = plan.problem, Geometry(plan.problem, plan.blueprint, plan.device)
    wholes = dict(zip(problem.roles, operands, strict=True))
    given = wholes | {
        role: wholes[role][part.box]
        for role, part in zip(problem.roles, problem.slices, strict=False)
        if part
    }
    arrays = {
        role: _laid_out(geometry, role, x, wholes[role])
        for role, x in given.items()
        if role in geometry.operands
    }
    if "statistics" in geometry.operands:
        arrays["statistics"] = _statistics(geometry, given)
    if "ranges" in geometry.operands:
        arrays["ranges"] = block_ranges.ranges(geometry, arrays)
    written = _launch(geometry, plan.name, arrays)
    if geometry.spec is FORWARD:
        return _finish_forward(geometry, given, written)
    if geometry.spec.adds_dq and problem.scale:
        written = {**written, "dq": written["dq"] * problem.scale}
    gradients = zip(geometry.results, problem.signature.outputs, problem.result_dtypes, strict=True)
    return [_in_axes(geometry, x, written[x], axes).sum(0).astype(to) for x, axes, to in gradients]


def _laid_out(geometry: Geometry, role: str, x: jax.Array, whole: jax.Array) -> Any:
    array, axes = geometry.operands[role], geometry.problem.axes(role)
    if role in geometry.moved_by_threads:
        return x.ravel()
    if part := geometry.slice_of(role):
        return Sliced(whole=whole.reshape(part.whole), box=part.box)
    lacking = "".join(c for c in "".join(array.view) if c not in axes)  # Only a vector lacks any.
    x = jax.lax.broadcast(x, [geometry.extent(c) for c in lacking])
    if role == "bias" and x.dtype != array.dtype:
        x = rounded(x, x.dtype)
    # A new id in the padding would make the last block seem to belong to another document.
    mode = "edge" if role in geometry.vector_masks else "constant"
    x = x if (x.dtype, array.dtype) == (jnp.bool_, "int8") else x.astype(array.dtype)
    return pad_to(to_view(x, lacking + axes, array.view), array.shape, mode)


def _statistics(geometry: Geometry, given: Named) -> jax.Array:
    """`STATISTICS`. Each kernel of a backward pass asks for the same, and XLA computes it once."""
    problem, array = geometry.problem, geometry.operands["statistics"]
    roles = "cotangent", "out", "remainder", "lse_cotangent", "row_max", "log_row_sum"
    axes = "".join(dict.fromkeys("".join(map(problem.axes, roles)).replace("e", "")))

    def widened(role: str) -> jax.Array:
        target = axes + "e" if "e" in problem.axes(role) else axes
        x = rounded(given[role], given[role].dtype)
        return broadcast(x, problem.axes(role), target, tuple(map(geometry.extent, target)))

    cotangent, out, rest, lse_cotangent, row_max, log_row_sum = map(widened, roles)
    # D = rowsum(dO * O) - dL
    delta = (cotangent * remainder.precise_output(out, rest)).sum(-1) - lse_cotangent
    fields = row_max, log_row_sum * exponentials.LOG2_E, delta
    stacked = jnp.stack([tile_ops.mask(x, row_max == -jnp.inf, 0) for x in fields])
    return pad_to(to_view(stacked, FIELD + axes, array.view), array.shape)


def _launch(geometry: Geometry, name: str, arrays: Named) -> Named:
    grid = {"tiles": geometry.work_tiles, "blocks": geometry.blocks}
    queue = TileQueue(**grid)
    if geometry.draws_tickets:
        queue = TicketQueue.create(**grid, consumers=geometry.consumers)
    *_, written = launch.launch(
        _body,
        queue,
        Scheduler(geometry=geometry, operands=arrays),
        SharedStorage.create(geometry),
        DqExchange.create(geometry) if geometry.spec.adds_dq else None,
        {name: _result(geometry, name) for name in geometry.results},
        name=name,
        blocks=geometry.blocks,
        warpgroups=geometry.consumers + 1,
        approximate=True,
    )
    return written


def _result(geometry: Geometry, name: str) -> jax.ShapeDtypeStruct:
    array, flat = geometry.results[name], (geometry.extent(geometry.problem.signature.output),)
    shape = flat if name in geometry.moved_by_threads else array.shape
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _body(
    queue: TileQueue,
    scheduler: Scheduler,
    shared: SharedStorage,
    exchange: DqExchange | None,
    results: Mapping[str, Ref],
) -> None:
    geometry, count = scheduler.geometry, scheduler.geometry.consumers

    def produce() -> None:
        producer = Producer(geometry, scheduler, shared)
        load = functools.partial(exchange.produce, producer, results["dq"]) if exchange else None
        queue.for_each(load or producer.load, is_producer=True)

    def take(warpgroup: Index, assignment: Assignment) -> Index:
        position = scheduler.locate(assignment.tile)
        consumer = Consumer(geometry, scheduler, shared, results, warpgroup, position, assignment)
        is_forward = geometry.spec is FORWARD
        steps = forward.consume(consumer) if is_forward else backward.consume(consumer, exchange)
        consumer.release_rows()
        return steps

    def consume(warpgroup: Index) -> None:
        with shared.ping_pong.playing(warpgroup) if shared.ping_pong else contextlib.nullcontext():
            queue.for_each(functools.partial(take, warpgroup), is_producer=False)

    specialise(count, producer=produce, consumer=consume, registers=LEAN_REGISTERS[count])


def _in_axes(geometry: Geometry, name: str, x: jax.Array, axes: str) -> jax.Array:
    """A result without its padding, as [parts to be merged, *axes]."""
    if name in geometry.moved_by_threads:
        return x.reshape(1, *map(geometry.extent, axes))
    view = geometry.results[name].view
    sizes = geometry.problem.sizes | {SPLIT: geometry.blueprint.splits}
    parts = "".join(c for c in "".join(view) if c not in axes)
    x = x[tuple(slice(geometry.size(axis)) for axis in view)]
    return from_view(x, view, parts + axes, sizes).reshape(-1, *map(sizes.get, axes))


def _finish_forward(geometry: Geometry, given: Named, written: Named) -> list[jax.Array]:
    problem = geometry.problem
    out_axes, axes, *_ = problem.signature.outputs
    parts = [
        _in_axes(geometry, x, written[x], out_axes) for x in ("out", "remainder") if x in written
    ]
    row_maxes, log_row_sums = (
        _in_axes(geometry, x, written[x], axes) for x in ("row_max", "log_row_sum")
    )
    softmax_scale = definitions.softmax_scale_per_query(problem, given)
    (out, *remainders), row_max, log_row_sum = (x[0] for x in parts), row_maxes[0], log_row_sums[0]
    if len(row_maxes) > 1:
        row_max, log_row_sum, log_shares = exponentials.merge_logs(
            row_maxes, log_row_sums, softmax_scale
        )
        shares = exponentials.shares(log_shares)
        shares = broadcast(shares, SPLIT + axes, SPLIT + out_axes, parts[0].shape)
        out, *remainders = remainder.merged(parts, lambda x: (x * shares).sum(0), problem.out_dtype)
    return [out, row_max * softmax_scale + log_row_sum, row_max, log_row_sum, *remainders]
