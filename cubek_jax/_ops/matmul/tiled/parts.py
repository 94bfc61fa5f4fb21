"""Lays out a matmul's arrays, and joins a scheduler, a main loop and an epilogue in a kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from cubek_jax._kernels.common import tile_ops
from cubek_jax._kernels.common.launch import Sliced
from cubek_jax._kernels.common.views import from_view, pad_to, to_view
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._kernels.gemm.mainloop import Mainloop, Writer
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler, TailScheduler
from cubek_jax._kernels.gemm.subtiles import Broadcast, Source
from cubek_jax._ops.matmul import reference
from cubek_jax._ops.matmul.tiled.geometry import SPLIT, Geometry


class Parts(Protocol):
    """Declares a backend's kernel module. A backend without a pipeline needs only `matmul`."""

    def matmul(self, geometry: Geometry, name: str, a: Any, b: Any, operands: Any) -> list[Any]:
        """Runs a plain matmul. A pipelined backend can reuse `parts.matmul`."""

    def mainloop(self, geometry: Geometry, *factors: Any, **fields: Any) -> Mainloop:
        """Returns the main loop, which loads and multiplies, for the geometry's variant."""

    def epilogue(self, geometry: Geometry, out: Any, **fields: Any) -> Writer:
        """Returns the epilogue, which stores the result."""

    def source(self, geometry: Geometry, number: int, x: Any, matrices: Matrices) -> Source:
        """Returns the loader for an epilogue operand that has the result's shape."""

    def launch(self, geometry: Geometry, name: str, *parts: Any) -> list[jax.Array]:
        """Runs a scheduler, a main loop and an epilogue, and returns the epilogue's results."""


def _of(geometry: Geometry) -> Parts:
    return geometry.backend.kernel


def matmul(geometry: Geometry, name: str, a: Any, b: Any, operands: Any) -> list[jax.Array]:
    return gemm(geometry, name, mainloop(geometry, a, b), epilogue(geometry, operands))


def gemm(
    geometry: Geometry,
    name: str,
    mainloop: Mainloop,
    epilogue: Writer,
    scheduler: PersistentScheduler | None = None,
) -> list[jax.Array]:
    """Launches a kernel. By default its blocks take the result's tiles in the blueprint's order."""
    if not scheduler:
        fields, parts = scheduler_fields(geometry), geometry.tail_parts
        scheduler = (
            TailScheduler(**fields, parts=parts) if parts > 1 else PersistentScheduler(**fields)
        )
    return _of(geometry).launch(geometry, name, scheduler, mainloop, epilogue)


def scheduler_fields(geometry: Geometry) -> dict[str, Any]:
    blueprint = geometry.blueprint
    return dict(
        stack=((SPLIT, blueprint.splits), *geometry.layout.batch),
        sides=(geometry.out.rows, geometry.out.columns),
        grid=geometry.cluster_grid(blueprint.cluster),
        cluster=blueprint.cluster,
        band=blueprint.band,
        k_steps=geometry.steps,
        sm_count=geometry.device.sm_count if geometry.backend.uses_tma else None,
    )


def mainloop(geometry: Geometry, *factors: Any, **fields: Any) -> Any:
    """Builds the main loop from an array for each of `geometry.sides`, and a variant's `fields`."""
    return _of(geometry).mainloop(
        geometry,
        *factors,
        k_grid=tuple(geometry.k_grid.items()),
        consumers=geometry.backend.warpgroups,
        accumulator=geometry.problem.numerics.accumulator,
        **fields,
    )


def epilogue(geometry: Geometry, operands: Sequence[Any] = (), results: Sequence[Any] = ()) -> Any:
    """Builds the epilogue. `results` may give it wider arrays to write, or `Updated` ones."""
    out, *further = results or [written(geometry)] * geometry.results
    return _of(geometry).epilogue(
        geometry,
        out,
        epilogue=geometry.epilogue,
        operands=[_epilogue_operand(geometry, *x) for x in enumerate(operands)],
        dtype=geometry.problem.epilogue_dtype
        if geometry.fuses_epilogue
        else geometry.written_dtype,
        further=further,
    )


def _epilogue_operand(geometry: Geometry, number: int, x: jax.Array) -> Broadcast | Source:
    out, view = geometry.out, geometry.epilogue_views[number]
    if number in geometry.sources:
        return _of(geometry).source(geometry, number, x, replace(out, view=view, shape=x.shape))
    sides = {out.rows: 0, out.columns: 1}
    return Broadcast(gmem=x, view=view, side=sides.get(view[-1]) if view else None)


def written(geometry: Geometry) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(geometry.backend.padded_shape(geometry.out), geometry.written_dtype)


def laid_out(geometry: Geometry, array: Matrices, operands: Sequence[jax.Array]) -> Any:
    """Casts, reshapes and pads lhs or rhs for the kernel. The usual layouts need no copy."""
    problem, number = geometry.problem, geometry.number_of(array)
    x, dtype = operands[number], geometry.loaded_dtype(array)
    if part := geometry.slice_of(array):
        return Sliced(whole=x.reshape(part.whole), box=part.box)
    if x.dtype != dtype:
        x = reference.as_given(problem, number, x).astype(dtype)
    elif part := problem.slice_of(number):
        x = x[part.box]
    x = to_view(rounded(geometry, array, x), problem.product.inputs[number], array.view)
    return pad_to(x, geometry.backend.padded_shape(array))


def rounded(geometry: Geometry, array: Matrices, x: jax.Array) -> jax.Array:
    """Rounds an f32 operand to TF32, if the kernel would otherwise truncate it."""
    if not geometry.backend.is_rounded_by_xla(array):
        return x
    # A flat array has one layout. Else XLA transposes each branch of the rounding in its own pass.
    return tile_ops.to_nearest_tf32(x.ravel()).reshape(x.shape)


def lay_out_for_epilogue(geometry: Geometry, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Reshapes and pads the epilogue's operands. The list is empty if XLA runs the epilogue."""
    arrays = zip(operands, geometry.problem.epilogue_axes, geometry.epilogue_views, strict=False)
    return [
        pad_to(
            jnp.broadcast_to(to_view(x, axes, view), geometry.layout.out.shape_of(view)),
            geometry.epilogue_shape(number),
        )
        for number, (x, axes, view) in enumerate(arrays)
    ]


def as_product(geometry: Geometry, out: jax.Array) -> jax.Array:
    """Turns a kernel's output into the product: strips its padding, and sums its split-K parts."""
    problem, out = geometry.problem, out[tuple(map(slice, geometry.out.shape))]
    out = out.sum(0) if geometry.blueprint.splits > 1 else out
    return from_view(out, problem.layout.out.view, problem.product.output, problem.sizes)
