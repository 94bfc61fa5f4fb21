"""The estimated time of an attention kernel. No figure here was measured."""

import math
import statistics

from cubek_jax._arch import WARPGROUP_THREADS, Device, cost
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.fused.estimates import (
    cycles_per_logit,
    loop_lengths,
    merging_seconds,
    multiplied_depth,
)
from cubek_jax._ops.attention.fused.specs import FORWARD
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm90.geometry import Geometry

_BLOCK_SECONDS = 3.7e-6  # borrowed: a fit to published Mosaic timings at dim 128
_PERSISTENT_SHARE = 0.5  # guessed: of that, what is left when a tile's loads start early
_TURN_SECONDS = 1.5e-6  # guessed: from one block's add to dQ until the next one's
_CYCLES_PER_STEP = 200  # guessed: barriers, and the wait for the first wgmma


def estimate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> float:
    geometry = Geometry(problem, blueprint, device)
    lengths = loop_lengths(geometry)
    share = math.prod(geometry.repeats.values()) / blueprint.splits
    fixed = _BLOCK_SECONDS * (_PERSISTENT_SHARE if blueprint.persistent else 1)
    typical, longest = (
        fixed + math.ceil(steps * share) * _step_seconds(geometry)
        for steps in (statistics.fmean(lengths), max(lengths))
    )
    waves = geometry.work_tiles / device.sm_count
    # Loops of unequal lengths fill each other's gaps.
    busy = max(longest, typical * (math.ceil(waves) if len(set(lengths)) == 1 else waves))
    busy += _BLOCK_SECONDS - fixed
    memory = cost.memory_seconds(device, problem.nbytes, geometry.blocks)
    merging = merging_seconds(geometry)
    if geometry.spec.adds_dq:  # The first wave queues for its turns, and XLA rounds the sums.
        queue = min(geometry.tiles("s"), device.sm_count / geometry.heads_in_flight) - 1
        busy += queue * _TURN_SECONDS
        merging += cost.copy_seconds(device, math.prod(geometry.results["dq"].shape) * 3)
    return max(device.launch_seconds + busy, memory) + merging


def _step_seconds(geometry: Geometry) -> float:
    device, blueprint, (rows, columns) = (
        geometry.device,
        geometry.blueprint,
        geometry.warpgroup_tile,
    )
    tensor = (
        2
        * rows
        * columns
        * multiplied_depth(geometry)
        * device.sm_count
        / device.tensor_flops_per_second
    )
    cycles = (
        _CYCLES_PER_STEP + cycles_per_logit(geometry.problem) * rows * columns / WARPGROUP_THREADS
    )
    arithmetic = cycles / device.cycles_per_second
    # One warpgroup's arithmetic runs beside the other's matmuls, and may beside its own P V.
    overlaps = geometry.spec is FORWARD and geometry.overlaps_softmax
    compute = max(
        geometry.consumers * tensor, tensor + arithmetic - overlaps * min(tensor / 2, arithmetic)
    )
    if geometry.spec.adds_dq:  # Its consumers keep in step, so they hide less of each other's.
        compute += arithmetic / 2
    streamed = (roles for roles in geometry.pipelines if roles != geometry.spec.rows)
    nbytes = sum(geometry.buffers[role].nbytes for roles in streamed for role in roles)
    loading = nbytes * device.sm_count / device.l2_bytes_per_second
    if blueprint.pipeline_depth == 1:
        return compute + loading + device.memory_latency_seconds
    return max(compute, loading)
