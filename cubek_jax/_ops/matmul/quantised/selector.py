"""Picks between two routines. A blueprint that is `in_place` unpacks the weight on chip.

For any other, XLA widens it first, which many tokens repay.
"""

import functools
from dataclasses import replace

from cubek_jax._arch import WARPGROUP_THREADS, WGMMA, Device, cost
from cubek_jax._core import ArrayType, Choice, is_legal, ranked, require
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.quantised.problem import GROUPS, QuantisedProblem
from cubek_jax._ops.matmul.tiled import estimates, variants
from cubek_jax._ops.matmul.tiled import selector as matmul

_CYCLES_PER_ROW, _WAIT_CYCLES = 1.25, 300  # guessed: for a plane of 64 words, and for a step
_FEW_TOKENS = 64  # For these the weight is never widened, whatever the estimates.


class PackedGeometry(variants.VariantGeometry):
    """The tile's m counts words, and its n tokens. Each weight of a word makes one product."""

    name, takes_splits, clusters = "a quantised weight in place", True, ((1, 1),)
    unpacks = True

    def __init__(
        self, problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint
    ) -> None:
        super().__init__(problem.packed, device, blueprint)
        self.products = problem.planes
        self.group_size = problem.sizes["k"] if GROUPS in problem.summed else None

    @property
    def results(self) -> int:
        return self.products

    def buffers(self, depth: int) -> dict[str, ArrayType]:
        found = super().buffers(depth)
        return found | {"stages 0": replace(found["stages 0"], dtype="uint16")}

    @property
    def registers(self) -> int:
        """A step's sums beside the totals, and its weights, both packed and not."""
        rows, _ = self.warpgroup_tile
        depth = self.step_k if self.uses_tma else self.tiling.tile.k
        return (
            2 * super().registers  # type: ignore[safe-super]
            + (self.products + 1) * rows * depth // 2 // WARPGROUP_THREADS
        )

    @property
    def own_step_cycles(self) -> float:
        """One consumer unpacks while the other waits for its wgmmas. They share a tile or not."""
        unpacking = self.products * self.step_k * _CYCLES_PER_ROW
        if not self.uses_tma:
            return unpacking * self.tiling.block.m / WGMMA.m
        return max(self.consumers * unpacking, unpacking + _WAIT_CYCLES) / self.teams

    def validate(self) -> None:
        super().validate()
        partition, size = tuple(self.tiling.partition), self.group_size or self.step_k
        if self.uses_tma:
            require(partition[:2] == (1, 1), "partition", partition, "in place, m and n must be 1")
        else:
            stage = tuple(self.tiling.stage)
            require(stage[1] == 1, "stage", stage, "in place, n must be 1")
        reason = f"a step of {self.step_k} must divide the scale's groups of {size}"
        require(size % self.step_k == 0, "partition", partition, reason)


def always_unpacks(problem: QuantisedProblem) -> bool:
    return not problem.why_not_packed and problem.token_count <= _FEW_TOKENS


def infer(problem: QuantisedProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    blueprints = [replace(matmul.infer(problem.scaled, device, hints), in_place=False)]
    if not problem.why_not_packed:
        geometry = functools.partial(PackedGeometry.of, problem, device)
        blueprints.append(variants.infer(geometry, problem.packed, device, hints, in_place=True))
    legal = [x for x in blueprints if is_legal(validate, problem, device, x)]
    if legal and legal[-1].in_place and always_unpacks(problem):
        return legal[-1]
    choices = ranked(Choice(x, estimate(problem, device, x), (not x.in_place,)) for x in legal)
    return choices[0].blueprint if choices else blueprints[0]


def validate(problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    if not blueprint.in_place:
        return matmul.validate(problem.scaled, device, blueprint)
    require(not problem.why_not_packed, "in_place", True, f"that kernel {problem.why_not_packed}")
    return PackedGeometry.of(problem, device, blueprint).validate()


def estimate(problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    if blueprint.in_place:  # XLA then puts the planes side by side.
        seconds = estimates.seconds(PackedGeometry.of(problem, device, blueprint))
        return seconds + cost.copy_seconds(device, 2 * problem.result.nbytes * blueprint.splits)
    widening = cost.copy_seconds(device, problem.widened.operands[1].nbytes * 3 // 4)
    return matmul.estimate(problem.scaled, device, blueprint) + widening
