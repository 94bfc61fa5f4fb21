"""The meanings of instructions, after the PTX manual. Importing a module registers its own."""

from cubek_jax._emulator.instructions import (  # noqa: F401
    arithmetic,
    async_copies,
    atomics,
    barriers,
    bits,
    bulk_copies,
    comparisons,
    control,
    conversions,
    loads,
    mma,
    warp,
    wgmma,
)
