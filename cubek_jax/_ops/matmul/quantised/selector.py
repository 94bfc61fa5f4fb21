"""Picks between two routines. A blueprint that is `in_place` unpacks the weight on chip.

For any other, XLA widens it first, which many tokens repay.
"""

import functools
from dataclasses import replace

from cubek_jax._arch import Device, cost
from cubek_jax._core import Choice, is_legal, ranked, require
from cubek_jax._ops.matmul.blueprint import MatmulBlueprint, MatmulHints
from cubek_jax._ops.matmul.quantised.problem import GROUPS, QuantisedProblem
from cubek_jax._ops.matmul.tiled import selector as matmul
from cubek_jax._ops.matmul.tiled.geometry import Geometry, Variant
from cubek_jax._ops.matmul.tiled.search import Search

_FEW_TOKENS = 64  # Up to this many tokens, the weight is never widened, whatever the estimates.


def geometry_of(problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint) -> Geometry:
    """Returns the geometry, where m counts packed words and n tokens. Each plane is a product."""
    return Geometry(problem.packed, device, blueprint, _variant(problem))


def group_size(problem: QuantisedProblem) -> int:
    """Counts the rows of the weight that share a scale, or returns 0 if all of them do."""
    return problem.sizes["k"] if GROUPS in problem.summed else 0


def _variant(problem: QuantisedProblem) -> Variant:
    check = functools.partial(_validate_step, group_size(problem))
    return Variant(name="a quantised weight in place", planes=problem.planes, validate=check)


def _validate_step(size: int, geometry: Geometry) -> None:
    step, partition = geometry.backend.step_k, tuple(geometry.tiling.partition)
    reason = f"a step of {step} must divide the scale's groups of {size}"
    require(size % step == 0, "partition", partition, reason)


def always_unpacks(problem: QuantisedProblem) -> bool:
    return not problem.why_not_packed and problem.token_count <= _FEW_TOKENS


def infer(problem: QuantisedProblem, device: Device, hints: MatmulHints) -> MatmulBlueprint:
    blueprints = [replace(matmul.infer(problem.scaled, device, hints), in_place=False)]
    if not problem.why_not_packed:
        packed = Search(problem.packed, device, hints, _variant(problem), in_place=True)
        blueprints.append(matmul.infer_variant(packed))
    legal = [x for x in blueprints if is_legal(validate, problem, device, x)]
    if legal and legal[-1].in_place and always_unpacks(problem):
        return legal[-1]
    choices = ranked(Choice(x, estimate(problem, device, x), (not x.in_place,)) for x in legal)
    return choices[0].blueprint if choices else blueprints[0]


def validate(problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint) -> None:
    if not blueprint.in_place:
        return matmul.validate(problem.scaled, device, blueprint)
    require(not problem.why_not_packed, "in_place", True, f"that kernel {problem.why_not_packed}")
    return geometry_of(problem, device, blueprint).validate()


def estimate(problem: QuantisedProblem, device: Device, blueprint: MatmulBlueprint) -> float:
    if blueprint.in_place:  # XLA then puts the planes side by side.
        seconds = geometry_of(problem, device, blueprint).estimate()
        return seconds + cost.copy_seconds(device, 2 * problem.result.nbytes * blueprint.splits)
    widening = cost.copy_seconds(device, problem.widened.operands[1].nbytes * 3 // 4)
    return matmul.estimate(problem.scaled, device, blueprint) + widening
