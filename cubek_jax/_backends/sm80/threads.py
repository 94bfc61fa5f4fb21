"""The threads of a block that all load and all multiply, and the order among them."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from cubek_jax._arch import WARPGROUP_THREADS
from cubek_jax._kernels.common.indexing import Index
from cubek_jax._kernels.common.inline_ptx import run
from cubek_jax._kernels.common.launch import WARPGROUP, Part, Ref
from cubek_jax._kernels.common.replaceable import replaceable

SCALAR = plgpu.Layout.WG_SPLAT(())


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
        order_copies("cp.async.commit_group;")

    def wait(self, in_flight: int) -> None:
        """Waits for the whole block's work, and for all its copies but the last few groups."""
        order_copies(f"cp.async.wait_group {in_flight};")
        self.sync()

    @replaceable
    def sync(self) -> None:
        plgpu.inline_mgpu()(lambda _: gpu.barrier() and None)()


@replaceable
def block_barrier(warpgroups: int) -> Any:
    """The hardware has a barrier for the whole block, so none is allocated."""
    return None


@replaceable
def order_copies(code: str) -> None:
    plgpu.inline_mgpu()(lambda _: run(code, ""))()


@replaceable
def load_by_thread(gmem: Ref, at: tuple[Index, ...]) -> jax.Array:
    """Loads one element, at an index that may depend on `thread_index`."""
    return gmem[at]


def thread_index() -> jax.Array:
    """Within the block. Pallas takes it for any other scalar, so nothing may branch on it."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=SCALAR))
    def read(_: Any) -> Any:
        return mgpu.FragmentedArray.splat(utils.thread_idx(), (), is_signed=True)

    return read()


def run_giving(kinds: Sequence[Any], code: str, constraints: str, *operands: Any) -> list[Any]:
    """Inline PTX with results of these types. LLVM keeps it in its place."""
    kind = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else kinds[0]
    result = llvm.inline_asm(kind, list(operands), code, constraints, has_side_effects=True)
    if len(kinds) == 1:
        return [result]
    return [llvm.extractvalue(each, result, [at]) for at, each in enumerate(kinds)]


def listed(first: int, count: int) -> str:
    """A vector of operands."""
    return "{" + ", ".join(f"${first + at}" for at in range(count)) + "}"


def int32() -> Any:
    return ir.IntegerType.get_signless(32)
