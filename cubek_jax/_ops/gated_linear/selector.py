"""This selector picks the blueprint of `gated_linear`, whose tiling is that of one product."""

from cubek_jax._arch import Device, cost
from cubek_jax._ops.gated_linear.problem import GatedProblem
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.tiled.geometry import Geometry, Variant
from cubek_jax._ops.matmul.tiled.search import Search
from cubek_jax._ops.matmul.tiled.selector import infer_variant

_VARIANT = Variant(name="gated_linear", is_gated=True)


def geometry_of(problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> Geometry:
    return Geometry(problem.matmul, device, blueprint, _VARIANT)


def infer(problem: GatedProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    return infer_variant(Search(problem.matmul, device, hints, _VARIANT))


def validate(problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    geometry_of(problem, device, blueprint).validate()


def estimate(problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    geometry, axes = geometry_of(problem, device, blueprint), problem.matmul.signature.inputs[1]
    copies = sum(x != axes for x in problem.signature.inputs[1:])
    copies += geometry.arrays[geometry.sides[2]] in geometry.copied
    copying = copies * cost.copy_seconds(device, problem.operands[1].nbytes)
    return geometry.estimate() + copying
