"""These modules define instructions as the PTX manual does. Importing one registers them."""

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
