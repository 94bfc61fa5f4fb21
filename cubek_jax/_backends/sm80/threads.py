"""Synchronises a block whose threads all load with `cp.async`, and all multiply."""

from typing import Any, Self

import jax
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir.dialects import gpu

from cubek_jax._arch import WARPGROUP_THREADS
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.inline_ptx import SCALAR, inline, issue
from cubek_jax._kernels.common.launch import WARPGROUP, Part, Ref
from cubek_jax._kernels.common.replaceable import replaceable


class Threads(Part):
    warpgroups: int
    barrier: Ref

    @classmethod
    def create(cls, warpgroups: int) -> Self:
        return cls(warpgroups=warpgroups, barrier=block_barrier(warpgroups))

    @property
    def count(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS

    @property
    def warpgroup(self) -> Index:
        return lax.axis_index(WARPGROUP) if self.warpgroups > 1 else 0

    def commit(self) -> None:
        """Closes a group of copies, which may be empty."""
        issue("cp.async.commit_group;")

    def wait(self, in_flight: int) -> None:
        """Waits for all but the last `in_flight` groups of copies, then synchronises the block."""
        issue(f"cp.async.wait_group {in_flight};")
        self.sync()

    @replaceable
    def sync(self) -> None:
        inline()(lambda: gpu.barrier() and None)()


@replaceable
def block_barrier(warpgroups: int) -> Any:
    """Returns None, since the hardware has a block-wide barrier. A stand-in allocates one."""
    return None


def thread_index() -> jax.Array:
    """Returns the thread's index in its block. Pallas thinks it uniform, so never branch on it."""
    return inline(gives=((), "int32", SCALAR))(lambda: [utils.thread_idx()])()
