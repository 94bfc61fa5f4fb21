"""Hopper."""

from dataclasses import replace

from cubek_jax._arch.device import Arch, Device

SM90 = Arch(
    name="sm90",
    compute_capability="9.0",
    shared_memory_bytes=232_448,
    sm_registers=65_536,
    sm_threads=2048,
    max_consumers=2,
    max_accumulator_registers=192,
    mma_m=64,
    mma_n_step=8,
    mma_max_n=256,
    mma_k_bytes=32,
    max_fp8_terms=128,  # It is reported to sum them in about 14 bits.
    max_copy_side=256,
)

H100 = Device(
    name="h100",
    kind="NVIDIA H100 80GB HBM3",
    arch=SM90,
    sm_count=132,  # datasheet (SXM)
    memory_bytes=80 * 10**9,  # datasheet
    peak_memory_bytes_per_second=3350 * 10**9,  # datasheet
    memory_bytes_per_second=3.0e12,  # borrowed: what a device copy is reported to reach
    l2_bytes_per_second=8e12,  # guessed
    tensor_flops_per_second=750e12,  # guessed: cuBLAS is reported at 740 to 800 at 16 bits
    cycles_per_second=1.75e9,  # guessed: under load, below the datasheet's boost of 1.98e9
    memory_latency_seconds=0.7e-6,  # guessed
    launch_seconds=1.5e-6,  # guessed
)
H200 = replace(
    H100,
    name="h200",
    kind="NVIDIA H200",
    memory_bytes=141 * 10**9,
    peak_memory_bytes_per_second=4800 * 10**9,
    memory_bytes_per_second=4.3e12,
)
