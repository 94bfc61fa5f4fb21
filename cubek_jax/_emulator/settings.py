"""These settings describe the emulated GPU, and the order in which its work runs."""

from dataclasses import dataclass

WARP = 32
WARPGROUP = 128
WARPS = WARPGROUP // WARP  # A warpgroup has this many warps.

# These limits of one SM hold on every GPU since Ampere, exactly or as an upper bound.
SM_REGISTERS = 65_536
SM_BLOCKS = 32
RESERVED_SHARED_BYTES = 1024  # The driver takes this much at the start of a block's shared memory.


@dataclass(frozen=True, kw_only=True)
class Settings:
    sm_count: int
    shared_memory_bytes: int  # One block can have at most this much.
    version: tuple[int, ...] = (9, 0)  # This is the compute capability.
    sm_threads: int = 2048
    seed: int = 0
    max_instructions: int | None = None  # This limit applies to each warpgroup.
    # Strict mode refuses what JAX's own kernels rely on but the PTX manual does not promise.
    is_strict: bool = False
