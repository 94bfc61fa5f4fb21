"""Lays the arrays out for an attention kernel, runs it, and finishes what it leaves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch import budgets
from cubek_jax._core.plan import KernelPlan
from cubek_jax._kernels.common import exponentials, launch, tile_ops
from cubek_jax._kernels.common.launch import Index, Ref
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.sm90 import pipeline, tma
from cubek_jax._ops.attention import definitions, remainder
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.reference import Named
from cubek_jax._ops.attention.sm90 import backward, block_ranges, forward, producer
from cubek_jax._ops.attention.sm90.arrays import FIELD, SPLIT
from cubek_jax._ops.attention.sm90.geometry import Buffer, Geometry
from cubek_jax._ops.attention.sm90.scheduler import Refs, Walk
from cubek_jax._ops.attention.sm90.scores import Worker
from cubek_jax._runtime.arguments import broadcast
from cubek_jax._runtime.rounding import rounded


def run(
    plan: KernelPlan[AttentionProblem, AttentionBlueprint], *operands: jax.Array
) -> list[jax.Array]:
    problem, geometry = plan.problem, Geometry(plan.problem, plan.blueprint, plan.device)
    given = dict(zip(problem.roles, operands, strict=True))
    arrays = {
        role: _laid_out(geometry, role, x) for role, x in given.items() if role in geometry.operands
    }
    if "statistics" in geometry.operands:
        arrays["statistics"] = _statistics(geometry, given)
    if "ranges" in geometry.operands:
        arrays["ranges"] = block_ranges.ranges(geometry, arrays)
    written = _launch(geometry, plan.name, arrays)
    if geometry.is_forward:
        return _finish_forward(geometry, given, written)
    return [
        _in_axes(geometry, name, written[name], axes).sum(0).astype(dtype)
        for (name, axes), dtype in zip(
            geometry.products.items(), problem.result_dtypes, strict=True
        )
    ]


def _laid_out(geometry: Geometry, role: str, x: jax.Array) -> jax.Array:
    array, axes = geometry.operands[role], geometry.problem.axes(role)
    lacking = "".join(c for c in "".join(array.view) if c not in axes)  # Only a vector lacks any.
    x = jax.lax.broadcast(x, [geometry.extent(c) for c in lacking])
    if role == "bias" and x.dtype != array.dtype:
        x = rounded(x, x.dtype)
    # A new id in the padding would make the last block seem to belong to another document.
    mode = "edge" if role in geometry.vector_masks else "constant"
    return pad_to(to_view(x.astype(array.dtype), lacking + axes, array.view), array.shape, mode)


def _statistics(geometry: Geometry, given: Named) -> jax.Array:
    """Each kernel of a backward pass asks for the same, and XLA computes it once."""
    problem, array = geometry.problem, geometry.operands["statistics"]
    roles = "cotangent", "out", "remainder", "lse_cotangent", "top", "log_total"
    axes = "".join(dict.fromkeys("".join(map(problem.axes, roles)).replace("e", "")))

    def widened(role: str) -> jax.Array:
        target = axes + "e" * ("e" in problem.axes(role))
        x = rounded(given[role], given[role].dtype)
        return broadcast(x, problem.axes(role), target, tuple(map(geometry.extent, target)))

    cotangent, out, rest, lse_cotangent, row_max, log_row_sum = map(widened, roles)
    delta = (cotangent * remainder.precise_output(out, rest)).sum(-1) - lse_cotangent
    fields = row_max, log_row_sum * exponentials.LOG2_E, delta
    stacked = jnp.stack([tile_ops.mask(x, row_max == -jnp.inf, 0) for x in fields])
    return pad_to(to_view(stacked, FIELD + axes, array.view), array.shape)


def _launch(geometry: Geometry, name: str, arrays: Named) -> Named:
    warpgroups = geometry.warpgroups

    def slots(buffer: Buffer, depth: int) -> object:
        shape, dtype = (depth, *buffer.shape), jnp.dtype(buffer.dtype)
        if buffer.swizzle:
            return tma.operand_buffer(shape, dtype, buffer.swizzle)
        return tma.untiled_buffer(shape, dtype, None)

    buffers = {
        role: slots(geometry.buffers[role], stream.depth)
        for stream in geometry.streams.values()
        for role in stream.operands
    }
    staging = {
        name: tma.untiled_buffer(
            (warpgroups, budgets.STORE_SLOTS, *piece.shape), jnp.dtype(piece.dtype), piece.swizzle
        )
        for name, piece in geometry.staging.items()
    }
    rings = {
        name: pipeline.ring_barriers(
            depth=stream.depth, copies=len(stream.operands), consumers=warpgroups, clustered=False
        )
        for name, stream in geometry.streams.items()
    }
    others = {"cleared": plgpu.Barrier()} if geometry.cleared_factor else {}
    if geometry.is_forward and warpgroups == 2:
        others["turn"] = plgpu.Barrier(num_arrivals=2)
    written = launch.launch(
        functools.partial(_body, geometry),
        [arrays[role] for role in geometry.operands],
        name=name,
        out=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in geometry.results.values()),
        blocks=geometry.blocks,
        warpgroups=warpgroups + 1,
        scratch=[buffers, staging, rings, others],
        approximate=True,
    )
    return dict(zip(geometry.results, written, strict=True))


def _body(geometry: Geometry, *arguments: Any) -> None:
    *gmem, buffers, staging, barriers, others = arguments
    count = len(geometry.operands)
    operands: dict[str, Ref] = dict(zip(geometry.operands, gmem[:count], strict=True))
    results = dict(zip(geometry.results, gmem[count:], strict=True))
    rings = {
        name: pipeline.Ring(barriers[name][0], barriers[name][1], stream.depth)
        for name, stream in geometry.streams.items()
    }
    refs = Refs(operands, results, buffers, staging, rings, *map(others.get, ("cleared", "turn")))
    walk = Walk(geometry, refs)

    def compute(warpgroup: Index) -> None:
        algorithm = forward if geometry.is_forward else backward
        algorithm.compute(Worker(walk, warpgroup, walk.locate()))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pipeline.specialise(
        geometry.warpgroups,
        load=lambda: producer.load(walk),
        compute=compute,
        registers=budgets.LEAN_LOADER_AND_MATH_REGISTERS[geometry.warpgroups],
    )


def _in_axes(geometry: Geometry, name: str, x: jax.Array, axes: str) -> jax.Array:
    """A result without its padding, as [parts to be merged, *axes]."""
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
        _in_axes(geometry, x, written[x], axes) for x in ("top", "log_total")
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
