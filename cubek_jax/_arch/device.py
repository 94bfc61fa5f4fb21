"""What the planner knows about a GPU."""

from dataclasses import dataclass, replace
from typing import Self

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARP_THREADS * WARPGROUP_WARPS
VECTOR_BYTES = 16  # The widest load, and the alignment that TMA needs.


@dataclass(frozen=True, kw_only=True)
class Arch:
    """Its limits are exact, and decide which blueprints are legal."""

    name: str  # Operations find their kernels by it.
    compute_capability: str
    shared_memory_bytes: int  # The most that one block can have.
    sm_registers: int
    sm_threads: int
    max_consumers: int  # The warpgroups of a block that multiply.
    max_accumulator_registers: int  # A consumer thread's. The rest are for addresses and epilogues.
    # One tensor-core instruction is `mma_m` by a multiple of `mma_n_step` by `mma_k_bytes`.
    mma_m: int
    mma_n_step: int
    mma_max_n: int
    mma_k_bytes: int
    max_fp8_terms: int  # How many fp8 products the tensor cores sum before they lose too much.
    max_copy_side: int  # Of a tile that one asynchronous copy moves, in elements.


@dataclass(frozen=True, kw_only=True)
class Device:
    """Its rates only rank legal blueprints, so an error in one costs only speed."""

    name: str
    kind: str  # What JAX calls it.
    arch: Arch
    sm_count: int
    memory_bytes: int
    peak_memory_bytes_per_second: int  # For XLA's own cost model.
    memory_bytes_per_second: float
    l2_bytes_per_second: float
    tensor_flops_per_second: float
    cycles_per_second: float
    memory_latency_seconds: float
    launch_seconds: float
    # JAX's interpreter runs no inline PTX, aliased buffers or semaphores. Kernels then do without.
    is_interpreted: bool = False

    def with_sms(self, count: int) -> Self:
        """A PCIe card, or a MIG slice, has fewer."""
        share = count / self.sm_count
        return replace(
            self,
            sm_count=count,
            tensor_flops_per_second=self.tensor_flops_per_second * share,
            l2_bytes_per_second=self.l2_bytes_per_second * share,
        )
