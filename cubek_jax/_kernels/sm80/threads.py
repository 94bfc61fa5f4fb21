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

SCALAR = plgpu.Layout.WG_SPLAT(())


class Threads(Part):
    """JAX's interpreter runs no inline PTX. There copies are done at once, by one warpgroup."""

    warpgroups: int
    is_interpreted: bool
    barrier: Ref  # The interpreter's.

    @classmethod
    def create(cls, warpgroups: int, *, is_interpreted: bool) -> Self:
        has_barrier = is_interpreted and warpgroups > 1
        barrier = plgpu.Barrier(num_arrivals=warpgroups) if has_barrier else None
        return cls(warpgroups=warpgroups, is_interpreted=is_interpreted, barrier=barrier)

    @property
    def count(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS

    @property
    def warpgroup(self) -> Index:
        return lax.axis_index(WARPGROUP) if self.warpgroups > 1 else 0

    def commit(self) -> None:
        """Closes a group of copies, which may be empty."""
        self._run("cp.async.commit_group;")

    def wait(self, in_flight: int) -> None:
        """For the whole block's copies but the last groups, and for all that it did before."""
        self._run(f"cp.async.wait_group {in_flight};")
        self.sync()

    def sync(self) -> None:
        if not self.is_interpreted:
            plgpu.inline_mgpu()(lambda _: gpu.barrier() and None)()
        elif self.barrier is not None:
            plgpu.barrier_arrive(self.barrier)
            plgpu.barrier_wait(self.barrier)

    def _run(self, code: str) -> None:
        if not self.is_interpreted:
            plgpu.inline_mgpu()(lambda _: run(code, ""))()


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
