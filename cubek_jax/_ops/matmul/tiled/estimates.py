"""Estimated times of the matmul kernels. Every constant here is guessed."""

import math
from collections.abc import Sequence

from cubek_jax._arch import (
    VECTOR_BYTES,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WGMMA,
    Device,
    cost,
    mosaic,
)
from cubek_jax._core import ceil_div
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.tiled.geometry import Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.tiled.mma.geometry import MmaGeometry
from cubek_jax._ops.matmul.tiled.register.geometry import (
    DirectGeometry,
    StagedGeometry,
    thread_tile_size,
)
from cubek_jax._ops.matmul.tiled.wgmma.geometry import WgmmaGeometry

_FP8_PROMOTION = {1: 1.6, 2: 1.1}  # A second warpgroup multiplies while the first adds up.
_ISSUE_RATE = {1: 0.65, 2: 0.9}  # A second warp on a scheduler hides the first one's waits.
_MMA_RATE = {1: 0.85, 2: 1.0}
_UNHIDDEN = 0.1  # Of the shorter of two things that a step does at once.
_CONVERSION_INSTRUCTIONS = {False: 3, True: 6}  # For an element, by whether it is transposed.
_UNALIGNED_STORE = 3  # How many times as long as TMA's.
_TILE_SECONDS = 0.4e-6  # With its store, a 128x256 tile then costs 1.5 us.
_STEP_CYCLES = 40  # Barriers and loop counters.
_BLOCK_CYCLES = 100  # Starting a block, and finding its tile.
_LINE_BYTES = 128
_LIGHT_REGISTERS = 48  # With more values than this in a thread, fewer blocks share an SM.


def seconds(geometry: Geometry) -> float:
    """The kernel, and the passes that XLA makes before and after it."""
    copies = sum(cost.copy_seconds(geometry.device, geometry.nbytes(x)) for x in geometry.copied)
    if isinstance(geometry, WgmmaGeometry):
        return _wgmma_seconds(geometry, geometry.device) + copies
    if isinstance(geometry, MmaGeometry):
        return _mma_seconds(geometry, geometry.device) + copies
    if isinstance(geometry, StagedGeometry):
        return _staged_seconds(geometry, geometry.device) + copies
    assert isinstance(geometry, DirectGeometry)
    return _direct_seconds(geometry, geometry.device) + copies


def _wgmma_seconds(geometry: WgmmaGeometry, device: Device) -> float:
    tiling = geometry.tiling
    # A tile under 64 wide waits for shared memory: it reads its 64 rows whatever its width.
    starvation = max(1.0, (WGMMA.m + tiling.tile.n) / (2 * tiling.tile.n))
    promotion = _FP8_PROMOTION[math.prod(geometry.warpgroups)] if geometry.is_fp8 else 1
    rate = device.tensor_flops_per_second / device.sm_count * 2 / geometry.itemsize
    # TMA takes as long over a narrow row as over a full one.
    narrowness = mosaic.SWIZZLE_BYTES[0] / geometry.shared_swizzle
    step_seconds = 2 * geometry.products * math.prod(tiling.block) * starvation * promotion / rate
    # A consumer issues its next wgmmas only after it has converted, which shared memory slows.
    step_seconds += (
        _conversion_cycles(geometry) + geometry.own_step_cycles
    ) / device.cycles_per_second
    loaded, storing = step_bytes(geometry) * narrowness, geometry.out_itemsize * geometry.results
    storing *= _UNALIGNED_STORE if geometry.stores_unaligned else 1
    return _pipelined_seconds(geometry, step_seconds, loaded, storing, geometry.source_itemsizes)


def _mma_seconds(geometry: MmaGeometry, device: Device) -> float:
    """A step is bound by the tensor cores, or by the fragments' and the copies' shared memory."""
    tiling, stored = geometry.tiling, geometry.out_itemsize * geometry.results
    rate = cost.mma_flops_per_second(device) * 2 / geometry.itemsize
    tensor = 2 * geometry.products * math.prod(tiling.block) / rate
    read = geometry.fragment_bytes * tiling.partition.k * math.prod(tiling.stage)
    shared = (read + sum(geometry.stage_bytes)) / _LINE_BYTES / device.cycles_per_second
    waves = ceil_div(geometry.cluster_tiles((1, 1)), device.sm_count)
    warpgroups = geometry.consumers * min(geometry.tiles_in_flight, waves)
    step = (max(tensor, shared) + min(tensor, shared) * _UNHIDDEN) / _MMA_RATE[min(warpgroups, 2)]
    step += (_STEP_CYCLES + geometry.own_step_cycles) / device.cycles_per_second
    loaded = step_bytes(geometry)
    return _pipelined_seconds(geometry, step, loaded, stored, geometry.source_itemsizes)


def _conversion_cycles(geometry: WgmmaGeometry) -> float:
    sharing = math.prod(geometry.warpgroups)
    instructions = sum(
        geometry.warpgroup_tile[side] * _CONVERSION_INSTRUCTIONS[x.transposed != y.transposed]
        for side, (x, y) in enumerate(zip(geometry.arrays, geometry.multiplied, strict=False))
        if geometry.converts[side]
    )
    return sharing * instructions * geometry.step_k / WARPGROUP_THREADS / _ISSUE_RATE[sharing]


def _staged_seconds(geometry: StagedGeometry, device: Device) -> float:
    own = thread_tile_size(geometry.tiling)
    depth, warpgroups = geometry.step_k, geometry.consumers
    widest = VECTOR_BYTES // geometry.itemsize
    run_m, run_n, _ = geometry.threads.runs
    loads = depth * (
        own.m / (run_m if geometry.lhs.transposed else widest)
        + own.n / (widest if geometry.rhs.transposed else run_n)
    )
    instructions = _arithmetic_cycles(geometry, own.m, own.n, depth) + loads + _STEP_CYCLES
    # Shared memory hands an SM 32 words a cycle, or 64 when lanes read the same ones.
    words = (own.m + own.n) * depth * geometry.itemsize / 4
    reading = WARPGROUP_WARPS * max(loads, words / 2)
    cycles = warpgroups * max(instructions / _ISSUE_RATE[warpgroups], reading)
    compute = cycles / device.cycles_per_second
    return _pipelined_seconds(geometry, compute, step_bytes(geometry), geometry.out_itemsize, ())


def _direct_seconds(geometry: DirectGeometry, device: Device) -> float:
    threads, kept = geometry.threads, geometry.axes(geometry.layout.out.view)
    tiles, shape = _direct_tiles(geometry), threads.shape
    fetched = sum(
        math.prod(shape[axis] for axis in geometry.axes(array.view)) * visits
        for array, visits in _visits(geometry)
    )
    # A ragged axis makes the last block do two tiles, one after the other.
    turns = 2 ** sum(threads.covering_tiles[axis] > threads.whole_tiles[axis] for axis in kept)
    own = thread_tile_size(geometry.tiling)
    registers = geometry.accumulators + (own.m + own.n) * own.k * geometry.itemsize / 4
    resident = cost.resident_blocks(device) * min(1.0, _LIGHT_REGISTERS / registers)
    waits = (max(tiles / resident, 1) + turns - 1) * _own_steps(geometry)
    busy = min(tiles, device.sm_count)
    on_chip = device.launch_seconds + max(
        direct_cycles(geometry) / busy / device.cycles_per_second,
        tiles / busy * fetched * geometry.itemsize * device.sm_count / device.l2_bytes_per_second,
        waits * device.memory_latency_seconds,
    )
    nbytes = sum(map(geometry.nbytes, geometry.arrays)) / _memory_efficiency(geometry)
    return max(on_chip, cost.memory_seconds(device, nbytes, busy))


def direct_cycles(geometry: DirectGeometry) -> float:
    """The cycles of all blocks together, each bound by its instructions or by its cache."""
    own = thread_tile_size(geometry.tiling)
    touches = sum(_line_touches(geometry, array) * visits for array, visits in _visits(geometry))
    exchanges = own.m * own.n * 2 * math.log2(geometry.tiling.stage.k)
    issuing = _own_steps(geometry) * _arithmetic_cycles(geometry, *own) + exchanges + _BLOCK_CYCLES
    return _direct_tiles(geometry) * max(issuing / _ISSUE_RATE[2], WARPGROUP_WARPS * touches)


def _direct_tiles(geometry: DirectGeometry) -> int:
    covering, kept = geometry.threads.covering_tiles, geometry.axes(geometry.layout.out.view)
    return geometry.blueprint.splits * math.prod(covering[axis] for axis in kept)


def _visits(geometry: DirectGeometry) -> list[tuple[Matrices, int]]:
    """How often one block goes to each array."""
    steps = _own_steps(geometry)
    return [(geometry.lhs, steps), (geometry.rhs, steps), (geometry.layout.out, 1)]


def _own_steps(geometry: Geometry) -> int:
    return ceil_div(geometry.steps, geometry.blueprint.splits)


def step_bytes(geometry: PipelinedGeometry) -> float:
    """What one block reads from L2 in one step."""
    (lhs_bytes, *rhs_bytes), cluster = geometry.stage_bytes, geometry.blueprint.cluster
    return lhs_bytes / cluster[1] + sum(rhs_bytes) / cluster[0]


def _pipelined_seconds(
    geometry: PipelinedGeometry, compute: float, loaded: float, stored: int, sources: Sequence[int]
) -> float:
    """Each step multiplies for `compute` seconds, while later steps load `loaded` bytes from L2.

    The epilogue moves `stored` bytes for each element of the result, and reads `sources`.
    """
    device, blueprint, block = geometry.device, geometry.blueprint, geometry.tiling.block
    tiles = geometry.cluster_tiles(blueprint.cluster) * math.prod(blueprint.cluster)
    waves, steps = ceil_div(tiles, device.sm_count), _own_steps(geometry)
    per_byte, depth = device.sm_count / device.l2_bytes_per_second, blueprint.pipeline_depth
    latency = device.memory_latency_seconds / (depth - 1) if waves * steps > depth else 0.0
    in_flight = geometry.tiles_in_flight
    if not geometry.uses_tma:  # Each block starts with an empty pipeline, but others fill the gap.
        latency = (latency + device.memory_latency_seconds / steps) / min(in_flight, waves)
    epilogue = _TILE_SECONDS + block.m * block.n * (stored + sum(sources)) * per_byte
    step = max(compute, loaded * per_byte, latency)
    # Under ping-pong a team's epilogue runs beside the other's main loop, all but the last time.
    tile = steps * step + epilogue
    on_chip = device.launch_seconds + tile + (waves - 1) * max(steps * step, tile / in_flight)
    if (parts := geometry.tail_parts) > 1:  # Each writes its sums, and one reads them all.
        on_chip += (parts + 1) * block.m * block.n * 4 * per_byte + device.launch_seconds
        on_chip -= (steps - ceil_div(steps, parts)) * step
    nbytes = geometry.moved_bytes + math.prod(geometry.out.shape) * sum(sources)
    return max(on_chip, cost.memory_seconds(device, nbytes, tiles))


def _arithmetic_cycles(geometry: Geometry, m: int, n: int, k: int) -> float:
    """One warp's. Integer multiplies run at half rate, and narrow operands are widened first."""
    rate = 0.5 if geometry.problem.numerics.accumulator == "int32" else 1
    return k * (m * n / rate + (m + n if geometry.itemsize < 4 else 0))


def _line_touches(geometry: DirectGeometry, array: Matrices) -> float:
    """The cache lines that one warp's loads of one step touch, at a cycle each."""
    threads, axes = geometry.threads, geometry.axes(array.view)
    itemsize = geometry.out_itemsize if array is geometry.layout.out else geometry.itemsize
    runs, lanes = ([level[axis] for axis in axes] for level in (threads.runs, threads.lanes))
    elements = math.prod(runs) * math.prod(threads.repeats[axis] for axis in axes)
    loads = elements / _load_elements(geometry, array)
    lines, stride = 1.0, itemsize
    for run, count, extent in reversed(list(zip(runs, lanes, array.shape, strict=True))):
        if count > 1:
            lines = min(lines * count, max(lines, count * run * stride / _LINE_BYTES))
        stride *= extent
    return loads * lines


def _load_elements(geometry: DirectGeometry, array: Matrices) -> int:
    """How many elements one load or store moves. A thread's whole rows may merge into one."""
    itemsize = geometry.out_itemsize if array is geometry.layout.out else geometry.itemsize
    runs = [geometry.threads.runs[axis] for axis in geometry.axes(array.view)]
    run, stride = _contiguous(runs, array.shape)
    return math.gcd(run, stride, VECTOR_BYTES // itemsize)


def _memory_efficiency(geometry: DirectGeometry) -> float:
    largest = max(geometry.layout.arrays, key=lambda array: math.prod(array.shape))
    shape = [geometry.threads.shape[axis] for axis in geometry.axes(largest.view)]
    run, _ = _contiguous(shape, largest.shape)
    itemsize = geometry.itemsize
    return cost.load_efficiency(_load_elements(geometry, largest) * itemsize, run * itemsize)


def _contiguous(shape: Sequence[int], extents: Sequence[int]) -> tuple[int, int]:
    """The longest run of neighbours in a tile of an array, and the distance to the next one."""
    run = stride = 1
    for size, extent in reversed(list(zip(shape, extents, strict=True))):
        run, stride = run * size, stride * extent
        if size < extent:
            break
    return run, stride
