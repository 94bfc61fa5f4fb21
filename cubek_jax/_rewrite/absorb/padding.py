"""Counts a matmul's bytes with the padded copies that its kernel needs, and those of plain XLA.

A kernel's copies need rows of whole vectors or swizzles, while XLA's matmuls take any shape.
"""

from collections.abc import Callable, Sequence

from jax.extend.core import Primitive

from cubek_jax._arch import Device
from cubek_jax._core import ArrayType
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.layout import Matrices
from cubek_jax._ops.gated_linear import selector as gated
from cubek_jax._ops.gated_linear.primitive import gated_linear_p
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint
from cubek_jax._ops.matmul.primitive import linear_p, matmul_p
from cubek_jax._ops.matmul.tiled.geometry import Geometry
from cubek_jax._rewrite.absorb.calls import Call, Site
from cubek_jax._rewrite.absorb.traffic import Traffic
from cubek_jax._rewrite.graph import Graph

_FUSED_BY_XLA = {"add", "sub", "mul", "max"}  # Its matmuls can end with a bias, a scale or a relu.

type Counts = tuple[int, int]  # These are the bytes that the kernel adds, and those that XLA adds.


def bytes_moved(graph: Graph, call: Call, site: Site) -> tuple[int, int] | None:
    """Counts one device's bytes with the kernel and with XLA, or returns None if none is padded."""
    count, target = _COUNTERS.get(call.equation.primitive), site.target_of(call.equation)
    if not count or call.exchanges:
        return None
    shard = call.one_shard
    if not (blueprint := site.plan(shard).blueprint):
        return None
    traffic = Traffic(graph, needs_memory=lambda other: other is not call.equation)
    ours, theirs = count(traffic, shard, target.device, blueprint)
    return (shard.problem.nbytes + ours, shard.problem.nbytes + theirs) if ours else None


def _of_matmul(traffic: Traffic, call: Call, device: Device, blueprint: MatmulBlueprint) -> Counts:
    geometry, problem = Geometry(call.problem, device, blueprint), call.problem
    ours = _copies(traffic, call, geometry, geometry.numbers)
    if Call.of(call.equation).problem.epilogue != Epilogue():
        return ours, _through_f32(problem.result)  # `linear` must not round before its bias.
    is_fused = set(problem.epilogue.name.split()) <= _FUSED_BY_XLA
    return ours, 0 if is_fused else 2 * problem.result.nbytes


def _of_gated(traffic: Traffic, call: Call, device: Device, blueprint: MatmulBlueprint) -> Counts:
    geometry, problem = gated.geometry_of(call.problem, device, blueprint), call.problem
    ours = _copies(traffic, call, geometry, (*geometry.numbers, 2))
    return ours, problem.operands[0].nbytes + 2 * _through_f32(problem.result)


_COUNTERS: dict[Primitive, Callable[..., Counts]] = {
    matmul_p: _of_matmul,
    linear_p: _of_matmul,
    gated_linear_p: _of_gated,
}


def _copies(traffic: Traffic, call: Call, geometry: Geometry, numbers: Sequence[int]) -> int:
    """Counts the bytes that pad the operands, numbered as a step loads them, and trim the results.

    That is free beside elementwise work, or beside a transpose that XLA would need as well.
    """
    loaded = zip(geometry.sides, numbers, strict=True)
    sides = [side for side, number in loaded if traffic.is_stored(call.operands[number].atom)]
    sides += [2 for x in call.results if geometry.fuses_epilogue and traffic.is_needed(x)]
    arrays = (geometry.arrays[x] for x in sides if not geometry.layout.arrays[x].reordered)
    return sum(2 * geometry.nbytes(x) for x in arrays if _is_padded(geometry, x))


def _is_padded(geometry: Geometry, array: Matrices) -> bool:
    return geometry.backend.padded_shape(array) != array.shape


def _through_f32(result: ArrayType) -> int:
    """Counts the bytes that write a product in f32 and read it back."""
    return 2 * ArrayType(result.shape, "float32").nbytes
