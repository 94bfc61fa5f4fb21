"""Describes Hopper: the H100, the H200, and the limits of wgmma."""

from dataclasses import replace

from cubek_jax._arch.device import Arch, Device
from cubek_jax._core import TileMatmulKind

SM90 = Arch(
    compute_capability="9.0",
    shared_memory_bytes=232_448,
    sm_threads=2048,
    tensor_cores=(TileMatmulKind.WGMMA, TileMatmulKind.MMA),
    has_tma=True,
    is_tuned=True,
)


class WGMMA:
    """Holds the limits of Hopper's tensor-core instruction, and of the TMA copies that feed it."""

    # One instruction is `m` by a multiple of `n_step` by `k_bytes`.
    m, n_step, max_n, k_bytes = 64, 8, 256, 32
    max_consumers = 2  # So many of a block's warpgroups may multiply.
    max_accumulator_registers = 192  # A consumer's other registers hold addresses and epilogues.
    max_fp8_terms = 128  # It is reported to sum fp8 products in about 14 bits.
    max_copy_side = 256  # No side of a tile that TMA moves has more elements.


H100 = Device(
    name="h100",
    kind="NVIDIA H100 80GB HBM3",
    arch=SM90,
    sm_count=132,  # datasheet (SXM)
    memory_bytes=80 * 10**9,  # datasheet
    peak_memory_bytes_per_second=3350 * 10**9,  # datasheet
    memory_bytes_per_second=3.0e12,  # borrowed: what a device copy is reported to reach
    l2_bytes=50 * 2**20,  # datasheet
    l2_bytes_per_second=8e12,  # guessed
    tensor_flops_per_second=700e12,  # borrowed: XLA sustains 660 to 740 in tokamax's timings
    cycles_per_second=1.75e9,  # guessed: under load, below the datasheet's boost of 1.98e9
)
H200 = replace(
    H100,
    name="h200",
    kind="NVIDIA H200",
    memory_bytes=141 * 10**9,
    peak_memory_bytes_per_second=4800 * 10**9,
    memory_bytes_per_second=4.3e12,
)
