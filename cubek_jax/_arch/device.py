"""What the planner knows about a GPU."""

from dataclasses import dataclass, replace
from typing import Self

from cubek_jax._core import FLOATS, FP8, ITEMSIZE, TileSize

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARP_THREADS * WARPGROUP_WARPS
VECTOR_BYTES = 16  # The widest load, and the alignment that asynchronous copies need.
RESERVED_SHARED_BYTES = 1024  # The driver takes so much shared memory for each block.


@dataclass(frozen=True, kw_only=True)
class Arch:
    """Its limits are exact, and decide which blueprints are legal."""

    compute_capability: str
    shared_memory_bytes: int  # The most that one block can have.
    sm_threads: int
    sm_registers: int = 65_536
    has_fp8: bool = True  # Tensor cores that multiply it, and instructions that convert it.
    widens_fp8: bool = False  # ptxas makes its `mma.sync` of fp8 from conversions and those of f16.
    has_wgmma: bool = False  # And so runs the kernels in which TMA feeds it.

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.compute_capability.split(".")))

    @property
    def sm_shared_memory_bytes(self) -> int:
        return self.shared_memory_bytes + RESERVED_SHARED_BYTES

    def readable(self, dtype: str) -> str:
        """The dtype in which a kernel gets an array of `dtype`. It holds every value of that."""
        return "bfloat16" if dtype in FP8 and not self.has_fp8 else dtype

    def mma_sizes(self, dtype: str) -> list[TileSize]:
        """Those of `mma.sync`, the deepest first."""
        depths = (32,) if dtype in FP8 else (32, 16)  # In bytes.
        is_offered = dtype in (*FLOATS, "int8", *(FP8 if self.has_fp8 else ()))
        return [TileSize(16, 8, x // ITEMSIZE[dtype]) for x in depths if is_offered]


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
    l2_bytes: int
    l2_bytes_per_second: float
    tensor_flops_per_second: float  # At 16 bits, with the best instruction that we use.
    cycles_per_second: float
    memory_latency_seconds: float = 0.7e-6  # guessed
    launch_seconds: float = 1.5e-6  # guessed
    # JAX's interpreter runs no inline PTX, aliased buffers or semaphores. Kernels then do without.
    is_interpreted: bool = False

    def __str__(self) -> str:
        return f"the {self.name.upper()}"

    def with_sms(self, count: int) -> Self:
        """A PCIe card, or a MIG slice, has fewer."""
        share = count / self.sm_count
        return replace(
            self,
            sm_count=count,
            tensor_flops_per_second=self.tensor_flops_per_second * share,
            l2_bytes_per_second=self.l2_bytes_per_second * share,
        )
