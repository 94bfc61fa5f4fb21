"""Estimated times of the matmul kernels. Every constant here is guessed."""

import functools
import math
from collections.abc import Sequence

from cubek_jax._arch import budgets, cost
from cubek_jax._arch.device import VECTOR_BYTES, WARPGROUP_WARPS, Device
from cubek_jax._core.arithmetic import ceil_div
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.matmul.sm90.geometry import Geometry, PipelinedGeometry
from cubek_jax._ops.matmul.sm90.register.geometry import (
    DirectGeometry,
    StagedGeometry,
    thread_tile_size,
)
from cubek_jax._ops.matmul.sm90.wgmma.geometry import WgmmaGeometry

_FP8_PROMOTION = {1: 1.6, 2: 1.1}  # A second warpgroup multiplies while the first adds up.
_ISSUE_RATE = {1: 0.65, 2: 0.9}  # A second warp on a scheduler hides the first one's waits.
_STEP_CYCLES = 40  # Barriers and loop counters.
_BLOCK_CYCLES = 100  # Starting a block, and finding its tile.
_LINE_BYTES = 128
_LIGHT_REGISTERS = 48  # With more values than this in a thread, fewer blocks share an SM.


def seconds(geometry: Geometry, device: Device) -> float:
    """The kernel, and the passes that XLA makes before and after it."""
    copies = sum(cost.copy_seconds(device, geometry.nbytes(array)) for array in geometry.copied)
    return _kernel_seconds(geometry, device) + copies


@functools.singledispatch
def _kernel_seconds(geometry: Geometry, device: Device) -> float:
    raise NotImplementedError(type(geometry))


@_kernel_seconds.register
def _(geometry: WgmmaGeometry, device: Device) -> float:
    tiling = geometry.tiling
    # A tile under 64 wide waits for shared memory: it reads its 64 rows whatever its width.
    starvation = max(1.0, (budgets.WGMMA_M + tiling.tile.n) / (2 * tiling.tile.n))
    promotion = _FP8_PROMOTION[geometry.consumers] if geometry.is_fp8 else 1
    rate = device.tensor_flops_per_second / device.sm_count * 2 / geometry.itemsize
    # TMA takes as long over a narrow row as over a full one.
    narrowness = budgets.SWIZZLE_BYTES[0] / geometry.swizzle
    return _pipelined_seconds(
        geometry,
        device,
        step_seconds=2 * math.prod(tiling.block) * starvation * promotion / rate,
        step_bytes=step_bytes(geometry) * narrowness,
    )


@_kernel_seconds.register
def _(geometry: StagedGeometry, device: Device) -> float:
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
    return _pipelined_seconds(
        geometry,
        device,
        step_seconds=cycles / device.cycles_per_second,
        step_bytes=step_bytes(geometry),
    )


@_kernel_seconds.register
def _(geometry: DirectGeometry, device: Device) -> float:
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
    (lhs_bytes, rhs_bytes), cluster = geometry.stage_bytes, geometry.blueprint.cluster
    return lhs_bytes / cluster[1] + rhs_bytes / cluster[0]


def _pipelined_seconds(
    geometry: PipelinedGeometry, device: Device, *, step_seconds: float, step_bytes: float
) -> float:
    blueprint, block = geometry.blueprint, geometry.tiling.block
    tiles = geometry.cluster_tiles(blueprint.cluster) * math.prod(blueprint.cluster)
    on_chip = cost.pipelined_seconds(
        device,
        tiles=tiles,
        steps=_own_steps(geometry),
        step_seconds=step_seconds,
        step_bytes=step_bytes,
        result_bytes=block.m * block.n * geometry.out_itemsize,
        depth=blueprint.pipeline_depth,
    )
    nbytes = sum(map(geometry.nbytes, geometry.arrays))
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
