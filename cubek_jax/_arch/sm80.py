"""Describes Ampere and Ada. Sizes and peaks are from the datasheets. Other rates are guessed."""

from cubek_jax._arch.device import Arch, Device

SM80 = Arch(compute_capability="8.0", shared_memory_bytes=166_912, sm_threads=2048, has_fp8=False)
SM86 = Arch(compute_capability="8.6", shared_memory_bytes=101_376, sm_threads=1536, has_fp8=False)
SM89 = Arch(compute_capability="8.9", shared_memory_bytes=101_376, sm_threads=1536)

A100 = Device(
    name="a100",
    kind="NVIDIA A100-SXM4-80GB",
    arch=SM80,
    sm_count=108,
    memory_bytes=80 * 10**9,
    peak_memory_bytes_per_second=2039 * 10**9,
    memory_bytes_per_second=1.79e12,
    l2_bytes=40 * 2**20,
    l2_bytes_per_second=4.0e12,
    tensor_flops_per_second=280e12,
    cycles_per_second=1.41e9,
)
RTX3090 = Device(
    name="rtx3090",
    kind="NVIDIA GeForce RTX 3090",
    arch=SM86,
    sm_count=82,
    memory_bytes=24 * 10**9,
    peak_memory_bytes_per_second=936 * 10**9,
    memory_bytes_per_second=0.82e12,
    l2_bytes=6 * 2**20,
    l2_bytes_per_second=2.2e12,
    tensor_flops_per_second=71e12,
    cycles_per_second=1.7e9,
)
RTX4090 = Device(
    name="rtx4090",
    kind="NVIDIA GeForce RTX 4090",
    arch=SM89,
    sm_count=128,
    memory_bytes=24 * 10**9,
    peak_memory_bytes_per_second=1008 * 10**9,
    memory_bytes_per_second=0.89e12,
    l2_bytes=72 * 2**20,
    l2_bytes_per_second=5.0e12,
    tensor_flops_per_second=165e12,
    cycles_per_second=2.52e9,
)
L4 = Device(
    name="l4",
    kind="NVIDIA L4",
    arch=SM89,
    sm_count=58,
    memory_bytes=24 * 10**9,
    peak_memory_bytes_per_second=300 * 10**9,
    memory_bytes_per_second=0.26e12,
    l2_bytes=48 * 2**20,
    l2_bytes_per_second=1.5e12,
    tensor_flops_per_second=80e12,
    cycles_per_second=1.4e9,
)
