"""What the planner knows about a GPU."""

from dataclasses import dataclass, replace

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARP_THREADS * WARPGROUP_WARPS
VECTOR_BYTES = 16  # The widest load, and the alignment that TMA needs.

# Kernels index an axis, and count blocks, in int32. The margin lets the last tile overhang.
MAX_EXTENT = 2**31 - 2**20


@dataclass(frozen=True, kw_only=True)
class Device:
    """Limits decide what is legal and are exact. Rates only rank, so an error costs only speed."""

    name: str
    sm_count: int
    shared_memory_bytes: int
    memory_bytes_per_second: float
    l2_bytes_per_second: float
    tensor_flops_per_second: float
    cycles_per_second: float
    memory_latency_seconds: float
    launch_seconds: float


H100 = Device(
    name="h100",
    sm_count=132,  # datasheet (SXM)
    shared_memory_bytes=232_448,  # datasheet: the most that one block can have
    memory_bytes_per_second=3.0e12,  # borrowed: what a device copy is reported to reach
    l2_bytes_per_second=8e12,  # guessed
    tensor_flops_per_second=750e12,  # guessed: cuBLAS is reported at 740 to 800 at 16 bits
    cycles_per_second=1.75e9,  # guessed: under load, below the datasheet's boost of 1.98e9
    memory_latency_seconds=0.7e-6,  # guessed
    launch_seconds=1.5e-6,  # guessed
)
H200 = replace(H100, name="h200", memory_bytes_per_second=4.3e12)  # borrowed, as above

_BY_NAME = {device.name: device for device in (H100, H200)}


def device_named(name: str) -> Device:
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise ValueError(f"device={name!r} is not known; use one of {list(_BY_NAME)}")
    return _BY_NAME[name.lower()]


def hopper_device(kind: str, sm_count: int) -> Device:
    """The description of a real Hopper, which may have fewer SMs (PCIe cards, MIG slices)."""
    model = H200 if "H200" in kind.upper() else H100
    share = sm_count / model.sm_count
    return replace(
        model,
        sm_count=sm_count,
        tensor_flops_per_second=model.tensor_flops_per_second * share,
        l2_bytes_per_second=model.l2_bytes_per_second * share,
    )
