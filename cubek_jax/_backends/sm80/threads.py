"""The threads of a block that all load and all multiply, and the order among them."""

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
        """Waits for the whole block's work, and for all its copies but the last few groups."""
        issue(f"cp.async.wait_group {in_flight};")
        self.sync()

    @replaceable
    def sync(self) -> None:
        inline()(lambda: gpu.barrier() and None)()


@replaceable
def block_barrier(warpgroups: int) -> Any:
    """The hardware has a barrier for the whole block, so none is allocated."""
    return None


def thread_index() -> jax.Array:
    """The thread's number in its block. Pallas takes it to be uniform, so never branch on it."""
    return inline(gives=((), "int32", SCALAR))(lambda: [utils.thread_idx()])()
