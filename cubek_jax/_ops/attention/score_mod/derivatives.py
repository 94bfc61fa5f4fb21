"""Has JAX differentiate a score function, and finds whether a kernel can run the result."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax._kernels.common import elementwise
from cubek_jax._ops.attention.score_mod.evaluation import evaluator
from cubek_jax._ops.attention.score_mod.program import ScoreProgram, Step, Steps
from cubek_jax._ops.attention.score_mod.recording import Recorder, constant_of


def program_of(definition: Steps, label: str) -> ScoreProgram:
    inputs = [x for x in definition if x.op == "input"]
    moving = [x.value for x in inputs if not x.shape and jnp.issubdtype(x.dtype, jnp.floating)]

    def logit(moved: dict[str, jax.Array], given: dict[str, jax.Array]) -> jax.Array:
        return evaluator(definition, given | moved, 0)(len(definition) - 1)

    def recorded(differentiates: bool) -> tuple[Steps, list[int]]:
        def function(*arrays: jax.Array) -> Any:
            given = dict(zip((x.value for x in inputs), arrays, strict=True))
            if not differentiates:
                return logit({}, given)
            value, slopes = jax.value_and_grad(logit)({x: given[x] for x in moving}, given)
            return value, *(slopes[x] for x in moving)

        recorder = Recorder(opens_custom_calls=True)
        numbers = [recorder.input(x.value, x.dtype, x.shape) for x in inputs]
        results = recorder.trace(function, *numbers)
        return tuple(recorder.steps), results

    # A loop may have no derivative, so the function alone comes first.
    obstacle = _obstacle(definition) if _has_arrays(definition) else _obstacle(recorded(False)[0])
    if not obstacle:
        steps, (value, *slopes) = recorded(True)
        if not (obstacle := _obstacle(steps)):
            named = tuple(zip(moving, slopes, strict=True))
            return ScoreProgram(steps, value, named, None, definition, label)
    return ScoreProgram(definition, len(definition) - 1, (), obstacle, definition, label)


def _has_arrays(steps: Steps) -> bool:
    return any(x.shape and x.op != "input" for x in steps)


def _obstacle(steps: Steps) -> str | None:
    if wide := next((x.dtype for x in steps if x.op == "input" and x.dtype.itemsize > 4), None):
        return f"score_mod reads {wide} for each logit, and kernels take 32 bits; cast it first"
    primitives = [x for x in steps if x.primitive]
    for step in sorted(primitives, key=lambda x: x.op in elementwise.NAMES):
        inputs = [steps[x] for x in step.inputs]
        if step.op not in elementwise.NAMES:
            return f"score_mod uses {step.op}, which has no kernel"
        if any(x.shape for x in (step, *inputs)):
            return f"score_mod uses {step.op} on an array for each logit, and kernels take scalars"
        if dtype := next(
            (x.dtype for x in (step, *inputs) if not elementwise.holds(x.dtype)), None
        ):
            return f"score_mod uses {step.op} on {dtype}; use floats, bool, int32 or uint32"
        if not _has_a_rule(step, inputs):
            return f"score_mod uses {step.op} in a way that has no kernel"
    return None


def _has_a_rule(step: Step, inputs: list[Step]) -> bool:
    if step.op.startswith("shift"):  # Past 31 places XLA and the GPU disagree.
        return inputs[1].op == "constant" and 0 <= constant_of(inputs[1]).item() < 32
    if step.op == "select_n":
        return inputs[0].dtype == np.bool_
    return step.op != "rem" or not jnp.issubdtype(step.dtype, jnp.floating)
