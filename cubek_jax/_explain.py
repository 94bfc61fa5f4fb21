"""`ck.explain`: the plans of a function's calls, without running it."""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core

from cubek_jax._ops.attention import api_unfused
from cubek_jax._plan.device import device_named
from cubek_jax._plan.plan import Plan
from cubek_jax._primitive.define import OPERATIONS
from cubek_jax._primitive.lowering import SPREAD_OVER_DEVICES
from cubek_jax._primitive.target import Target, target_of

_COLUMN_WIDTH = 38


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. It prints as a table.

    Attributes:
        device: The name of the device that was planned for.
        plans: One entry for each of our primitives, in order, with `.op`, `.problem`,
            `.blueprint` (None where XLA is used), `.reason` and `.estimated_seconds`.
    """

    device: str
    plans: tuple[Plan, ...]

    def __repr__(self) -> str:
        if not self.plans:
            return "The function calls no cubek_jax operation."
        rows = [("op", "problem", f"plan for {self.device}", "estimate"), *map(_row, self.plans)]
        cells = [[textwrap.wrap(text, _COLUMN_WIDTH) for text in row] for row in rows]
        columns = zip(*cells, strict=True)
        widths = [max(len(line) for cell in column for line in cell) for column in columns]
        cells.insert(1, [["-" * width] for width in widths])
        return "\n".join(
            "  ".join(map(str.ljust, line, widths)).rstrip()
            for row in cells
            for line in itertools.zip_longest(*row, fillvalue="")
        )


def explain(fn: Callable[..., Any], *args: Any, device: Any = None) -> Explanation:
    """Traces `fn` and reports how each of our operations in it would run. Nothing runs.

    Args:
        fn: A function of arrays. Pass `jax.grad(fn)` to see the backward pass too.
        *args: Arrays or `jax.ShapeDtypeStruct`s, or pytrees of them.
        device: `"h100"`, `"h200"` or a JAX device. The default is the local GPU, else `"h100"`.
    """
    if device is None:
        device = jax.local_devices()[0] if jax.default_backend() == "gpu" else "h100"
    if isinstance(device, jax.Device):
        name, target = device.device_kind, target_of(device)
    else:
        name, target = device, Target(device_named(device))
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    is_spread = any(sharding is not None and sharding.num_devices > 1 for sharding in shardings)
    return Explanation(name, tuple(_plans(jax.make_jaxpr(fn)(*args).jaxpr, target, is_spread)))


def _plans(jaxpr: Any, target: Target, is_spread: bool) -> Iterator[Plan]:
    for equation in jaxpr.eqns:
        if operation := OPERATIONS.get(equation.primitive):
            params = dict(equation.params)
            strategy, implementation = params.pop("strategy"), params.pop("implementation")
            problem = operation.problem([atom.aval for atom in equation.invars], **params)
            here = Target() if implementation == "interpret" else target
            mesh = equation.outvars[0].aval.sharding.mesh
            unsplit = [size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes]
            if not here.obstacle and (max(unsplit, default=1) > 1 or (is_spread and mesh.empty)):
                here = replace(here, obstacle=SPREAD_OVER_DEVICES)
            yield _noting_logits(operation.plan(problem, strategy, implementation, here), equation)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _plans(inner, target, is_spread)


def _noting_logits(plan: Plan, equation: Any) -> Plan:
    if plan.op != "softmax" or api_unfused.SCOPE not in str(equation.source_info.name_stack):
        return plan
    size = plan.problem.result.nbytes / 2**20
    note = f"unfused attention: its logits and its weights each take {size:,.2f} MiB of memory"
    return replace(plan, reason=f"{plan.reason} ({note})")


def _row(plan: Plan) -> tuple[str, str, str, str]:
    if plan.estimated_seconds is None:
        return plan.op, str(plan.problem), f"XLA: {plan.reason}", "-"
    time = f"{plan.estimated_seconds * 1e6:.1f} us"
    return plan.op, str(plan.problem), f"{plan.reason}: {plan.blueprint}", time
