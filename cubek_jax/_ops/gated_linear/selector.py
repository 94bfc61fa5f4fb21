"""Picks a gated linear unit's blueprint. Its tiling is that of one of the two products."""

import functools

from cubek_jax._arch import Device, cost
from cubek_jax._ops.gated_linear.problem import GatedProblem
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.tiled import estimates, variants


class GatedGeometry(variants.VariantGeometry):
    name, products = "gated_linear", 2

    def __init__(self, problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
        super().__init__(problem.matmul, device, blueprint)
        self.weight = self.lhs if self.layout.swapped else self.rhs

    def could_convert(self, side: int) -> bool:
        return False

    @property
    def sides(self) -> tuple[int, ...]:
        return 0, 1, int(self.weight is self.rhs)

    @property
    def moved_bytes(self) -> int:
        return super().moved_bytes + self.nbytes(self.weight)


def infer(problem: GatedProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    return variants.infer(
        functools.partial(GatedGeometry.of, problem, device), problem.matmul, device, hints
    )


def validate(problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    GatedGeometry.of(problem, device, blueprint).validate()


def estimate(problem: GatedProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    geometry, axes = (
        GatedGeometry.of(problem, device, blueprint),
        problem.matmul.signature.inputs[1],
    )
    copies = sum(x != axes for x in problem.signature.inputs[1:]) + (
        geometry.weight in geometry.copied
    )
    return estimates.seconds(geometry) + copies * cost.copy_seconds(
        device, problem.operands[1].nbytes
    )
