"""The legal blueprints for one call, from its selector and from around the selector's choice."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from cubek_jax._arch.device import Device
from cubek_jax._core import survey
from cubek_jax._core.tuning import Timing, tile_kind
from cubek_jax._explain import Call
from cubek_jax.errors import InvalidBlueprintError

_COUNTS = "splits", "loads", "pipeline_depth"


class Candidates(NamedTuple):
    estimated: list[Timing]  # The selector's choice, then the rest by their estimates.
    refusals: list[str]


def candidates(call: Call, device: Device) -> Candidates:
    operation, problem = call.operation, call.plan.problem
    hints = call.strategy.hints or operation.hints_type()
    with survey.listening() as heard:
        choice = operation.infer(problem, device, hints)
        others = dict.fromkeys(filter(hints._allow, [*heard.scored, *_neighbours(choice)]))
        legal = [each for each in others if each != choice and _is_legal(call, device, each)]
    alike = [each for each in legal if tile_kind(each) == tile_kind(choice)]
    first, *rest = (Timing(x, operation.estimate(problem, device, x)) for x in (choice, *alike))
    rest.sort(key=lambda timing: timing.seconds)
    return Candidates([first, *rest], list(dict.fromkeys(heard.refusals)))


def _neighbours(blueprint: Any) -> Iterator[Any]:
    for field in _COUNTS:
        if count := getattr(blueprint, field, None):
            for other in max(count // 2, 1), 2 * count:
                yield dataclasses.replace(blueprint, **{field: other})
    if getattr(blueprint, "cluster", (1, 1)) != (1, 1):
        yield dataclasses.replace(blueprint, cluster=(1, 1))


def _is_legal(call: Call, device: Device, blueprint: Any) -> bool:
    try:
        call.operation.validate(call.plan.problem, device, blueprint)
    except InvalidBlueprintError:
        return False
    return True
