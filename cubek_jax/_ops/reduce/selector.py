"""This selector picks the routine and the splits for each pass of a reduction."""

from cubek_jax._arch import Device
from cubek_jax._core import Choice, ranked
from cubek_jax._kernels.rows.blueprint import ROUTINES, ReduceBlueprint, ReduceHints
from cubek_jax._kernels.rows.estimates import candidates, combining_seconds, seconds
from cubek_jax._kernels.rows.geometry import Pass, Rows
from cubek_jax._ops.reduce.problem import ReduceProblem


def infer(problem: ReduceProblem, device: Device, hints: ReduceHints) -> ReduceBlueprint:
    return _best(problem.start.rows, device, [hints], len(problem.partial_dtypes))


def validate(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> None:
    Pass(problem.start.rows, blueprint).validate()


def estimate(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> float:
    return sum(seconds(each, device) for each in passes(problem, device, blueprint))


def passes(problem: ReduceProblem, device: Device, blueprint: ReduceBlueprint) -> list[Pass]:
    """Lists the passes. The first follows `blueprint`, and the others read its smaller result.

    Later passes use no wider routine than the first, so `"unit"` means no shuffle at all.
    """
    narrower = ROUTINES[: ROUTINES.index(blueprint.routine) + 1]
    allowed = [ReduceHints(routine=routine) for routine in narrower]
    source, arrays = problem.start, len(problem.partial_dtypes)
    found = [Pass(source.rows, blueprint)]
    while left := source.after_pass(found[-1].blueprint.splits, arrays):
        source = left
        found.append(Pass(source.rows, _best(source.rows, device, allowed, arrays)))
    return found


def _best(rows: Rows, device: Device, allowed: list[ReduceHints], partials: int) -> ReduceBlueprint:
    choices = (
        Choice(
            each.blueprint,
            seconds(each, device) + combining_seconds(each, device),
            complexity=(each.blueprint.splits, each.blueprint.parallel_output_vectorization),
        )
        for hints in allowed
        for each in candidates(rows, device, hints, partials=partials)
    )
    return ranked(choices)[0].blueprint
