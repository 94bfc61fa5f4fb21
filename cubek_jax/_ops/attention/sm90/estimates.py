"""The estimated time of an attention kernel. No figure here was measured."""

import math
import statistics
from types import SimpleNamespace

from cubek_jax._arch import WARPGROUP_THREADS, Device, cost
from cubek_jax._core import ITEMSIZE, ceil_div
from cubek_jax._ops.attention.band import Band
from cubek_jax._ops.attention.blueprint import AttentionBlueprint
from cubek_jax._ops.attention.problem import AttentionProblem
from cubek_jax._ops.attention.sm90.geometry import Geometry
from cubek_jax._ops.attention.sm90.specs import FORWARD

_INTEGERS = SimpleNamespace(minimum=min, maximum=max)
_SAMPLED_TILES = 16

_BLOCK_SECONDS = 3.7e-6  # borrowed: a fit to published Mosaic timings at dim 128
_PERSISTENT_SHARE = 0.5  # guessed: of that, what is left when a tile's loads start early
_TURN_SECONDS = 1.5e-6  # guessed: from one block's add to dQ until the next one's
_CYCLES_PER_LOGIT = 10  # guessed: for a thread, whose exponential alone takes 8
_DROPOUT_CYCLES = 3  # A multiply, a comparison and a select.
_CYCLES_PER_STEP = 200  # guessed: barriers, and the wait for the first wgmma


def estimate(problem: AttentionProblem, device: Device, blueprint: AttentionBlueprint) -> float:
    geometry = Geometry(problem, blueprint, device)
    lengths = _loop_lengths(geometry)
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
    partial = sum(
        math.prod(array.shape) * ITEMSIZE[array.dtype] for array in geometry.results.values()
    )
    merging = cost.copy_seconds(device, partial) if blueprint.splits > 1 else 0.0
    if geometry.spec.adds_dq:  # The first wave queues for its turns, and XLA rounds the sums.
        queue = min(geometry.tiles("s"), device.sm_count / geometry.heads_in_flight) - 1
        busy += queue * _TURN_SECONDS
        merging += cost.copy_seconds(device, math.prod(geometry.results["dq"].shape) * 3)
    return max(device.launch_seconds + busy, memory) + merging


def _loop_lengths(geometry: Geometry) -> list[float]:
    """The steps of some tiles, if lengths are full and an offset aligns the last query and key."""
    problem, height = geometry.problem, geometry.block(geometry.rows)
    queries, keys = problem.sizes["t"], problem.sizes["s"]
    offset = keys - queries if problem.has("offset") else 0
    band = Band.of_queries(problem.window, offset=offset, queries=queries, keys=keys, xp=_INTEGERS)
    band = band.transposed() if geometry.spec.holds_keys else band
    tiles = ceil_div(band.rows, height)
    sampled = range(tiles - 1, -1, -ceil_div(tiles, _SAMPLED_TILES))
    lengths = (
        band.blocks(
            tile * height, (tile + 1) * height - 1, geometry.warpgroup_tile[1], clips_rows=False
        )
        for tile in sampled
    )
    return [(blocks.stop - blocks.start) / geometry.owners for blocks in lengths]


def _cycles_per_logit(problem: AttentionProblem) -> int:
    steps = problem.score_mod.definition if problem.score_mod else ()
    dropout = _DROPOUT_CYCLES if problem.dropout_rate else 0
    return _CYCLES_PER_LOGIT + sum(x.op != "constant" for x in steps) + dropout


def _step_seconds(geometry: Geometry) -> float:
    device, blueprint, (rows, columns) = (
        geometry.device,
        geometry.blueprint,
        geometry.warpgroup_tile,
    )
    multiplied = (*geometry.spec.rows, *(x for x in geometry.spec.columns if x.startswith("d_")))
    depth = sum(geometry.buffers[role].shape[-1] for role in multiplied)
    depth += sum(geometry.accumulator_shape(x)[1] for x in geometry.spec.results if x != "dbias")
    depth += geometry.buffers["key"].shape[-1] * geometry.spec.adds_dq
    depth *= geometry.problem.parts * (geometry.problem.parts + 1) // 2
    tensor = 2 * rows * columns * depth * device.sm_count / device.tensor_flops_per_second
    cycles = (
        _CYCLES_PER_STEP + _cycles_per_logit(geometry.problem) * rows * columns / WARPGROUP_THREADS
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
