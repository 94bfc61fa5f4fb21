"""The estimated time of an attention kernel on `mma.sync`. Every constant here is guessed."""

import math
import statistics

from cubek_jax._arch import WARPGROUP_THREADS, WARPGROUP_WARPS, cost
from cubek_jax._ops.attention.fused import estimates
from cubek_jax._ops.attention.fused.specs import FORWARD
from cubek_jax._ops.attention.sm80.geometry import MmaGeometry

_BLOCK_SECONDS = 2.5e-6  # The first loads, and the stores.
_STEP_CYCLES = 100  # A barrier, the copies' addresses, and each row's statistics.
_SHARED_BYTES_PER_CYCLE = 128
_UNHIDDEN = 0.25  # Of a warpgroup's arithmetic, where another's matmuls run beside it.
_WIDENING_CYCLES = 4  # For each element.


def seconds(geometry: MmaGeometry) -> float:
    device, lengths = geometry.device, estimates.loop_lengths(geometry)
    per_sm = geometry.work_tiles / device.sm_count
    sharing = min(geometry.blocks_on_an_sm, math.ceil(per_sm))
    share = math.prod(geometry.repeats.values()) / geometry.blueprint.splits
    typical, longest = (
        _BLOCK_SECONDS / sharing + math.ceil(steps * share) * _step_seconds(geometry, sharing)
        for steps in (statistics.fmean(lengths), max(lengths))
    )
    # Loops of unequal lengths fill each other's gaps.
    busy = max(longest, typical * (math.ceil(per_sm) if len(set(lengths)) == 1 else per_sm))
    memory = cost.memory_seconds(device, geometry.problem.nbytes, geometry.blocks)
    return max(device.launch_seconds + busy, memory) + estimates.merging_seconds(geometry)


def _step_seconds(geometry: MmaGeometry, sharing: int) -> float:
    """An SM's time for one block's step, if it holds so many blocks."""
    device, spec, (rows, columns) = geometry.device, geometry.spec, geometry.warpgroup_tile
    rate = cost.mma_flops_per_second(device) / device.cycles_per_second
    tensor = 2 * rows * columns * estimates.multiplied_depth(geometry) / rate
    nbytes = {role: geometry.buffers[role].nbytes for role in geometry.buffers}
    loaded = sum(nbytes[role] for role in geometry.streamed)
    # Each warp reads its own rows, and every column for each matmul.
    read = (sum(nbytes[role] for role in spec.rows) + loaded) / geometry.consumers
    read += WARPGROUP_WARPS * sum(
        nbytes[x] for x in (*spec.columns[: len(spec.rows)], *spec.reread)
    )
    matmuls = max(tensor, read / _SHARED_BYTES_PER_CYCLE)
    matmuls += _UNHIDDEN * min(tensor, read / _SHARED_BYTES_PER_CYCLE)
    elements = estimates.cycles_per_logit(geometry.problem) * rows * columns
    elements += math.prod(geometry.accumulator_shape("out")) if spec is FORWARD else 0
    elements += sum(x.nbytes for x in geometry.narrow_buffers.values()) * _WIDENING_CYCLES
    arithmetic = elements / WARPGROUP_THREADS
    cycles = matmuls + arithmetic + _STEP_CYCLES
    if geometry.consumers * sharing > 1:  # Blocks drift apart, but barriers keep their own in step.
        cycles -= (1 - _UNHIDDEN * (1 + (sharing == 1))) * min(matmuls, arithmetic)
    compute = geometry.consumers * cycles / device.cycles_per_second
    loading = loaded * device.sm_count / device.l2_bytes_per_second
    ahead = geometry.blueprint.pipeline_depth - 1 or geometry.staggers / 2
    waiting = device.memory_latency_seconds / sharing
    return (
        max(compute, loading, waiting / ahead) if ahead else compute + waiting + loading / sharing
    )
