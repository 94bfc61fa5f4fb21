"""The one call that launches a kernel."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from cubek_jax._arch.device import MAX_EXTENT
from cubek_jax._kernels.common.fences import fenced

type Ref = Any  # Pallas has no public type for a reference with transforms.
type Index = Any  # A Python int, or an int32 scalar inside a kernel.

BLOCK = "block"
CLUSTER = "cluster"
WARPGROUP = "warpgroup"


@contextlib.contextmanager
def default_settings() -> Iterator[None]:
    """Kernels are written for JAX's defaults, whatever the user's program has set."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def launch(
    body: Callable[..., None],
    operands: Sequence[jax.Array],
    *,
    name: str,
    out: jax.ShapeDtypeStruct | tuple[jax.ShapeDtypeStruct, ...],
    blocks: int,
    cluster_size: int = 1,
    warpgroups: int = 1,
    scratch: Sequence[Any] = (),
    approximate: bool = False,
) -> Any:
    """Runs `body(*operands, *out, *scratch)` in `blocks` clusters of `cluster_size` blocks.

    The grid has one axis, because CUDA limits the others to 65,535. Boolean operands arrive as
    int8, because Mosaic reads a boolean buffer as packed bits where XLA stores bytes. Every
    buffer is aligned to 256 bytes.

    Mosaic's automatic barriers are off. No kernel here reads memory that it wrote, except through
    TMA, and the shared parts that do so synchronise for themselves.

    `approximate` makes `exp2`, `log` and `rsqrt` single instructions, good to about 2^-22.
    """
    for result in jax.tree.leaves(out):
        assert result.dtype != jnp.bool_, "a boolean result would be written as packed bits"
    assert 1 <= blocks * cluster_size <= MAX_EXTENT, f"a grid of {blocks} blocks"
    mesh: dict[str, Any] = {"grid": (blocks,), "grid_names": (BLOCK,)}
    if cluster_size > 1:
        mesh |= {"cluster": (cluster_size,), "cluster_names": (CLUSTER,)}
    if warpgroups > 1:
        mesh |= {"num_threads": warpgroups, "thread_name": WARPGROUP}
    kernel = plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        kernel_name=re.sub(r"\W", "_", name),
        # Every layout is stated, so Warpgroup semantics' inference would only add time.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            approx_math=approximate,
        ),
        **mesh,
    )
    return fenced(kernel)(*(x.astype(jnp.int8) if x.dtype == jnp.bool_ else x for x in operands))
