"""The emulated GPU, and the order in which its work runs."""

from dataclasses import dataclass

WARP = 32
WARPGROUP = 128

# Of one SM. They are the same on every GPU since Ampere, or an upper bound there.
SM_REGISTERS = 65_536
SM_BLOCKS = 32
RESERVED_SHARED_BYTES = 1024  # The driver's part of each block's shared memory. It comes first.


@dataclass(frozen=True, kw_only=True)
class Settings:
    sm_count: int
    shared_memory_bytes: int  # The most that one block can have.
    version: tuple[int, ...] = (9, 0)  # The compute capability.
    sm_threads: int = 2048
    seed: int = 0
    max_instructions: int | None = None  # For one warpgroup.
    # Whether to refuse what JAX's kernels rely on and the manual does not promise.
    is_strict: bool = False
