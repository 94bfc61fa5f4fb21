"""This selector picks a softmax's blueprint, and prefers one that keeps a row in registers."""

from collections.abc import Iterator
from dataclasses import replace

from cubek_jax._arch import Device
from cubek_jax._core import Choice, ceil_div, ranked
from cubek_jax._kernels.rows.blueprint import ReduceBlueprint, ReduceHints
from cubek_jax._kernels.rows.estimates import (
    candidates,
    combining_seconds,
    fold_registers,
    registers_to_hold,
    seconds,
)
from cubek_jax._kernels.rows.geometry import LIGHT_ELEMENTS, Pass
from cubek_jax._ops.softmax.problem import SoftmaxProblem


def holds_rows(problem: SoftmaxProblem, each: Pass) -> bool:
    """Returns whether a block keeps its rows in registers, and so reads them only once."""
    return each.blueprint.splits == 1 and _held(problem, each) <= each.room


def infer(problem: SoftmaxProblem, device: Device, hints: ReduceHints) -> ReduceBlueprint:
    inputs = problem.float_operands - 1
    choices = (
        Choice(
            each.blueprint,
            estimate(problem, device, each.blueprint),
            complexity=(
                each.blueprint.splits,
                each.blueprint.parallel_output_vectorization,
                max(_held(problem, each), LIGHT_ELEMENTS * inputs),
            ),
        )
        for usual in candidates(problem.rows, device, hints, partials=inputs + 1, inputs=inputs)
        for each in _with_fewer_loads(problem, usual)
    )
    return ranked(choices)[0].blueprint


def _with_fewer_loads(problem: SoftmaxProblem, each: Pass) -> Iterator[Pass]:
    """Yields `each`, and a version with one load, as more loads take more rows and may not fit."""
    yield each
    if each.blueprint.splits == 1 and _held(problem, each) > LIGHT_ELEMENTS:
        lighter = Pass(each.rows, replace(each.blueprint, loads=1))
        if holds_rows(problem, lighter):
            yield lighter


def validate(problem: SoftmaxProblem, device: Device, blueprint: ReduceBlueprint) -> None:
    Pass(problem.rows, blueprint).validate()


def estimate(problem: SoftmaxProblem, device: Device, blueprint: ReduceBlueprint) -> float:
    each, inputs = Pass(problem.rows, blueprint), problem.float_operands - 1
    taken = registers(problem, each)
    if holds_rows(problem, each):
        return seconds(each, device, sweeps=inputs + 1, waits=1, registers=taken)
    waits = 2 * ceil_div(each.tiles, blueprint.splits)
    twice = seconds(each, device, sweeps=2 * inputs + 1, waits=waits, registers=taken)
    return twice + combining_seconds(each, device)


def registers(problem: SoftmaxProblem, each: Pass) -> int:
    if holds_rows(problem, each):
        return registers_to_hold(_held(problem, each))
    return fold_registers(each, inputs=problem.float_operands - 1)


def _held(problem: SoftmaxProblem, each: Pass) -> float:
    """Counts the registers that a thread's elements take. A mask array takes a byte for each."""
    masks = len(problem.operands) - problem.float_operands
    return each.tiles * each.tile.thread_elements * (problem.float_operands - 1 + masks / 4)
